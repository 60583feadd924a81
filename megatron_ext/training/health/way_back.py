"""Choose the checkpoint and the skipped steps with which a diverged run tries again."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ext.checkpoint.folders import saved_steps, step_folder
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.slurm.started import own_command
from megatron_ext.training.health.judge import CONFIRMING_STEPS, SCORE_AT_THE_END
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.util.errors import UsageError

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


def find_target(settings: Settings, trusted_step: int, first_bad: int) -> int | None:
    """Return the step to go back to, which is the newest healthy one that this run can load.

    Without one, it is the oldest checkpoint from before the spike, or else this job's own start.
    """
    root, start = settings.folder.checkpoints, settings.start
    steps = [step for step in saved_steps(root) if step < first_bad]
    healthy = [step for step in steps if step <= trusted_step]
    for step in (*reversed(healthy), *steps[len(healthy) :]):
        if step == settings.schedule.first_step or _continues(step_folder(root, step), settings):
            return step
    first_step = settings.schedule.first_step
    return first_step if first_step < first_bad and (not start or start.folder.exists()) else None


def _continues(folder: Path, settings: Settings) -> bool:
    """Tell whether a checkpoint has this run's model and optimizer, and lies in its mixture."""
    try:
        stored = read_manifest(folder)
    except UsageError:
        return False
    return (
        stored.training is not None
        and stored.shape == settings.saving.manifest.shape
        and stored.training.optimizer == settings.flags.optimizer
        and stored.training.consumed_samples >= settings.mixture.since
    )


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
    how = "run" if command else "start the job again with these flags added"
    return (
        f"To go back to step {plan.to_step} and {around}, {how}:\n  {shlex.join(command + flags)}"
    )
