"""The drafter: the mask token's embeddings, and low-rank adapters that act on drafts alone.

Both are added to Megatron's own modules, so a model without drafts runs none of this code.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_ext.models.adapters import (
    Adapter,
    AddedPart,
    add_adapters,
    mark_replicated,
    replicated,
)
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
        embedding.forward = partial(_embed_with_drafts, embedding)
        weight = embedding.drafts.weight
        place = ShardedTensor.from_rank_offsets(MASK_EMBEDDINGS, weight.data)
        model.placements[MASK_EMBEDDINGS] = [replicated(place.without_data(), embedding.tp_group)]
    if rank:
        add_adapters(model, "adapter", partial(DraftAdapter, rank=rank))
        for layer in model.decoder.layers:
            layer.register_forward_pre_hook(_open_gates, with_kwargs=True)


def mark_drafts(model: Any, tokens: Tensor, frozen_spans: Tensor) -> None:
    """Note which of this rank's positions are drafts, for the adapters of all layers."""
    if attached(frozen_spans).get("drafts", tokens) is None:
        return  # a CUDA graph's caller has said that there are none
    is_draft = (draft_depths(tokens) > 0).T[..., None]  # [s, b, 1]
    if tokens.is_cpu and not torch.is_grad_enabled() and not is_draft.any():
        return  # plain decoding then costs what it did without adapters
    if model.config.sequence_parallel:
        group = model.pg_collection.tp
        is_draft = is_draft.chunk(group.size())[group.rank()]
    # Each layer gets the spans, also when it is recomputed after other micro-batches.
    attached(frozen_spans)["drafts"] = send(is_draft, model.device)


class MaskEmbeddings(AddedPart):
    """Holds one embedding of the mask token for each depth. Every tensor-parallel rank has all."""

    def __init__(self, embedding: Any, depth: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(
            embedding.weight.new_zeros(depth, embedding.weight.shape[1])
        )
        # The word embedding then gives each rank its own positions only.
        mark_replicated(self.weight, sequence_parallel=embedding.reduce_scatter_embeddings)

    def forward(self, words: Tensor, depths: Tensor) -> Tensor:
        # A matmul, since the backward pass of a lookup sums in an order that varies on a GPU.
        choice = depths[..., None] == torch.arange(1, len(self.weight) + 1, device=depths.device)
        return torch.where(depths[..., None] > 0, choice.to(words.dtype) @ self.weight, words)


def _embed_with_drafts(embedding: Any, tokens: Tensor) -> Tensor:
    depths, group = draft_depths(tokens), embedding.tp_group
    words = type(embedding).forward(embedding, tokens.masked_fill(depths > 0, 0))
    if embedding.reduce_scatter_embeddings:
        # The states take their strides from these, and a pipeline sends only dense ones.
        depths = depths.T.chunk(group.size())[group.rank()].contiguous()
    return embedding.drafts(words, depths)


class DraftAdapter(Adapter):
    """An adapter that adds nothing outside the draft positions."""

    gate: Tensor | None = None  # true at this rank's draft positions, `[s, b, 1]`

    @property
    def is_idle(self) -> bool:
        return self.gate is None

    def weighted(self, narrow: Tensor) -> Tensor:
        assert self.gate is not None
        return torch.where(self.gate, narrow, 0)


def _open_gates(layer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    spans = args[1] if len(args) > 1 else options.get("attention_mask")
    gate = None if spans is None else attached(spans).get("drafts")
    for name in LINEARS:
        layer.get_submodule(name).adapter.gate = gate
