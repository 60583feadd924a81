"""The weights and optimizer state that this rank holds, as pieces of the whole model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.utils import get_attr_wrapped_model

from megatron_ext.checkpoint.shards import cut_shards

MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


class Shard(NamedTuple):
    blocks: list[ShardedTensor]
    master: torch.Tensor  # the fp32 values that the optimizer steps
    start: int  # where they begin in the flattened parameter
    window: slice = slice(None)  # this parameter's part of `master`, where several share one


class TrainingState(ABC):
    """`inner` is the plain optimizer inside the engine's, or None where a run only evaluates."""

    def __init__(self, shards: list[Shard], inner: Any, kind: str, vocab_size: int) -> None:
        self._shards, self._inner, self._kind, self._vocab_size = shards, inner, kind, vocab_size

    def weights(self) -> list[ShardedTensor]:
        return [piece for shard in self._shards for piece in self._cut(shard, shard.master)]

    def moments(self) -> list[ShardedTensor]:
        """Created where the optimizer has not stepped yet."""
        pieces = []
        for shard in self._shards:
            state = self._inner.state[shard.master]
            for name in MOMENTS[self._kind]:
                if state.get(name) is None:
                    state[name] = torch.zeros_like(shard.master)
                pieces += [
                    replace(piece, key=f"optimizer.state.{name}.{piece.key}")
                    for piece in self._cut(shard, state[name])
                ]
            if isinstance(self._inner, torch.optim.Adam):
                state.setdefault("step", self._counter(0))
        return pieces

    def set_update_count(self, count: int) -> None:
        """Adam's bias correction. torch counts for each parameter, Apex for each group."""
        if isinstance(self._inner, torch.optim.Adam):
            for state in filter(None, self._inner.state.values()):
                state["step"] = self._counter(count)
        elif self._inner is not None:
            for group in self._inner.param_groups:
                group["step"] = count

    def set_loss_scaler(self, stored: dict[str, Any]) -> None:
        """The engines have the scale in common, and each its own counters."""
        if state := self.loss_scaler():
            self._restore_loss_scaler({name: stored.get(name, state[name]) for name in state})

    @abstractmethod
    def publish_weights(self) -> None:
        """After the pieces were filled: round them into the model, on all data-parallel ranks."""

    @abstractmethod
    def loss_scaler(self) -> dict[str, Any]:
        """Empty unless the scale is dynamic."""

    @abstractmethod
    def _restore_loss_scaler(self, state: dict[str, Any]) -> None: ...

    def _counter(self, count: int) -> torch.Tensor:
        on_device = self._inner.defaults["fused"] or self._inner.defaults["capturable"]
        return torch.tensor(
            float(count), device=self._shards[0].master.device if on_device else "cpu"
        )

    def _cut(self, shard: Shard, values: torch.Tensor) -> Iterator[ShardedTensor]:
        own = _local(values).detach().view(-1)[shard.window]
        return cut_shards(shard.blocks, own, shard.start, self._vocab_size)


class MegatronState(TrainingState):
    def __init__(self, chunks: list[Any], optimizer: Any, vocab_size: int) -> None:
        (optimizer,) = getattr(optimizer, "chained_optimizers", [optimizer])
        self._chunks, self._optimizer = chunks, optimizer
        shards = [shard for chunk in chunks for shard in self._find_shards(chunk)]
        inner, kind = (optimizer.optimizer, optimizer.config.optimizer) if optimizer else (None, "")
        super().__init__(shards, inner, kind, vocab_size)

    def publish_weights(self) -> None:
        optimizer = self._optimizer
        if hasattr(optimizer, "_copy_main_params_to_model_params"):
            optimizer._copy_main_params_to_model_params()
        if isinstance(optimizer, DistributedOptimizer):
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)

    def loss_scaler(self) -> dict[str, Any]:
        scaler = getattr(self._optimizer, "grad_scaler", None)
        state = scaler.state_dict() if scaler else {}
        return state and state | {"scale": state["scale"].item()}

    def _restore_loss_scaler(self, state: dict[str, Any]) -> None:
        scale = torch.tensor([float(state["scale"])])
        self._optimizer.grad_scaler.load_state_dict(state | {"scale": scale})

    def _find_shards(self, chunk: Any) -> Iterator[Shard]:
        model = get_attr_wrapped_model(chunk, "placements", return_model_obj=True)
        optimizer = self._optimizer
        if not isinstance(optimizer, DistributedOptimizer):
            for name, parameter in model.named_parameters():
                yield Shard(model.placements[name], getattr(parameter, "main_param", parameter), 0)
        elif optimizer.ddp_config.use_megatron_fsdp:
            for name, master in chunk.param_and_grad_buffer.optimizer_named_parameters:
                if _local(master).numel():
                    blocks = unreplicated(model.placements[name.removeprefix("module.")])
                    yield Shard(blocks, master, master.megatron_fsdp_slice.start)
        else:
            for name, parameter in model.named_parameters():
                if parameter in optimizer.model_param_gbuf_map:
                    group, order = optimizer.model_param_group_index_map[parameter]
                    master = optimizer.optimizer.param_groups[group]["params"][order]
                    start = optimizer._get_model_param_range_map(parameter)["param"].start
                    yield Shard(unreplicated(model.placements[name]), master, start)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def unreplicated(blocks: list[ShardedTensor]) -> list[ShardedTensor]:
    """Only replica 0 is saved, and a shard has no copy on another data-parallel rank."""
    return [replace(block, replica_id=(*block.replica_id[:-1], 0)) for block in blocks]
