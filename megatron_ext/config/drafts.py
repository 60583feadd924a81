"""How many draft positions a row has. The objectives and the planner both count them here."""

from __future__ import annotations

POSITIONS_PER_ANCHOR = 8  # of a row, by default


def anchor_count(asked: int | None, seq_length: int) -> int:
    """Return `--draft-anchors`, or its default for rows of this length."""
    return asked or max(1, seq_length // POSITIONS_PER_ANCHOR)
