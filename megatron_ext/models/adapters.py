"""Low-rank adapters beside the linears of a frozen model, for LoRA and for drafts.

They hang on Megatron's own modules by hooks, so a model without them runs none of this code.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_ext.checkpoint.shards import adapter_place
from megatron_ext.config.lora import Lora

LINEAR_TYPES = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)


def add_lora(model: Any, lora: Lora) -> None:
    """Freeze a model, and give each linear of its layers an adapter."""
    for name, parameter in model.named_parameters():
        is_embedding = name.startswith(("embedding.", "output_layer."))
        is_added = name.endswith(".drafts.weight")
        parameter.requires_grad_(is_added or (is_embedding and lora.trains_embeddings))
    add_adapters(model, "lora", partial(Adapter, rank=lora.rank, scale=lora.scale))
    if model.pre_process:  # recomputed layers run backward only if their input needs a gradient
        model.embedding.register_forward_hook(_require_gradient)


def _require_gradient(_embedding: Any, _inputs: Any, hidden: Tensor) -> Tensor:
    is_needed = torch.is_grad_enabled() and not hidden.requires_grad
    return hidden.detach().requires_grad_() if is_needed else hidden


def add_adapters(model: Any, name: str, build: Callable[[Any], Adapter]) -> None:
    """Add an adapter under this name to each linear of the layers, and note its places."""
    for path, linear in list(model.named_modules()):
        if ".layers." in path and isinstance(linear, LINEAR_TYPES):
            linear.add_module(name, adapter := build(linear))
            linear.register_forward_hook(partial(_add_adapter, name))
            for part, blocks in adapter.places(model.placements[f"{path}.weight"], name).items():
                model.placements[f"{path}.{name}.{part}"] = blocks


def _add_adapter(name: str, linear: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
    adapter = getattr(linear, name)
    return output if adapter.is_idle else (output[0] + adapter(inputs[0]), output[1])


class AddedPart(torch.nn.Module):
    def reset_parameters(self) -> None:
        """Do nothing. Megatron-FSDP calls this, and the shards are filled afterwards."""


class Adapter(AddedPart):
    """Computes `scale * x @ down.T @ up.T`.

    The matrix on the linear's sharded side is sharded as its weight is, and the other is
    replicated. The ranks exchange only the `rank` values of each position in between.
    """

    def __init__(self, linear: Any, rank: int, scale: float = 1.0) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        self.down = torch.nn.Parameter(linear.weight.new_zeros(rank, inputs))
        self.up = torch.nn.Parameter(linear.weight.new_zeros(outputs, rank))
        self._axis = int(isinstance(linear, tensor_parallel.RowParallelLinear))
        self._scale, self._group = scale, linear.tp_group
        self._splits_sequence = linear.sequence_parallel
        sharded, whole = (self.down, self.up) if self._axis else (self.up, self.down)
        tensor_parallel.set_tensor_model_parallel_attributes(sharded, True, self._axis, 1)
        mark_replicated(whole, sequence_parallel=self._splits_sequence)

    @property
    def is_idle(self) -> bool:
        return False

    def weighted(self, narrow: Tensor) -> Tensor:
        """Weight the values between the two matrices, `[s, b, rank]` at this rank's positions."""
        return self._scale * narrow

    def forward(self, x: Tensor) -> Tensor:
        narrow, group = F.linear(x, self.down), self._group
        if self._axis and self._splits_sequence:
            narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group)
        elif self._axis:
            narrow = tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group)
        narrow = self.weighted(narrow)
        if not self._axis and self._splits_sequence:
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow, group=group)
        elif not self._axis:
            narrow = tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group)
        return F.linear(narrow, self.up)

    def places(self, blocks: list[ShardedTensor], name: str) -> dict[str, list[ShardedTensor]]:
        """Derive the places of `down` and `up` from those of the linear's weight."""
        down = [adapter_place(blocks[0], f"{name}.down", len(self.down))]
        up = [adapter_place(block, f"{name}.up", len(self.down)) for block in blocks]  # SwiGLU: 2
        if self._axis:
            return {"down": down, "up": [replicated(up[0], self._group)]}
        return {"down": [replicated(down[0], self._group)], "up": up}


def mark_replicated(parameter: Any, sequence_parallel: bool) -> None:
    """Tell Megatron whether each tensor-parallel rank has only a part of this gradient."""
    tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    parameter.sequence_parallel = sequence_parallel


def replicated(block: ShardedTensor, tp_group: Any) -> ShardedTensor:
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    return replace(block, replica_id=(0, tp_group.rank(), replica))
