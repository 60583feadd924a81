"""The global batch size over a run: constant, ramped up, or in Megatron's steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

from megatron_ext.config.course import Stretch
from megatron_ext.config.flags import Flags
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class BatchSchedule:
    sizes: dict[int, int]  # from the samples consumed before a step, ascending, to its batch size

    @classmethod
    def from_flags(cls, flags: Flags, seq_length: int, full_size: int) -> BatchSchedule:
        """Read the schedule. `full_size` is the size without one, and the end of a ramp."""
        if text := flags.step_batch_size_schedule:
            return cls(_parse(text, seq_length))
        return cls(_ramp(full_size, *flags.rampup_batch_size or (full_size, 1, 0)))

    @property
    def full_size(self) -> int:
        return max(self.sizes.values())

    def size_at(self, consumed: int) -> int:
        return max(size for first, size in self.sizes.items() if first <= consumed)

    def common_divisor(self, consumed: int) -> int:
        """Return the greatest common divisor of the batch sizes that are still to come."""
        now = self.size_at(consumed)
        return math.gcd(*(size for size in self.sizes.values() if size >= now))

    def finest_step(self, multiple: int) -> int:
        """Return the first common divisor of the sizes that is a multiple of `multiple`.

        It does not depend on how far a run is, so a resume chooses the same micro-batch.
        """
        divisors = map(self.common_divisor, self.sizes)
        return next(divisor for divisor in divisors if divisor % multiple == 0)

    def stretches(self, step: int, consumed: int) -> list[Stretch]:
        """List the stretches of one size each, for a run that has `consumed` samples by `step`."""
        found = [Stretch(step, consumed, self.size_at(consumed))]
        for first in self.sizes:
            if first > consumed:
                steps = math.ceil((first - consumed) / found[-1].size)
                step, consumed = step + steps, consumed + steps * found[-1].size
                found.append(Stretch(step, consumed, self.size_at(consumed)))
        return found

    def megatron_flags(self, seq_length: int) -> dict[str, object]:
        """Spell the sizes as Megatron's schedule in tokens, since it ignores a ramp."""
        entries = [f"{first * seq_length}:{size}" for first, size in self.sizes.items()]
        return {
            "rampup_batch_size": None,
            "step_batch_size_schedule": " ".join(entries) if len(entries) > 1 else None,
            "_is_global_batch_size_explicitly_specified": False,
        }

    def __str__(self) -> str:
        if len(self.sizes) == 1:
            return str(self.full_size)
        return f"{self.sizes[0]}, rising to {self.full_size} after {max(self.sizes):,} samples,"


def _ramp(full_size: int, first: int, increment: int, samples: int) -> dict[int, int]:
    """Raise the size by `increment` at even intervals, to reach `full_size` after `samples`."""
    is_in_range = 0 < first <= full_size and increment > 0 and samples >= 0
    if not is_in_range or (full_size - first) % increment:
        raise UsageError(
            f"--rampup-batch-size {first} {increment} {samples}: give the first size, an increment "
            f"that leads from it to the global batch size {full_size}, and the samples that takes"
        )
    rises = (full_size - first) // increment
    return {-(-n * samples // max(1, rises)): first + n * increment for n in range(rises + 1)}


def _parse(text: str, seq_length: int) -> dict[int, int]:
    try:
        parsed = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, -1, text, seq_length).schedule
    except (AssertionError, ValueError, OverflowError) as error:
        raise UsageError(f"--step-batch-size-schedule, as TOKENS:SIZE pairs: {error}") from None
    sizes = dict(parsed)
    if list(sizes.values()) != sorted(sizes.values()):
        raise UsageError("--step-batch-size-schedule must not lower the batch size")
    return sizes
