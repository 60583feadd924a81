"""Acting on what the judge finds: report a spike, and stop or roll back a run that diverges."""

from __future__ import annotations

import math

from megatron.training.callbacks import CallbackContext

from megatron_ext.checkpoint.folders import saved_steps
from megatron_ext.training.callbacks.checkpoints import Checkpoints
from megatron_ext.training.callbacks.overflows import FORWARD_OVERFLOW
from megatron_ext.training.callbacks.progress import Progress
from megatron_ext.training.health import way_back
from megatron_ext.training.health.judge import HISTORY_STEPS, Finding, Spike
from megatron_ext.training.health.state import Health
from megatron_ext.training.health.way_back import MAX_TRIES, Rollback, WayBack
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.changes import describe_changes
from megatron_ext.training.resolving.settings import Settings


class Divergence:
    """Judges every step, and does what `--on-divergence` says. All ranks decide alike."""

    def __init__(
        self,
        settings: Settings,
        health: Health,
        checkpoints: Checkpoints,
        progress: Progress,
        recorder: Recorder,
        ranks: Ranks,
    ) -> None:
        self._settings, self._schedule, self._health = settings, settings.schedule, health
        self._checkpoints, self._progress = checkpoints, progress
        self._recorder, self._ranks = recorder, ranks
        self._norm: float | None = None
        self._scale_is_spent = False

    def judge(self, context: CallbackContext) -> None:
        step, health = context.train_state.iteration + 1, self._health
        earlier, finding, course = health.judge.spike, None, self._schedule.course
        # The step of the switch may hold both masks, so the next is the first of the new kind.
        if course.prefix_from and step - course.step_of(course.prefix_from) in (0, 1):
            health.judge.expect_another_level()
        if step not in health.steps_to_skip and self._progress.totals.weight:
            finding = self._judge(step, context)
        spike = health.judge.spike
        ends_badly = step >= self._schedule.last_step and health.judge.ends_badly(health.loss)
        if spike and (finding == "diverged" or (ends_badly and not spike.has_diverged)):
            self._diverged(step, spike)
        elif spike and finding == "spike":
            self._recorder.event("spike", step, f"spike: {self._figures(spike)}")
        elif earlier and finding == "recovered":
            message = f"recovered from the spike of step {earlier.first_step}"
            self._recorder.event("recovery", step, message, first_step=earlier.first_step)

    def _judge(self, step: int, context: CallbackContext) -> Finding | None:
        overflowed, floor = bool(context.skipped_iter), self._schedule.min_loss_scale
        loss, norm = self._progress.agreed
        self._health.loss, self._norm = loss, None if overflowed else norm
        self._scale_is_spent = overflowed and self._progress.loss_scale <= (floor or 0)
        is_broken = self._scale_is_spent if overflowed else math.inf in (loss, norm)
        return self._health.judge.judge(step, loss, self._norm, is_broken)

    def _diverged(self, step: int, spike: Spike) -> None:
        first, policy = spike.first_step, self._schedule.on_divergence
        since = f", after a spike from step {first}" if first < step else ""
        message = f"training diverged at step {step}{since}: {self._figures(spike)}"
        if policy != "continue":
            self._checkpoints.writer.wait()
        trusted = self._health.judge.trusted_step
        self._recorder.note("divergence", step, message, first_step=first, trusted_step=trusted)
        if policy == "continue":
            self._recorder.say(f"warning: {message}. It keeps its last healthy checkpoint")
            return
        judge, settings, course = self._health.judge, self._settings, self._schedule.course
        rollbacks = self._health.rollbacks
        found = self._ranks.first(
            lambda: way_back.find_way_back(settings, judge.trusted_step, first, rollbacks)
        )
        way = found or WayBack(0, course, rollbacks)
        bad = way.course.same_steps(course, first, step)
        whole = way_back.plan_rollback(way.step, bad[0], bad[-1], judge.patience, way.rollbacks)
        plan = way_back.within_the_run(whole, bad[0], way.course.last_step)
        if policy == "rollback" and found and plan and plan.attempt <= MAX_TRIES:
            self._recorder.say(message)
            self._roll_back(step, way, plan)
            return
        saved = self._ranks.first(lambda: saved_steps(settings.folder.checkpoints))
        skipped = way_back.skipped_steps(way.course, way.rollbacks)
        command = way_back.command_for(plan or whole, skipped, way.step in saved)
        raise SharedError(" ".join([f"{message}.", *self._advice(first, whole.attempt), command]))

    def _roll_back(self, step: int, way: WayBack, plan: Rollback) -> None:
        self._schedule.course = way.course
        self._schedule.has_left_start |= way.step < self._schedule.first_step
        stored = self._checkpoints.go_back(plan.to_step)
        self._health.roll_back(way, plan, stored.health)
        self._progress.go_back(stored.updates)
        prunes = self._settings.saving.keep is not None
        self._ranks.together(lambda: self._recorder.go_back(plan.to_step, prunes))
        self._ranks.together(lambda: self._recorder.note_renumbering(plan.to_step))
        message = (
            f"rolled back to step {plan.to_step}, and will skip steps {plan.first_skipped} to "
            f"{plan.last_skipped} (try {plan.attempt} of {MAX_TRIES} at this place)"
        )
        self._recorder.event("rollback", step, message, **plan._asdict())

    def _figures(self, spike: Spike) -> str:
        loss = self._health.loss
        text = f"loss {loss:.4g}" if math.isfinite(loss) else "a loss that is not finite"
        if spike.usual_loss is not None:
            text += f" where {spike.usual_loss:.4g} was usual"
        return f"{text}, gradient norm {self._norm:.4g}" if self._norm else text

    def _advice(self, first_bad: int, attempt: int) -> list[str]:
        """Name the likely causes and their remedies, as sentences."""
        flags, start, advice = self._settings.flags, self._settings.start, []
        is_soon = start and start.resumes and first_bad - start.step <= HISTORY_STEPS
        if (
            start
            and start.training
            and is_soon
            and (changes := describe_changes(start.training, flags))
        ):
            advice.append(f"These settings changed at step {start.step}: {changes}.")
        if flags.fp16 and not math.isfinite(self._health.loss):
            advice.append(f"If the weights have not blown up, {FORWARD_OVERFLOW}.")
        elif self._scale_is_spent:
            advice.append("The gradients overflow even at --min-loss-scale.")
        if attempt > 1:
            tries = "1 rollback" if attempt == 2 else f"{attempt - 1} rollbacks"
            advice.append(f"Skipping batches did not help in {tries}, so lower --lr as well.")
        else:
            advice.append("If the data is not the cause, lower --lr as well.")
        if math.isfinite(self._health.loss):
            advice.append("If nothing is wrong, add --on-divergence continue.")
        return advice
