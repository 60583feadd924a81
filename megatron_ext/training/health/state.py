"""What a run knows of its own health, and how a checkpoint stores that."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from megatron_ext.training.health.judge import Judge
from megatron_ext.training.health.way_back import Rollback, WayBack, skipped_steps
from megatron_ext.training.resolving.settings import Settings


class Health:
    """Holds the judge, the rollbacks so far, and the steps that they and the user skip."""

    def __init__(self, settings: Settings) -> None:
        flags, start, schedule = settings.flags, settings.start, settings.schedule
        self._limits = (flags.spike_patience, math.log(settings.run.shape.vocab_size))
        # What the usual loss depends on, among the things that a resume may change.
        self._basis = [settings.mixture.since, flags.hidden_dropout, flags.attention_dropout]
        stored = start.training.health if start and start.training else {}
        self._restore(stored)
        if self.judge.spike and schedule.on_divergence != "continue":
            self.judge.spike.has_diverged = False  # it went on under `continue`, so ask again
        old = (start and start.training and start.training.course) or schedule.course
        rollbacks = stored.get("rollbacks", ())
        self.rollbacks = [Rollback(*each).renumbered(old, schedule.course) for each in rollbacks]
        self.steps_to_skip = skipped_steps(schedule.course, self.rollbacks)

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint stores, so that a resumed run is judged as this one would be."""
        rollbacks = [list(each) for each in self.rollbacks]
        return {"basis": self._basis, "judge": self.judge.record(), "rollbacks": rollbacks}

    def roll_back(self, way: WayBack, plan: Rollback, stored: Mapping[str, Any]) -> None:
        """Take up the history that the plan's checkpoint has `stored`, and skip its steps."""
        trusted_step = min(self.judge.trusted_step, plan.to_step)
        self._restore(stored)
        self.judge.trusted_step = trusted_step
        self.rollbacks = [*way.rollbacks, plan]
        self.steps_to_skip.clear()  # in place, since Megatron's loop holds this set
        self.steps_to_skip.update(skipped_steps(way.course, self.rollbacks))

    def _restore(self, stored: Mapping[str, Any]) -> None:
        self.judge = Judge.from_record(*self._limits, stored.get("judge", {"trusted_step": -1}))
        if stored.get("basis") != self._basis:
            self.judge.forget_history()
        self.loss = 0.0  # of the latest step that was trained on; infinity stands for NaN too
