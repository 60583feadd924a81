"""Judge each step's loss and gradient norm against the run's own recent history.

This is plain arithmetic on two numbers a step, so every rank and every resume decides alike.
docs/monitoring.md states the rule, and `scripts/false_alarms.py` tries it on healthy runs.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from megatron_ext.checkpoint.folders import CONFIRMING_STEPS

HISTORY_STEPS = 100  # over which the noise of the loss and the usual gradient norm are taken
LEVEL_STEPS = 20  # the usual loss is their median
FEWEST_STEPS = 10  # with less history, only a loss far worse than guessing is high
# A loss is high if it exceeds the usual one by the largest of these three margins.
LEAST_MARGIN, RELATIVE_MARGIN, NOISE_FACTOR = 0.3, 0.1, 3
NORM_FACTOR = 10  # a gradient norm is high at this multiple of the history's 90th percentile
NANS_TO_DIVERGE = 4  # one batch may overflow fp16 in a healthy model
SCORE_AT_THE_END = 5  # at its last step a run has no time to recover, so less evidence suffices

Finding = Literal["spike", "recovered", "diverged"]


@dataclass
class Spike:
    """A stretch of steps that began with a high loss or norm, and has not recovered yet."""

    first_step: int
    usual_loss: float | None
    loss_limit: float  # as of its first step, so that a spike cannot excuse itself
    score: float = 0  # its high steps less its calm ones
    has_diverged: bool = False


@dataclass
class Judge:
    """Follows a run step by step. Its fields, but for the first two, are stored in checkpoints."""

    patience: int  # the score at which a spike counts as a divergence
    guessing_loss: float  # of a uniform guess
    trusted_step: int = -1  # states up to this step are healthy
    calm_steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    lowest_level: float | None = None  # of the usual loss, against a climb too slow to stand out
    spike: Spike | None = None

    def record(self) -> dict[str, Any]:
        stored = asdict(self)
        del stored["patience"], stored["guessing_loss"]
        return stored

    @classmethod
    def from_record(cls, patience: int, guessing_loss: float, stored: Mapping[str, Any]) -> Judge:
        spike = stored.get("spike") and Spike(**stored["spike"])
        lists = {name: list(stored.get(name, ())) for name in ("calm_steps", "losses", "norms")}
        return cls(patience, guessing_loss, **{**stored, **lists, "spike": spike})

    def forget_history(self) -> None:
        """Start anew, because the data or the model's dropout has changed what a usual loss is."""
        self.losses, self.norms, self.lowest_level, self.spike = [], [], None, None

    def expect_another_level(self) -> None:
        """Forget what was usual, because the mask changes. A spike that has begun goes on."""
        spike = self.spike
        self.forget_history()
        self.spike = spike

    def judge(
        self, step: int, loss: float, norm: float | None, is_broken: bool = False
    ) -> Finding | None:
        """Take in one step, and return what has changed with it.

        `norm` is None where the gradients overflowed. `is_broken` says that the run cannot
        recover by itself, whatever its loss is.
        """
        earlier = self.spike
        limit = earlier.loss_limit if earlier else self._loss_limit(loss)
        loss_is_high = is_broken or not loss <= limit
        is_high = loss_is_high or self._is_high_norm(norm)
        if is_high and earlier is None:
            self.spike = Spike(step, self._level(), limit)
        self._remember(loss, norm)
        if (spike := self.spike) is None:
            self._confirm(step)
            return None
        rise = 1 if math.isfinite(loss) else self.patience / NANS_TO_DIVERGE
        spike.score = min(self.patience, spike.score + (rise if is_high else -1))
        if spike.score <= 0:
            self.spike = None
            return "recovered"
        # Clipping makes a large gradient harmless, so a norm alone never ends a run.
        if (
            is_broken or (loss_is_high and spike.score >= self.patience)
        ) and not spike.has_diverged:
            spike.has_diverged = True
            return "diverged"
        return None if earlier else "spike"

    def ends_badly(self, loss: float) -> bool:
        """Tell whether a run whose last step had this loss has ended in a divergence."""
        if self.spike is None or loss <= self.spike.loss_limit:
            return False
        return self.spike.score >= SCORE_AT_THE_END or not loss < 10 * self.spike.loss_limit

    def _level(self) -> float | None:
        return statistics.median(self.losses[-LEVEL_STEPS:]) if self.losses else None

    def _loss_limit(self, loss: float) -> float:
        level, losses = self._level(), self.losses
        if level is None or len(losses) < FEWEST_STEPS:
            first = [loss] if math.isfinite(loss) else []
            return 2 * max([self.guessing_loss, *(losses or first)])
        # Differences between neighbours measure noise, and leave out the fall of an early loss.
        noise = _ninetieth_percentile([abs(b - a) for a, b in itertools.pairwise(losses)])
        margin = max(LEAST_MARGIN, RELATIVE_MARGIN * level, NOISE_FACTOR * noise)
        if self.lowest_level is not None:
            level = min(level, self.lowest_level + 2 * margin)
        return level + margin

    def _is_high_norm(self, norm: float | None) -> bool:
        if norm is None or len(self.norms) < FEWEST_STEPS:
            return False
        return norm > NORM_FACTOR * _ninetieth_percentile(self.norms)

    def _remember(self, loss: float, norm: float | None) -> None:
        if math.isfinite(loss):
            self.losses = [*self.losses, loss][-HISTORY_STEPS:]
        if norm and math.isfinite(norm):
            self.norms = [*self.norms, norm][-HISTORY_STEPS:]
        if len(self.losses) >= LEVEL_STEPS:
            levels = (self._level(), self.lowest_level)
            self.lowest_level = min(level for level in levels if level is not None)

    def _confirm(self, step: int) -> None:
        self.calm_steps = [*self.calm_steps, step][-CONFIRMING_STEPS:]
        if len(self.calm_steps) == CONFIRMING_STEPS:
            self.trusted_step = max(self.trusted_step, self.calm_steps[0] - 1)


def _ninetieth_percentile(values: Sequence[float]) -> float:
    return sorted(values)[9 * len(values) // 10]
