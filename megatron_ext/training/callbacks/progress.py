"""Running Megatron's `pretrain` loop, and what happens around each of its steps."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.core.utils import get_model_config
from megatron.training import global_vars, training
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.checkpoint.optimizer_state import MegatronState
from megatron_ext.data.dataset import Samples, build_samples
from megatron_ext.models.initialize import derive_seed
from megatron_ext.training.checkpoints import Checkpoints
from megatron_ext.training.ranks import SharedError
from megatron_ext.training.record import Recorder
from megatron_ext.training.settings import Run
from megatron_ext.training.step import Step
from megatron_ext.training.stopping import Watch
from megatron_ext.training.tuning import Tuning


def train(run: Run, config: Any, recorder: Recorder, callbacks: Sequence[Callback]) -> str:
    """Returns "finished", "paused" or "stopped"."""
    step = Step(run)
    data = Data(run, config, recorder)
    steps = Steps(run, config, step, recorder)

    checkpoints = Checkpoints(
        run, recorder, lambda at: MegatronState(at.model, at.optimizer, run.shape.vocab_size)
    )

    def datasets(sizes: Any, vp_stage: int | None = None) -> list[Samples | None]:
        return data.splits

    datasets.is_distributed = True  # type: ignore[attr-defined]
    try:
        training.pretrain(
            config,
            datasets,
            ModelType.encoder_or_decoder,
            step.forward,
            callbacks=[data, Tuning(run, config, data, recorder), checkpoints, steps, *callbacks],
        )
    except SystemExit as stop:  # how Megatron leaves after it saved early
        if stop.code:
            raise
        if steps.current < recorder.last_step:
            return steps.left_early()
    return "finished"


class Data(Callback):
    """Builds the datasets before the model, so that bad data is refused early."""

    def __init__(self, run: Run, config: Any, recorder: Recorder) -> None:
        self._run, self._config, self._recorder = run, config, recorder
        self.splits: list[Samples | None] = []

    def on_setup_start(self, context: CallbackContext) -> None:
        run, validation = self._run, self._config.validation
        stored = run.start.training if run.start else {}
        steps_left = max(1, self._recorder.last_step - run.first_step)
        train_size = stored.get("consumed_samples", 0) + steps_left * run.layout.global_batch_size
        eval_size = validation.eval_iters * validation.eval_global_batch_size
        marker = Path(run.flags.data_cache_path, "complete")
        if is_ours := "data_cache_path" not in run.flags.given:
            run.ranks.first(lambda: _drop_unless_complete(marker))
        self.splits = run.ranks.together(
            lambda: build_samples(self._config.data.dataset, run.objective, train_size, eval_size)
        )
        run.watchdog.beat()
        if is_ours:
            run.ranks.first(marker.touch)
        if validation.eval_iters and self.splits[1] is None:
            run.warnings.append("no validation, since its share of the data holds no sample")
            validation.eval_iters = 0


def _drop_unless_complete(marker: Path) -> None:
    """Megatron would take an index that a killed job left half written."""
    if marker.exists():
        marker.unlink()
    else:
        shutil.rmtree(marker.parent, ignore_errors=True)
        marker.parent.mkdir(parents=True, exist_ok=True)


class Steps(Callback):
    def __init__(self, run: Run, config: Any, step: Step, recorder: Recorder) -> None:
        self._run, self._config, self._step, self._recorder = run, config, step, recorder
        self._watch = Watch(run)
        self.request: str | None = None
        self.current = run.first_step

    def on_data_init_start(self, context: CallbackContext) -> None:
        get_model_config(context.model[0]).finalize_model_grads_func = self._step.finalize_gradients
        self._watch.listen()
        self._run.watchdog.beat()

    def on_train_step_start(self, context: CallbackContext) -> None:
        # Dropout depends on the step and not on history, so checkpoints hold no random state.
        seed = derive_seed(
            self._run.flags.seed,
            context.train_state.iteration,
            parallel_state.get_data_parallel_rank(),
            parallel_state.get_pipeline_model_parallel_rank(),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        self._lr = get_canonical_lr_for_logging(context.optimizer.param_groups)
        self._loss_scale = context.optimizer.get_loss_scale().item()
        self._began = time.perf_counter()

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.current = step = context.train_state.iteration + 1
        if seconds := self._run.flags.distributed_timeout_seconds_after_init:
            self._run.watchdog.timeout_seconds = seconds
        self._run.watchdog.beat()
        grad_norm = (
            None if context.skipped_iter or context.grad_norm is None else float(context.grad_norm)
        )
        status = self._watch.poll()
        record = self._recorder.stepped(
            step,
            self._step.totals,
            time.perf_counter() - self._began,
            grad_norm=grad_norm,
            lr=float(self._lr),
            loss_scale=self._loss_scale,
            peak_memory_gib=status.peak_memory / 2**30,
        )
        if writer := global_vars.get_tensorboard_writer():
            for name in ("target_tokens", "tokens_per_second", "tflops_per_rank"):
                writer.add_scalar(name, record[name], step)
        self._refuse_divergence(step, context.skipped_iter, grad_norm)
        if step < self._recorder.last_step and status.request:
            self.request = status.request
            cause = "found the stop file" if self.request == "stopped" else "got a signal"
            self._recorder.say(f"{cause}: saving step {step}")
            self._config.train.exit_interval = 1

    def left_early(self) -> str:
        self._recorder.say("stopped: the same command resumes")
        return self.request or "stopped"

    def on_eval_end(self, context: CallbackContext) -> None:
        self._recorder.evaluated(
            context.train_state.iteration, "valid_loss", self._step.collect().loss
        )

    def on_test_end(self, context: CallbackContext) -> None:
        self._recorder.evaluated(
            context.train_state.iteration, "test_loss", self._step.collect().loss
        )

    def _refuse_divergence(self, step: int, skipped: bool, grad_norm: float | None) -> None:
        """All ranks see the same figures, so all stop, before anything broken is saved."""
        flags, loss = self._run.flags, self._step.totals.loss
        if "check_for_nan_in_loss_and_grad" in flags.given:
            return
        if skipped:
            diverged = flags.fp16 and self._loss_scale <= flags.min_loss_scale
        else:
            diverged = not math.isfinite(loss + (grad_norm or 0.0))
        if diverged:
            raise SharedError(
                f"training diverged at step {step} (loss {loss}, gradient norm {grad_norm}). "
                "Resume with a lower --lr, or with --ckpt-step and --iterations-to-skip"
            )
