"""A run records how far it has read each corpus, so that their weights can change at a resume."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from megatron_ext.data.rows import Rows

_ENTRIES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Mixture:
    """A mixture is the stretch of a run under its current weights. Corpora go by fingerprint."""

    corpora: Sequence[str] = ()
    since: int = 0  # the sample at which these weights began
    first_rows: Mapping[str, int] = field(default_factory=dict)  # read before that
    # A blend without weights reads each corpus in order after its first epoch too, unless its
    # checkpoint was migrated from one that strode through the whole blend.
    strides: bool = False
    # Added to the epochs that the rows imply, where an earlier run read rows of another kind.
    epoch_offsets: Mapping[str, float] = field(default_factory=dict)

    def resumed(self, record: Mapping[str, Any]) -> Mixture:
        """Go on under the weights of a checkpoint's `record`."""
        kept = ("since", "first_rows", "strides", "epoch_offsets")
        return replace(self, **{name: record[name] for name in kept if name in record})

    def reweighted(self, record: Mapping[str, Any], consumed: int) -> Mixture:
        """Begin new weights, with each corpus where the checkpoint left it."""
        offsets = record.get("epoch_offsets", {})
        return replace(self, since=consumed, first_rows=record["rows_read"], epoch_offsets=offsets)

    def seek(self, rows: Any) -> None:
        """Make each corpus of `rows` start where the earlier weights left it."""
        for corpus, member in zip(self.corpora, members(rows), strict=False):
            member.first_row = self.first_rows.get(corpus, 0)

    def rows_read(self, rows: Any, consumed: int) -> list[int]:
        """Count the rows that each corpus has given once the run has taken `consumed` samples."""
        drawn = _draws(rows, max(0, consumed - self.since))
        return [each.first_row + n for each, n in zip(members(rows), drawn, strict=True)]

    def epochs(self, rows: Any, consumed: int) -> list[float]:
        """Count the passes over each corpus by then, with those of an earlier run."""
        counts = zip(self.corpora, members(rows), self.rows_read(rows, consumed), strict=True)
        return [n / each.epoch_size + self.epoch_offsets.get(name, 0) for name, each, n in counts]

    def record(self, rows: Any, consumed: int) -> dict[str, Any]:
        """Return what a checkpoint stores. A corpus that has left the mixture keeps its place."""
        read = dict(zip(self.corpora, self.rows_read(rows, consumed), strict=False))
        first_rows = dict(self.first_rows)
        record = {"since": self.since, "first_rows": first_rows, "rows_read": first_rows | read}
        record |= {"epoch_offsets": dict(self.epoch_offsets)} if self.epoch_offsets else {}
        return record | ({"strides": True} if self.strides else {})


def members(rows: Any) -> list[Rows]:
    """List the corpora of one of Megatron's blends, or the only one."""
    return [rows] if isinstance(rows, Rows) else rows.datasets


def weights(rows: Any) -> list[float]:
    return [1.0] if isinstance(rows, Rows) else list(rows.weights)


def _draws(rows: Any, samples: int) -> list[int]:
    """Count each member's part in a blend's first samples. One without weights repeats."""
    if isinstance(rows, Rows):
        return [samples]
    rounds, rest = divmod(samples, len(rows))
    counts = np.zeros(len(rows.datasets), np.int64)
    for times, stop in ((rounds, len(rows) if rounds else 0), (1, rest)):
        for first in range(0, stop, _ENTRIES_AT_ONCE):
            part = rows.dataset_index[first : min(stop, first + _ENTRIES_AT_ONCE)]
            counts += times * np.bincount(part, minlength=len(counts))
    return counts.tolist()
