"""The drafter: the mask token's embeddings, and low-rank adapters that act on drafts alone.

Both hang on Megatron's own modules by hooks, so a model without drafts runs none of this code.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_ext.models.layer import LINEARS
from megatron_ext.objectives.drafts import draft_depths
from megatron_ext.ops.plan import attached, send

MASK_EMBEDDINGS = "embedding.word_embeddings.drafts.weight"


def is_drafter(name: str) -> bool:
    """Tell whether a parameter's name or a checkpoint's key is one of the drafter's."""
    return name.endswith((MASK_EMBEDDINGS, ".adapter.down", ".adapter.up"))


def add_drafter(model: Any) -> None:
    """Give a decoder the drafter that its shape asks for. With adapters, freeze all else."""
    rank = model.shape.draft_adapter_rank
    if rank:
        model.requires_grad_(False)
    if model.pre_process:
        embedding = model.embedding.word_embeddings
        embedding.drafts = MaskEmbeddings(embedding, model.shape.draft_tokens)
        embedding.register_forward_pre_hook(_hide_drafts)
        embedding.register_forward_hook(_embed_drafts)
        weight = embedding.drafts.weight
        place = ShardedTensor.from_rank_offsets(MASK_EMBEDDINGS, weight.data)
        model.placements[MASK_EMBEDDINGS] = [_replicated(place.without_data(), embedding.tp_group)]
    for number, layer in enumerate(model.decoder.layers if rank else ()):
        layer.register_forward_pre_hook(_open_gates, with_kwargs=True)
        for name, axis in LINEARS.items():
            linear, path = layer.get_submodule(name), f"decoder.layers.{number}.{name}"
            linear.adapter = Adapter(linear, rank, axis)
            linear.register_forward_hook(_add_adapter)
            for part, blocks in linear.adapter.places(model.placements[f"{path}.weight"]).items():
                model.placements[f"{path}.adapter.{part}"] = blocks


def mark_drafts(model: Any, tokens: Tensor, frozen_spans: Tensor) -> None:
    """Note which of this rank's positions are drafts, for the adapters of all layers."""
    if attached(frozen_spans).get("drafts", tokens) is None:
        return  # a CUDA graph's caller has said that there are none
    if tokens.is_cpu and not torch.is_grad_enabled() and not tokens.lt(0).any():
        return  # plain decoding then costs what it did without adapters
    is_draft = (tokens < 0).T[..., None]  # [s, b, 1]
    if model.config.sequence_parallel:
        group = model.pg_collection.tp
        is_draft = is_draft.chunk(group.size())[group.rank()]
    # Each layer gets the spans, also when it is recomputed after other micro-batches.
    attached(frozen_spans)["drafts"] = send(is_draft, model.device)


class _DrafterPart(torch.nn.Module):
    def reset_parameters(self) -> None:
        """Do nothing. Megatron-FSDP calls this, and the shards are filled afterwards."""


class MaskEmbeddings(_DrafterPart):
    """Holds one embedding of the mask token for each depth. Every tensor-parallel rank has all."""

    depths: Tensor  # of the positions that the word embedding is looking up

    def __init__(self, embedding: Any, depth: int) -> None:
        super().__init__()
        self.weight = _parameter(embedding.weight, depth, embedding.weight.shape[1])
        # The word embedding then gives each rank its own positions only.
        _mark(self.weight, sequence_parallel=embedding.reduce_scatter_embeddings)

    def forward(self, words: Tensor, depths: Tensor) -> Tensor:
        # A matmul, since the backward pass of a lookup sums in an order that varies on a GPU.
        choice = depths[..., None] == torch.arange(1, len(self.weight) + 1, device=depths.device)
        return torch.where(depths[..., None] > 0, choice.to(words.dtype) @ self.weight, words)


def _hide_drafts(embedding: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    (tokens,) = inputs
    embedding.drafts.depths = draft_depths(tokens)
    return (tokens.clamp(min=0),)


def _embed_drafts(embedding: Any, _inputs: Any, words: Tensor) -> Tensor:
    depths, group = embedding.drafts.depths, embedding.tp_group
    if embedding.reduce_scatter_embeddings:
        depths = depths.T.chunk(group.size())[group.rank()]
    return embedding.drafts(words, depths)


class Adapter(_DrafterPart):
    """Computes `x @ down.T @ up.T` at draft positions, and zero elsewhere.

    The matrix on the linear's sharded side is sharded as its weight is, and the other is
    replicated. The ranks exchange only the `rank` values of each position in between.
    """

    gate: Tensor | None = None  # true at this rank's draft positions, `[s, b, 1]`

    def __init__(self, linear: Any, rank: int, axis: int) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        self.down = _parameter(linear.weight, rank, inputs)
        self.up = _parameter(linear.weight, outputs, rank)
        self._axis, self._group = axis, linear.tp_group
        self._splits_sequence = linear.config.sequence_parallel
        sharded, replicated = (self.down, self.up) if axis else (self.up, self.down)
        tensor_parallel.set_tensor_model_parallel_attributes(sharded, True, axis, 1)
        _mark(replicated, sequence_parallel=self._splits_sequence)

    def forward(self, x: Tensor) -> Tensor:
        assert self.gate is not None
        narrow, group = F.linear(x, self.down), self._group
        if self._axis and self._splits_sequence:
            narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group)
        elif self._axis:
            narrow = tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group)
        narrow = torch.where(self.gate, narrow, 0)
        if not self._axis and self._splits_sequence:
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow, group=group)
        elif not self._axis:
            narrow = tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group)
        return F.linear(narrow, self.up)

    def places(self, blocks: list[ShardedTensor]) -> dict[str, list[ShardedTensor]]:
        """Derive the places of `down` and `up` from those of the linear's weight."""
        down, up = [_narrowed(blocks[0], 0, len(self.down), "down")], []
        for block in blocks:  # SwiGLU's weight has two
            up.append(_narrowed(block, 1, len(self.down), "up"))
        if self._axis:
            return {"down": down, "up": [_replicated(up[0], self._group)]}
        return {"down": [_replicated(down[0], self._group)], "up": up}


def _open_gates(layer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    spans = args[1] if len(args) > 1 else options.get("attention_mask")
    gate = None if spans is None else attached(spans).get("drafts")
    for name in LINEARS:
        layer.get_submodule(name).adapter.gate = gate


def _add_adapter(linear: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
    if linear.adapter.gate is None:
        return output
    return output[0] + linear.adapter(inputs[0]), output[1]


def _parameter(like: Tensor, *size: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(like.new_zeros(size))


def _mark(replicated: Any, sequence_parallel: bool) -> None:
    """Tell Megatron whether each tensor-parallel rank has only a part of this gradient."""
    tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(replicated)
    replicated.sequence_parallel = sequence_parallel


def _narrowed(block: ShardedTensor, axis: int, size: int, name: str) -> ShardedTensor:
    """Return the place of an adapter's matrix, which has `size` along one axis of the weight."""

    def changed(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        at = len(values) - 2 + axis  # the layer's index may come first
        return (*values[:at], value, *values[at + 1 :])

    return replace(
        block,
        key=f"{block.key.removesuffix('.weight')}.adapter.{name}",
        local_shape=changed(block.local_shape, size),
        global_shape=changed(block.global_shape, size),
        global_offset=changed(block.global_offset, 0),
        axis_fragmentations=None,
    )


def _replicated(block: ShardedTensor, tp_group: Any) -> ShardedTensor:
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    return replace(block, replica_id=(0, tp_group.rank(), replica))
