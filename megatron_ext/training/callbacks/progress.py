"""Around each step: seeding it, recording it, and deciding whether the run goes on."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Container
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training import global_vars
from megatron.training.callbacks import CallbackContext

from megatron_ext.models.initialize import derive_seed
from megatron_ext.patches import repeated_steps
from megatron_ext.training.callbacks.overflows import Overflows
from megatron_ext.training.callbacks.stopping import StopRequests
from megatron_ext.training.processes.watchdog import Watchdog
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Schedule
from megatron_ext.training.step import ForwardStep, Totals

PLOTTED = ("target_tokens", "tokens_per_second", "tflops_per_rank")


class Progress:
    """Seeds each step's dropout, records its figures, and stops the run when it must."""

    def __init__(
        self,
        schedule: Schedule,
        steps_to_skip: Container[int],
        forward: ForwardStep,
        recorder: Recorder,
        requests: StopRequests,
        watchdog: Watchdog,
        overflows: Overflows,
        save_and_exit: Callable[[], None],
        set_loss_scale: Callable[[float], None],
    ) -> None:
        self._schedule, self._forward, self._recorder = schedule, forward, recorder
        self._requests, self._watchdog, self._save_and_exit = requests, watchdog, save_and_exit
        self._overflows, self._has_stepped = overflows, False
        self._set_loss_scale, self._steps_to_skip = set_loss_scale, steps_to_skip
        self._request: str | None = None
        self.agreed = [0.0, 0.0]  # the latest step's loss and gradient norm, the same on all ranks

    @property
    def totals(self) -> Totals:
        """The sums of the latest step that was trained on."""
        return self._forward.totals

    @property
    def is_paused(self) -> bool:
        return self._request == "paused"

    def go_back(self, updates: int) -> None:
        self._overflows.go_back(updates)

    def listen(self, context: CallbackContext) -> None:
        self._state = context.train_state
        self._requests.listen()
        self._watchdog.beat()
        repeated_steps.apply(self._may_repeat, self._prepare_repeat)

    def begin_step(self, context: CallbackContext) -> None:
        if self._has_stepped:  # the first step compiles
            self._watchdog.expect_steps()
        else:  # anew, or the loader's threads would pass for work
            self._watchdog.expect_slow_work()
        # Dropout depends on the step and not on history, so checkpoints hold no random state.
        seed = derive_seed(
            self._schedule.seed,
            context.train_state.iteration,
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
            parallel_state.get_pipeline_model_parallel_rank(),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        self._lr = get_canonical_lr_for_logging(context.optimizer.param_groups)
        self.loss_scale = context.optimizer.get_loss_scale().item()
        self._context, self._began = context, time.perf_counter()

    def _may_repeat(self) -> bool:
        is_left_out = self._state.iteration + 1 in self._steps_to_skip
        return self._overflows.may_repeat(self.loss_scale) and not is_left_out

    def _prepare_repeat(self) -> bool:
        """Begin the step anew, with the same dropout and half the loss scale, if that can help."""
        if not math.isfinite(self.totals.loss):
            return False
        self._set_loss_scale(self.loss_scale / 2)
        self.begin_again(f"the loss scale settles to {self.loss_scale / 2:.0f}")
        return True

    def begin_again(self, reason: str) -> None:
        self._recorder.say(f"step {self._state.iteration + 1}  repeated: {reason}")
        self.begin_step(self._context)

    def end_step(self, context: CallbackContext) -> None:
        step = context.train_state.iteration + 1
        # Replicas compute the norm separately, and a faulty GPU must not make them disagree.
        figures = (self.totals.loss, 0 if context.skipped_iter else float(context.grad_norm or 0))
        request, peak_memory, self.agreed = self._requests.poll(
            [each if math.isfinite(each) else math.inf for each in figures]
        )
        course = self._schedule.course
        if course.prefix_from and course.prefix_from in course.samples_of(step):
            self._recorder.event("prefix", step, f"prefixes begin at sample {course.prefix_from:,}")
        if step in self._steps_to_skip:
            self._announce_skipping(step)
        else:
            self._finish_step(step, context, peak_memory)
        self._recorder.reached(step)
        self._watchdog.expect_slow_work()
        if step >= self._schedule.last_step:
            self._overflows.require_an_update(is_finished=True)
        elif request:
            self._request = request
            cause = "found the stop file" if request == "stopped" else "got a signal"
            self._recorder.say(f"{cause}: saving step {step}")
            self._save_and_exit()

    def _announce_skipping(self, step: int) -> None:
        """Say one line for each stretch of skipped steps."""
        steps = self._steps_to_skip
        if step - 1 not in steps or step - 1 == self._schedule.first_step:
            last = next(each for each in itertools.count(step) if each + 1 not in steps)
            stretch = f"steps {step} to {last}" if last > step else f"step {step}"
            is_asked = step in self._schedule.course.skipped_steps
            cause = "--iterations-to-skip" if is_asked else "the run diverged there"
            self._recorder.say(f"{stretch}  skipped: {cause}")

    def _finish_step(self, step: int, context: CallbackContext, peak_memory: int) -> None:
        self._has_stepped, skipped = True, context.skipped_iter
        if seconds := self._schedule.timeout_after_first_step:
            self._watchdog.timeout_seconds = seconds
        grad_norm = None if skipped or context.grad_norm is None else float(context.grad_norm)
        record = self._recorder.stepped(
            step,
            self._forward.totals,
            time.perf_counter() - self._began,
            grad_norm=grad_norm,
            lr=float(self._lr),
            loss_scale=self.loss_scale,
            peak_memory_gib=peak_memory / 2**30,
        )
        plot(step, {name: record[name] for name in PLOTTED} | self._forward.totals.parts("loss"))
        if line := self._overflows.count(step, skipped, self.loss_scale, self.totals.loss):
            self._recorder.say(line)
        if not skipped and self._overflows.may_raise(self.loss_scale):
            self._set_loss_scale(2 * self.loss_scale)

    def outcome(self) -> str:
        """Say how the run ended: "finished", "paused" if it may be requeued, or "stopped"."""
        if not self._schedule.trains or self._state.iteration >= self._schedule.last_step:
            return "finished"
        if not self._request:
            self._overflows.require_an_update(is_finished=False)
        self._recorder.say("stopped: the same command resumes")
        return self._request or "stopped"


def plot(step: int, figures: dict[str, Any]) -> None:
    """Add to what Megatron sends to TensorBoard and wandb, from the rank that has the writers."""
    if writer := global_vars.get_tensorboard_writer():
        for name, value in figures.items():
            writer.add_scalar(name, value, step)
    if wandb := global_vars.get_wandb_writer():
        wandb.log(figures, step)
