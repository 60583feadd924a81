"""Locate this rank's fp32 master weights, optimizer and loss scale inside an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.utils import get_attr_wrapped_model

from megatron_ext.checkpoint.frozen import FrozenWeights
from megatron_ext.checkpoint.shards import MasterShard, local_tensor, unreplicated


class TrainingState(ABC):
    """Gives checkpoints the same view of the training state under every engine."""

    masters: list[MasterShard]  # of the parameters that learn
    frozen: FrozenWeights
    optimizer: Any  # an `OptimizerKind`, or None where a run only evaluates

    def weights(self) -> list[ShardedTensor]:
        return [shard for each in self.masters for shard in each.cut(each.master)]

    def weights_are_finite(self) -> bool:
        sums = [local_tensor(each.master).detach()[each.window].sum() for each in self.masters]
        return not sums or bool(torch.stack(sums).isfinite().all())

    @torch.no_grad()
    def clear(self) -> None:
        """Zero the masters and the optimizer's state, as they are before a run's first load.

        A load leaves out the vocabulary's padding, where a NaN would spread again.
        """
        states = self.optimizer.optimizer.state.values()
        moments = [value for state in states for value in state.values() if torch.is_tensor(value)]
        views = [shard.data for shard in self.optimizer.state()]
        for tensor in (*(each.master for each in self.masters), *moments, *views):
            local_tensor(tensor).zero_()

    def set_loss_scaler(self, stored: dict[str, Any]) -> None:
        """Restore the loss scaler.

        All engines share the scale, but each has counters of its own.
        """
        if state := self.loss_scaler():
            self._restore_loss_scaler({name: stored.get(name, state[name]) for name in state})

    @abstractmethod
    def publish_weights(self) -> None:
        """Round the filled master weights into the model, on all data-parallel ranks."""

    @abstractmethod
    def loss_scaler(self) -> dict[str, Any]:
        """Return the loss scaler's state, which is empty unless the scale is dynamic."""

    @abstractmethod
    def _restore_loss_scaler(self, state: dict[str, Any]) -> None: ...


class MegatronState(TrainingState):
    """Finds the training state in Megatron's optimizer, under any sharding."""

    def __init__(self, chunks: list[Any], optimizer: Any, kind: Any) -> None:
        (outer,) = getattr(optimizer, "chained_optimizers", [optimizer])
        self._chunks, self._outer, self.frozen = chunks, outer, FrozenWeights()
        for chunk in chunks:
            self._find_frozen(chunk)
        self.masters = [shard for chunk in chunks for shard in self._find_masters(chunk)]
        self.optimizer = None if outer is None else kind(outer.optimizer, self.masters)
        if outer is not None:
            outer.optimizer = self.optimizer.optimizer

    def clear(self) -> None:
        self.publish_weights()  # which ends any all-gather that the last update has begun
        super().clear()

    def publish_weights(self) -> None:
        if hasattr(self._outer, "_copy_main_params_to_model_params"):
            self._outer._copy_main_params_to_model_params()
        if isinstance(self._outer, DistributedOptimizer):
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)

    def loss_scaler(self) -> dict[str, Any]:
        scaler = getattr(self._outer, "grad_scaler", None)
        state = scaler.state_dict() if scaler else {}
        return state and state | {"scale": state["scale"].item()}

    def _restore_loss_scaler(self, state: dict[str, Any]) -> None:
        scale = torch.tensor([float(state["scale"])])
        self._outer.grad_scaler.load_state_dict(state | {"scale": scale})

    def _find_frozen(self, chunk: Any) -> None:
        model = get_attr_wrapped_model(chunk, "placements", return_model_obj=True)
        places, vocab_size = model.placements, model.shape.vocab_size
        if self._is_fully_sharded:
            for name, shard in chunk.param_and_grad_buffer.optimizer_named_parameters:
                if not shard.requires_grad:
                    blocks, start = (
                        places[name.removeprefix("module.")],
                        shard.megatron_fsdp_slice.start,
                    )
                    self.frozen.add_shard(blocks, vocab_size, local_tensor(shard), start)
        else:
            for name, parameter in model.named_parameters():
                if not parameter.requires_grad:
                    self.frozen.add_whole(places[name], vocab_size, parameter)

    @property
    def _is_fully_sharded(self) -> bool:
        outer = self._outer
        return isinstance(outer, DistributedOptimizer) and outer.ddp_config.use_megatron_fsdp

    def _find_masters(self, chunk: Any) -> Iterator[MasterShard]:
        model = get_attr_wrapped_model(chunk, "placements", return_model_obj=True)
        outer, places, vocab_size = self._outer, model.placements, model.shape.vocab_size
        if not isinstance(outer, DistributedOptimizer):
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    master = getattr(parameter, "main_param", parameter)
                    yield MasterShard(places[name], vocab_size, master)
        elif self._is_fully_sharded:
            for name, master in chunk.param_and_grad_buffer.optimizer_named_parameters:
                if master.requires_grad and local_tensor(master).numel():
                    blocks = unreplicated(places[name.removeprefix("module.")])
                    yield MasterShard(blocks, vocab_size, master, master.megatron_fsdp_slice.start)
        else:
            for name, parameter in model.named_parameters():
                if parameter in outer.model_param_gbuf_map:
                    group, order = outer.model_param_group_index_map[parameter]
                    master = outer.optimizer.param_groups[group]["params"][order]
                    start = outer._get_model_param_range_map(parameter)["param"].start
                    yield MasterShard(unreplicated(places[name]), vocab_size, master, start)
