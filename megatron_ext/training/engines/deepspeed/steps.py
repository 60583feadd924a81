"""The DeepSpeed engine: Megatron's loop, with DeepSpeed's model, optimizer and training step."""

from __future__ import annotations

from collections.abc import Container
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import (
    get_current_global_batch_size,
    get_num_microbatches,
)
from megatron.training import training
from megatron.training.callbacks import CallbackContext, CallbackManager

from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.patches import engine_hooks
from megatron_ext.training.engines.deepspeed import engine as zero
from megatron_ext.training.engines.deepspeed.config import deepspeed_config, with_file_settings
from megatron_ext.training.engines.deepspeed.state import ZeroState
from megatron_ext.training.engines.megatron import (
    FROM_THE_META_DEVICE,
    MegatronEngine,
    ModelBuilder,
)
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.step import ForwardStep
from megatron_ext.training.tuning.layer_inputs import DTYPES


class DeepSpeedEngine(MegatronEngine):
    with_own_settings = staticmethod(with_file_settings)

    def __init__(self, settings: Settings, forward: ForwardStep, ranks: Ranks) -> None:
        super().__init__(settings, forward, ranks)
        self._zero_config = deepspeed_config(settings.flags, settings.run.layout.micro_batches)
        self._run, self._device, self._ranks = settings.run, settings.choices.device, ranks

    def train(self, datasets: Any, callbacks: CallbackManager, skipped: Container[int]) -> None:
        engine_hooks.apply(self._set_up, self._train_step)
        self._pretrain(
            datasets, lambda batches, _: self._forward(batches, self._engine), callbacks, skipped
        )

    def state(self, context: CallbackContext) -> TrainingState:
        return ZeroState(self._engine, self._kind)

    @staticmethod
    def _sharding(settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, FROM_THE_META_DEVICE | {"use_distributed_optimizer": False}

    def _set_up(self, process_groups: Any) -> tuple[list[Any], Any, Any]:
        with torch.device("meta"):
            model = (
                ModelBuilder(self.config.model)
                .build_model(process_groups)
                .to(DTYPES[self._run.dtype])
            )
        own = self.config.optimizer
        adam = {"lr": own.lr, "betas": (own.adam_beta1, own.adam_beta2), "eps": own.adam_eps}
        groups = zero.parameter_groups(model, own)
        self._engine = engine = self._ranks.together(
            lambda: zero.start_engine(model, self._zero_config, self._device, groups, **adam)
        )
        # What Megatron's loop and callbacks ask of an optimizer.
        optimizer = SimpleNamespace(
            optimizer=engine.basic_optimizer,
            param_groups=engine.basic_optimizer.param_groups,
            get_loss_scale=lambda: torch.tensor(float(zero.loss_scaler(engine).cur_scale)),
            scale_loss=None,
            is_stub_optimizer=False,
        )
        return [model], optimizer, training.get_optimizer_param_scheduler(engine.basic_optimizer)

    def _train_step(self, batches: Any, scheduler: Any) -> tuple[float, float | None]:
        """Take one step, and return its loss and gradient norm.

        DeepSpeed averages over ranks, so each loss is weighted to give the mean over targets.
        """
        forward, engine = self._forward, self._engine
        rows = get_current_global_batch_size()
        if rows != engine.train_batch_size():
            engine.set_train_batch_size(rows)
            engine.micro_steps = 0  # it finds a step's end by this count's remainder
        micro_batches = [next(batches) for _ in range(get_num_microbatches())]
        targets = sum(float(batch.loss_mask.sum(dtype=torch.float64)) for batch in micro_batches)
        count = torch.tensor(targets, dtype=torch.float64, device=self._device)
        dist.all_reduce(count, group=zero.GROUPS.get_data_parallel_group())
        weight = self._run.layout.dp * forward.positions / (float(count) or 1)
        for batch in micro_batches:
            losses, reduce = forward(iter([batch]), engine)
            engine.backward(reduce(losses)[0] * weight, scale_wrt_gas=False)
            if batch is not micro_batches[-1]:
                engine.step()  # which only counts, until the last one
        grad_norm = zero.take_step(engine)
        if grad_norm is not None:
            scheduler.step(rows)
        forward.totals = forward.collect()
        return forward.totals.loss, grad_norm


ENGINE = DeepSpeedEngine
