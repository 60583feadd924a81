"""Choosing the micro-batches of a dry run: those with the most and the fewest scored positions."""

from __future__ import annotations

import math

import numpy as np

from megatron_ext.data.dataset import Samples

SCANNED_TOKENS = 2**21
FEWEST_SCANNED = 8  # micro-batches


def extreme_micro_batches(samples: Samples, rows: int, total: int) -> tuple[list[int], list[int]]:
    """Return the indices of the fullest and of the emptiest micro-batch among `total` samples.

    Under a late prefix, the first is causal and the second has prefixes.
    """
    scanned = min(total // rows, max(FEWEST_SCANNED, SCANNED_TOKENS // samples.length // rows))

    def extreme(start: int, sign: int) -> list[int]:
        firsts = range(start, start + max(1, scanned) * rows, rows)
        masks = (samples.batch(range(first, first + rows)).loss_mask for first in firsts)
        scored = np.stack([mask.count_nonzero(1).numpy() for mask in masks])
        return [start + index for index in most_scored(sign * scored, total // rows)]

    return extreme(0, 1), extreme(samples.prefix_from, -1)


def most_scored(scored: np.ndarray, micro_batches: int) -> list[int]:
    """Pick the samples of a run's fullest micro-batch. `scored` is `[scanned, rows]`.

    A longer run cannot be read here. The largest of n sums lies at most about sqrt(2 ln n)
    standard deviations above their mean, so samples are picked that add up to that.
    """
    scanned, rows = scored.shape
    fullest = int(scored.sum(1).argmax())
    expected = rows * scored.mean() + scored.std() * math.sqrt(
        2 * rows * math.log(max(1, micro_batches))
    )
    if micro_batches <= scanned or expected <= scored[fullest].sum():
        return list(range(fullest * rows, (fullest + 1) * rows))
    order = scored.ravel().argsort()
    sums = np.convolve(scored.ravel()[order], np.ones(rows), "valid")  # of neighbours, ascending
    first = min(int(sums.searchsorted(expected)), len(sums) - 1)
    return [int(index) for index in order[first : first + rows]]
