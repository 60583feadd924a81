"""This module cuts a micro-batch's spans into tiles that leave out hidden keys, on the host."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

# Fewer queries than this are not worth a call of their own.
MIN_QUERIES = 32
# The most queries of a tile that needs a mask. Other tiles have no limit.
MAX_MASKED_QUERIES = 512


class Tile(NamedTuple):
    """A tile is some queries and every key that they see. Each query is in exactly one tile."""

    rows: slice
    queries: slice
    keys: slice
    # "causal" is aligned to the lower right: the last query sees all keys.
    pattern: Literal["full", "causal", "masked"]

    def cut(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Slice this tile's views out of three `[b, heads, s, head_dim]` tensors."""
        return [q[self.rows, :, self.queries], *(x[self.rows, :, self.keys] for x in (k, v))]


def cut_tiles(spans: np.ndarray) -> list[Tile]:
    """Cover `[b, s, 2]` spans, none of them empty, with tiles."""
    tiles = []
    differs = (spans[1:] != spans[:-1]).any(axis=(1, 2))
    for first_row, stop_row in pairwise([0, *(np.flatnonzero(differs) + 1).tolist(), len(spans)]):
        rows, row = slice(first_row, stop_row), spans[first_row]
        for first, stop in _query_ranges(row):
            whole = _tile(rows, row, first, stop)
            if whole.pattern != "masked":
                tiles.append(whole)
            else:
                last = max(first + 1, stop - MIN_QUERIES // 2)
                bounds = [*range(first, last, MAX_MASKED_QUERIES), stop]
                tiles += [_tile(rows, row, *bound) for bound in pairwise(bounds)]
    return tiles


def _query_ranges(row: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cut where a document begins, and around long runs of one span, such as a prefix."""
    changes = np.flatnonzero(np.diff(row, axis=0).any(axis=1)) + 1
    runs = np.diff([0, *changes, len(row)])
    is_cut = (row[changes, 0] != row[changes - 1, 0]) | (
        np.maximum(runs[:-1], runs[1:]) >= MIN_QUERIES
    )
    first = 0
    for cut in changes[is_cut].tolist():
        if cut - first >= MIN_QUERIES:
            yield first, cut
            first = cut
    yield first, len(row)


def _tile(rows: slice, row: np.ndarray, first: int, stop: int) -> Tile:
    start, end = row[first:stop].T
    keys = slice(int(start.min()), int(end.max()))
    pattern: Literal["full", "causal", "masked"] = "masked"
    if (start == keys.start).all():
        if (end == keys.stop).all():
            pattern = "full"
        elif (np.diff(end) == 1).all():
            pattern = "causal"
    return Tile(rows, slice(first, stop), keys, pattern)
