"""A run's course: its budget, rate, masks, batch sizes and milestones, counted in samples.

Checkpoints store it under these fields' names. docs/checkpoints.md says how a resume changes it.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

# The share of a new run that is trained without prefixes. docs/results.md has the measurement.
PREFIX_FROM = 0.8
# Such a run holds its rate, and then lowers it in a straight line over this share of its length.
DECAY_SHARE = 0.4


class Stretch(NamedTuple):
    """A stretch of steps with one global batch size, which lasts until the next one begins."""

    steps_before: int
    samples_before: int
    size: int


@dataclass(frozen=True)
class Course:
    """What a run has done and will do. Steps are derived from it, since a batch may change."""

    stretches: Sequence[Stretch]
    budget: int = 0
    # The learning rate warms up until `warm_up`, and has fallen to --min-lr at `decay`.
    warm_up: float = 0
    decay: int = 0
    decay_style: str = "constant"
    wsd_decay: int | None = None  # the samples before `decay` in which the WSD style falls
    wsd_decay_style: str | None = None
    # The schedule's max, from --min-lr at 0 to --lr at 1. It joins a changed schedule to the old.
    height: float = 1.0
    weight_decay_ramp: int = 0
    prefix_from: int = 0  # the first sample that may have a prefix
    objective: dict[str, Any] = field(default_factory=dict)  # if the weights may read otherwise
    skipped: Sequence[Sequence[int]] = ()  # each [first, end) of samples, by --iterations-to-skip
    milestone_interval: int | None = None
    earlier_milestones: Sequence[Sequence[int]] = ()  # each an interval, and its last step

    def __post_init__(self) -> None:
        object.__setattr__(self, "stretches", [Stretch(*each) for each in self.stretches])

    @property
    def last_step(self) -> int:
        """The step that ends the run. Megatron rounds down, but up where the batch changes."""
        step = self.step_of(self.budget - 1)
        return step - (len(self.stretches) == 1 and self.samples_after(step) > self.budget)

    def samples_after(self, step: int) -> int:
        """Count the samples that the run has read at the end of this step."""
        steps_before, samples_before, size = self._stretch(0, step)
        return samples_before + (step - steps_before) * size

    def samples_of(self, step: int) -> range:
        return range(self.samples_after(step - 1), self.samples_after(step))

    def step_of(self, sample: int) -> int:
        steps_before, samples_before, size = self._stretch(1, sample)
        return steps_before + (sample - samples_before) // size + 1

    def steps_of(self, first: int, end: int) -> range:
        """Return the steps that hold any of the samples from `first` up to `end`."""
        return range(self.step_of(first), self.step_of(end - 1) + 1)

    def same_steps(self, other: Course, first: int, last: int) -> range:
        """Return the steps that hold the samples of `other`'s steps `first` to `last`."""
        return self.steps_of(other.samples_after(first - 1), other.samples_after(last))

    @property
    def skipped_steps(self) -> set[int]:
        return {step for samples in self.skipped for step in self.steps_of(*samples)}

    def is_causal_after(self, samples: int) -> bool:
        """Tell whether a model that has read this many samples still awaits its first prefix."""
        return self.prefix_from > 0 and samples <= self.prefix_from

    def is_milestone(self, step: int) -> bool:
        if self.milestone_interval and step % self.milestone_interval == 0:
            return True
        return any(step <= last and step % every == 0 for every, last in self.earlier_milestones)

    def followed_by(self, stretches: Iterable[Stretch]) -> Course:
        """Keep the batch sizes before the first of `stretches`, and take those from there on."""
        first, *later = stretches
        past = [each for each in self.stretches if each.steps_before < first.steps_before]
        if not (past and past[-1].size == first.size):
            past.append(first)
        return replace(self, stretches=[*past, *later])

    def _stretch(self, column: int, value: int) -> Stretch:
        found = bisect.bisect_right(self.stretches, value, key=lambda each: each[column])
        return self.stretches[max(0, found - 1)]
