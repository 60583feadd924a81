"""The loop that DeepSpeed leaves to its user. It drives the callbacks of the Megatron engine."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import global_vars, training
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.datasets.data_samplers import build_pretraining_data_loader

from megatron_ext.masks import Batch
from megatron_ext.training.checkpoints import Checkpoints
from megatron_ext.training.engines.deepspeed.config import deepspeed_config
from megatron_ext.training.engines.deepspeed.engine import (
    GROUPS,
    backward,
    loss_scaler,
    start_engine,
    take_step,
)
from megatron_ext.training.engines.deepspeed.state import ZeroState
from megatron_ext.training.engines.megatron import ModelBuilder
from megatron_ext.training.loop import Data, Steps
from megatron_ext.training.record import Recorder
from megatron_ext.training.settings import Run
from megatron_ext.training.step import Step
from megatron_ext.training.tuning import Tuning


class Loop:
    def __init__(
        self, run: Run, config: Any, recorder: Recorder, callbacks: Sequence[Callback]
    ) -> None:
        self._run, self._config, self._recorder = run, config, recorder
        self._began = time.monotonic()
        self._step, self._data = Step(run), Data(run, config, recorder)
        self._steps = Steps(run, config, self._step, recorder)
        checkpoints = Checkpoints(
            run, recorder, lambda _: ZeroState(self._engine, run.shape.vocab_size)
        )
        self._callbacks = [
            self._data,
            Tuning(run, config, self._data, recorder),
            checkpoints,
            self._steps,
            *callbacks,
        ]
        self._context = CallbackContext(model=None)

    def train(self) -> str:
        """Returns "finished", "paused" or "stopped"."""
        flags, last_step = self._run.flags, self._recorder.last_step
        self._set_up()
        progress = self._context.train_state
        batches = self._batches(0, progress.consumed_train_samples)
        self._trigger("on_train_start")
        while progress.iteration < last_step and not flags.skip_train:
            micro_batches = list(islice(batches, self._run.layout.micro_batches))
            is_skipped = progress.iteration + 1 in flags.iterations_to_skip
            if not is_skipped:
                self._train_step(micro_batches)
            progress.iteration += 1
            progress.consumed_train_samples += flags.global_batch_size
            if is_skipped:
                continue
            step, leaves = progress.iteration, self._should_leave(progress.iteration)
            if flags.eval_interval and step % flags.eval_interval == 0:
                self._evaluate(1, "eval")
            if (
                leaves
                or step == last_step
                or (flags.save_interval and step % flags.save_interval == 0)
            ):
                training.save_checkpoint(step)  # ours, through patches.checkpoint_hook
            if leaves and step < last_step:
                self._trigger("on_train_end")
                return self._steps.left_early()
        self._trigger("on_train_end")
        self._evaluate(1, "eval")
        self._evaluate(2, "test")
        return "finished"

    def _set_up(self) -> None:
        run, flags, context = self._run, self._run.flags, self._context
        settings = run.ranks.together(lambda: deepspeed_config(flags, run.layout.micro_batches))
        training.initialize_megatron(training=True)
        context.train_state = global_vars.get_train_state()
        self._trigger("on_setup_start")
        with torch.device("meta"):
            groups = ProcessGroupCollection.use_mpu_process_groups()
            model = ModelBuilder(self._config.model).build_model(groups).to(run.dtype)
        adam = {
            "lr": flags.lr,
            "betas": (flags.adam_beta1, flags.adam_beta2),
            "eps": flags.adam_eps,
        }
        self._engine = engine = run.ranks.together(
            lambda: start_engine(model, settings, run.device, **adam)
        )
        context.model = [model]
        context.optimizer = SimpleNamespace(
            optimizer=engine.basic_optimizer,
            param_groups=engine.basic_optimizer.param_groups,
            get_loss_scale=lambda: torch.tensor(float(loss_scaler(engine).cur_scale)),
        )
        context.scheduler = training.get_optimizer_param_scheduler(engine.basic_optimizer)
        self._trigger("on_data_init_start")

    def _train_step(self, micro_batches: list[Batch]) -> None:
        """DeepSpeed averages over ranks, so each loss is weighted to give the mean over targets."""
        run, context, engine = self._run, self._context, self._engine
        self._trigger("on_train_step_start")
        targets = sum(int(batch.loss_mask.count_nonzero()) for batch in micro_batches)
        count = torch.tensor(targets, device=run.device)
        dist.all_reduce(count, group=GROUPS.get_data_parallel_group())
        weight = run.layout.dp * self._step.positions / max(1, int(count))
        for batch in micro_batches:
            losses, reduce = self._step.forward(iter([batch]), engine)
            backward(engine, reduce(losses)[0] * weight)
            if batch is not micro_batches[-1]:
                engine.step()  # which only counts, until the last one
        context.grad_norm = take_step(engine)
        context.skipped_iter = context.grad_norm is None
        if not context.skipped_iter:
            context.scheduler.step(run.flags.global_batch_size)
        self._step.totals = self._step.collect()
        self._log("lm loss", self._step.totals.loss, context.train_state.iteration + 1)
        self._trigger("on_train_step_end")

    @torch.no_grad()
    def _evaluate(self, split: int, event: str) -> None:
        settings = self._config.validation
        if self._data.splits[split] is None or not settings.eval_iters:
            return
        samples = settings.eval_iters * settings.eval_global_batch_size // self._run.layout.dp
        batches = self._batches(split, 0)
        self._engine.eval()
        for _ in range(samples // settings.eval_micro_batch_size):
            losses, reduce = self._step.forward(batches, self._engine)
            reduce(losses)
        self._engine.train()
        self._trigger(f"on_{event}_end")

    def _should_leave(self, step: int) -> bool:
        interval, minutes = self._config.train.exit_interval, self._run.flags.exit_duration_in_mins
        is_late = minutes and any(
            self._run.ranks.gather(time.monotonic() - self._began > 60 * minutes)
        )
        return bool(is_late or (interval and step % interval == 0))

    def _batches(self, split: int, consumed: int) -> Iterator[Batch]:
        return iter(build_pretraining_data_loader(self._data.splits[split], consumed))

    def _trigger(self, event: str) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self._context)

    @staticmethod
    def _log(name: str, value: float, step: int) -> None:
        if writer := global_vars.get_tensorboard_writer():
            writer.add_scalar(name, value, step)
