"""Choose the checkpoint and the skipped steps with which a diverged run tries again."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megatron_ext.checkpoint.folders import saved_steps, step_folder
from megatron_ext.checkpoint.manifest import is_good, read_manifest
from megatron_ext.config.course import Course
from megatron_ext.optimizers.base import missing_state
from megatron_ext.slurm.started import own_command
from megatron_ext.training.health.judge import CONFIRMING_STEPS, SCORE_AT_THE_END
from megatron_ext.training.resolving.course import joined
from megatron_ext.training.resolving.migration import migrated
from megatron_ext.training.resolving.settings import Settings

MAX_TRIES = 3  # at one place
STEPS_BEFORE = 5  # that are skipped too, since an update shows its harm only in later losses


class Rollback(NamedTuple):
    """One try at getting past a divergence. Checkpoints store these as lists."""

    to_step: int
    first_skipped: int
    last_skipped: int
    attempt: int  # at this place, from 1

    @property
    def skipped(self) -> range:
        return range(self.first_skipped, self.last_skipped + 1)

    def renumbered(self, old: Course, new: Course) -> Rollback:
        """Return the rollback that skips the same samples, where the batch sizes are others."""
        steps = new.same_steps(old, self.first_skipped, self.last_skipped)
        return self._replace(first_skipped=steps[0], last_skipped=steps[-1])


class WayBack(NamedTuple):
    """A step to go back to. The run goes on from it at today's batch size, which numbers anew."""

    step: int
    course: Course
    rollbacks: list[Rollback]  # the earlier ones, in that course's steps


def skipped_steps(course: Course, rollbacks: Sequence[Rollback]) -> set[int]:
    return course.skipped_steps.union(*(each.skipped for each in rollbacks))


def plan_rollback(
    to_step: int, first_bad: int, step: int, patience: int, earlier: Sequence[Rollback]
) -> Rollback:
    """Plan to skip a spike that lasted from `first_bad` to `step`.

    Each further try at one place skips twice as many steps as the one before.
    """
    is_same_place = earlier and first_bad <= earlier[-1].last_skipped + CONFIRMING_STEPS + patience
    attempt = earlier[-1].attempt + 1 if is_same_place else 1
    widening = 2 ** (attempt - 1)
    first = max(to_step + 1, first_bad - STEPS_BEFORE * widening)
    return Rollback(to_step, first, max(step, first_bad + patience * widening - 1), attempt)


def within_the_run(plan: Rollback, first_bad: int, last_step: int) -> Rollback | None:
    """Shorten the skipped steps, so that enough are left to show that the run has recovered."""
    last = min(plan.last_skipped, last_step - SCORE_AT_THE_END)
    return plan._replace(last_skipped=last) if last >= first_bad else None


def find_way_back(
    settings: Settings, trusted_step: int, first_bad: int, rollbacks: Sequence[Rollback]
) -> WayBack | None:
    """Find the newest healthy step from which this job can go on.

    Without one, it is the oldest checkpoint from before the spike, or else this job's own start.
    """
    root, start, schedule = settings.folder.checkpoints, settings.start, settings.schedule
    steps = [step for step in saved_steps(root) if step < first_bad]
    healthy = [step for step in steps if step <= trusted_step]
    steps = [*reversed(healthy), *steps[len(healthy) :]]
    if schedule.first_step < first_bad and (not start or start.folder.exists()):
        steps.append(schedule.first_step)
    for step in steps:
        is_start = schedule.is_start(step)
        if course := schedule.course if is_start else _course_from(root, step, settings):
            earlier = [each.renumbered(schedule.course, course) for each in rollbacks]
            return WayBack(step, course, earlier)
    return None


def _course_from(root: Path, step: int, settings: Settings) -> Course | None:
    """Return the course from a checkpoint on, or None if this job cannot go on from it."""
    folder, flags, schedule = step_folder(root, step), settings.flags, settings.schedule
    manifest = migrated(folder, read_manifest(folder), flags) if is_good(folder) else None
    if not (manifest and (stored := manifest.training)):
        return None
    consumed = stored.consumed_samples
    if (
        manifest.shape != settings.saving.manifest.shape
        or missing_state(flags, stored)
        or consumed < settings.mixture.since
        or schedule.batches.common_divisor(consumed) % settings.run.layout.batch_multiple
    ):
        return None
    old = stored.course
    assert old
    stretches = old.followed_by(schedule.batches.stretches(step, consumed)).stretches
    return joined(replace(schedule.course, stretches=stretches), old, flags, stored)


def command_for(plan: Rollback, skipped: Collection[int], has_checkpoint: bool) -> str:
    """Spell out how to carry out `plan` by hand, beside the steps that are `skipped` already."""
    steps = sorted(step for step in {*skipped, *plan.skipped} if step > plan.to_step)
    flags = ["--iterations-to-skip", *map(str, steps)]
    around = f"skip steps {plan.first_skipped} to {plan.last_skipped}"
    if not has_checkpoint:
        return (
            f"No checkpoint is older than the spike. To start again and {around}, choose another "
            f"--run-dir and add:\n  {shlex.join(flags)}"
        )
    flags = ["--ckpt-step", str(plan.to_step), *flags]
    command = own_command()
    if any(word.partition("=")[0] == "--notify" for word in command):  # it may hold a secret
        command = []
    how = "run" if command else "start the job again with these flags added"
    return (
        f"To go back to step {plan.to_step} and {around}, {how}:\n  {shlex.join(command + flags)}"
    )
