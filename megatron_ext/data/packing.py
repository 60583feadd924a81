"""This module packs whole pairs into rows, with few positions left over."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

WINDOW = 1 << 18  # pairs that are packed together, which bounds the memory


class Packing(NamedTuple):
    """Row `i` holds the pairs `order[bounds[i] : bounds[i + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray


def pack_pairs(sizes: np.ndarray, length: int, seed: int) -> Packing:
    """Shuffle pairs that take `sizes` positions into rows of `length`. Longer ones are left out."""
    generator = np.random.RandomState(seed % 2**32)  # NumPy keeps this generator's stream frozen
    shuffled = generator.permutation(np.flatnonzero(sizes <= length))
    orders, counts = [shuffled[:0]], [np.zeros(1, np.int64)]
    for first in range(0, len(shuffled), WINDOW):
        window = shuffled[first : first + WINDOW]
        rows = list(_fill_rows(sizes[window].tolist(), length))
        # The sizes that fit best run out first, so the rows are shuffled too.
        rows = [rows[index] for index in generator.permutation(len(rows))]
        orders.append(window[list(itertools.chain.from_iterable(rows))])
        counts.append(np.array([len(row) for row in rows]))
    return Packing(np.concatenate(orders), np.concatenate(counts).cumsum())


def _fill_rows(sizes: Sequence[int], length: int) -> Iterator[list[int]]:
    """Take pairs in their order, but end each row with those that fill it best."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for index, size in enumerate(sizes):
        waiting[size].append(index)
    left, is_taken, first = sorted(waiting), bytearray(len(sizes)), 0
    while left:
        row: list[int] = []
        room = length
        while left and left[0] <= room:
            first = is_taken.index(0, first)
            size = sizes[first]
            if row and room in waiting:
                size = room
            elif row and size > room - left[0]:  # the longest that leaves room for one more, if any
                size = left[(bisect.bisect(left, room - left[0]) or bisect.bisect(left, room)) - 1]
            row.append(waiting[size].popleft())
            is_taken[row[-1]], room = 1, room - size
            if not waiting[size]:
                del waiting[size], left[bisect.bisect_left(left, size)]
        yield row
