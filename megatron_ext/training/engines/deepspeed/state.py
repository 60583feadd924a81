"""Where DeepSpeed keeps a rank's weights and moments, so that both engines share one checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from megatron_ext.checkpoint.frozen import FrozenWeights
from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.checkpoint.shards import MasterShard, unreplicated
from megatron_ext.training.engines.deepspeed.engine import GROUPS, loss_scaler, stage_0_masters
from megatron_ext.util.errors import UsageError

SCALER_FIELDS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


class ZeroState(TrainingState):
    def __init__(self, engine: Any, kind: Any) -> None:
        self._engine, self._stage = engine, engine.zero_optimization_stage()
        self.masters, self.frozen = list(self._find_masters()), self._find_frozen()
        self.optimizer = kind(engine.basic_optimizer, self.masters)

    @torch.no_grad()
    def publish_weights(self) -> None:
        optimizer = self._engine.optimizer
        if self._stage == 3:
            for group in range(len(optimizer.fp32_partitioned_groups_flat)):
                optimizer._reassign_or_swap_out_partitioned_parameters(group)
        elif self._stage:
            optimizer.update_lp_params()
            self._check_fragments()
        else:
            for parameter, master in stage_0_masters(self._engine).items():
                parameter.copy_(master)

    def clear(self) -> None:
        if self._stage == 3:  # it keeps small parameters gathered from one step to the next
            self._engine.empty_partition_cache()
        super().clear()

    def loss_scaler(self) -> dict[str, Any]:
        scaler = loss_scaler(self._engine)
        if not (self._engine.fp16_enabled() and self._engine.dynamic_loss_scale()):
            return {}
        return {"scale": scaler.cur_scale} | {name: getattr(scaler, name) for name in SCALER_FIELDS}

    def _restore_loss_scaler(self, state: dict[str, Any]) -> None:
        vars(loss_scaler(self._engine)).update(cur_scale=state.pop("scale"), **state)

    def _check_fragments(self) -> None:
        """Refuse settings that reorder DeepSpeed's buffers but not its map of them."""
        for name, parameter in self._engine.module.named_parameters():
            if parameter.requires_grad and (fragment := parameter._hp_mapping) is not None:
                place = fragment.lp_fragment_address
                published = parameter.flatten().narrow(0, place.start, place.numel)
                if not torch.equal(published, fragment.hp_fragment.to(published)):
                    raise UsageError(
                        f"DeepSpeed does not keep {name} where it says: "
                        "take the unusual settings out of --deepspeed-config"
                    )

    def _find_frozen(self) -> FrozenWeights:
        model, frozen = self._engine.module, FrozenWeights()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                continue
            blocks, vocab_size = model.placements[name], model.shape.vocab_size
            if self._stage == 3:
                start = parameter.ds_tensor.numel() * GROUPS.get_data_parallel_rank()
                frozen.add_shard(blocks, vocab_size, parameter.ds_tensor, start)
            else:
                frozen.add_whole(blocks, vocab_size, parameter)
        return frozen

    def _find_masters(self) -> Iterator[MasterShard]:
        model, optimizer = self._engine.module, self._engine.optimizer
        masters = stage_0_masters(self._engine)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            blocks = model.placements[name]
            if self._stage == 3:
                group, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
                flat, start = (
                    optimizer.fp32_partitioned_groups_flat[group],
                    size * GROUPS.get_data_parallel_rank(),
                )
                yield MasterShard(
                    unreplicated(blocks),
                    model.shape.vocab_size,
                    flat,
                    start,
                    slice(offset, offset + size),
                )
            elif not self._stage:
                yield MasterShard(
                    blocks, model.shape.vocab_size, masters.get(parameter, parameter), 0
                )
            elif (fragment := parameter._hp_mapping) is not None:
                group, place = fragment.param_group_index, fragment.hp_fragment_address
                flat = self._engine.basic_optimizer.param_groups[group]["params"][0]
                window = slice(place.start, place.start + place.numel)
                yield MasterShard(
                    unreplicated(blocks),
                    model.shape.vocab_size,
                    flat,
                    fragment.lp_fragment_address.start,
                    window,
                )
