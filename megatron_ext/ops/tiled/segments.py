"""Cut a mask into causal segments of even work, so that attention's backward pass fills a GPU.

torch's deterministic backward kernel runs one thread block for each segment and head. It is given
each query's output and log-sum-exp, so a segment may hold any part of the mask, and the parts'
gradients add up. Positions here count along each row, one row after another.
"""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.ops.plan import SpanPlan

TILE = 128  # the queries that a thread block takes at a time
ENOUGH_FILL = 0.85  # further cuts would copy more keys than they save in time
FINER, TRIES = 0.93, 24  # each try allows a segment this share of the work that the last one did
# The kernel's fp32 workspace gives every segment as many queries as the tallest has.
MOST_PADDING = 4
# Beyond these, tiles are mostly empty. Few documents are harmless whatever their length.
LONGEST_BLOCK, SHORTEST_MEAN_DOCUMENT, FEW_DOCUMENTS = 512, 32, 32


class DocumentBounds(NamedTuple):
    """These bounds describe a micro-batch's documents, each a prefix followed by blocks."""

    firsts: Any  # [documents]
    sizes: Any
    prefixes: Any
    reach: Any  # [positions]: the keys that a query sees from its own position on
    has_blocks: bool  # of more than one token


class Segment(NamedTuple):
    """A segment is the rows `top:bottom` of a triangle, whose row `i` sees its keys `0` to `i`.

    Row `i` is the position `query + step * i`, and likewise for keys.
    """

    query: int
    key: int
    step: int
    top: int
    bottom: int

    @property
    def work(self) -> int:
        """Count the tiles of scores that a thread block computes for it."""
        return _triangular(-(-self.bottom // TILE)) - _triangular(self.top // TILE)


def find_documents(plan: SpanPlan) -> DocumentBounds | None:
    """Read the documents off the spans. Return None for spans that segments do not suit."""
    rows, length, _ = plan.host_spans.shape
    start, end = plan.host_spans.numpy().reshape(-1, 2).T
    column = np.tile(np.arange(length), rows)
    firsts = np.flatnonzero((start == column) | (column == 0))
    sizes = np.diff(firsts, append=len(column))
    ends_a_block = end == column + 1
    if length != plan.keys or not ends_a_block[firsts + sizes - 1].all():
        return None
    lasts = np.flatnonzero(ends_a_block)
    reach = np.repeat(lasts + 1, np.diff(lasts, prepend=-1)) - np.arange(len(column))
    if (start != np.repeat(column[firsts], sizes)).any() or (end != column + reach).any():
        return None
    prefixes = reach[firsts]
    block = reach[runs(firsts + prefixes, sizes - prefixes)].max(initial=1)
    most_documents = max(len(column) // SHORTEST_MEAN_DOCUMENT, FEW_DOCUMENTS)
    if block > LONGEST_BLOCK or len(firsts) > most_documents:
        return None
    if block == 1:
        prefixes = np.where(prefixes > 1, prefixes, 0)  # a prefix of one token is causal
    return DocumentBounds(firsts, sizes, prefixes, reach, bool(block > 1))


def runs(starts: Any, lengths: Any, steps: Any = 1) -> Any:
    """Concatenate the ranges of `lengths` numbers that begin at `starts`."""
    within = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    steps = np.broadcast_to(steps, lengths.shape)
    return np.repeat(starts, lengths) + np.repeat(steps, lengths) * within


def cut_segments(documents: DocumentBounds, heads: int, slots: int) -> list[Segment]:
    """Cut the mask as little as fills a GPU that runs `slots` thread blocks at once.

    The largest segments come first, since the GPU starts thread blocks in order.
    """
    triangles = _triangles(documents)
    tallest = max(1, MOST_PADDING * len(documents.reach) // (len(triangles) * TILE))
    limit = sum(x.work for x in triangles) * heads / slots / ENOUGH_FILL
    best: tuple[float, list[Segment]] = (0, [])
    for _ in range(TRIES):
        segments = [part for each in triangles for part in _cut(each, limit, tallest)]
        segments.sort(key=lambda x: -x.work)
        if (share := busy_share([x.work for x in segments], heads, slots)) > best[0]:
            best = (share, segments)
        if share >= ENOUGH_FILL or all(x.bottom - x.top <= TILE for x in segments):
            break
        limit = min(limit, segments[0].work) * FINER
    return best[1]


def _triangles(documents: DocumentBounds) -> list[Segment]:
    """Cover the mask with a causal triangle for each document, and a reversed one for its prefix.

    With blocks, the keys of a block from each query's own on are left to the caller.
    """
    shift, triangles = int(documents.has_blocks), []
    for first, size, prefix in zip(*(x.tolist() for x in documents[:3]), strict=True):
        last = first + prefix - 1
        triangles.append(Segment(first + shift, first, 1, 0, size - shift))
        triangles.append(Segment(last - 1 + shift, last, -1, 0, prefix - 1 + shift))
    return [x for x in triangles if x.bottom > 0]


def _cut(triangle: Segment, limit: float, tallest: int) -> list[Segment]:
    """Cut between tiles, from the bottom up, so that what is left over has the fewest keys."""
    parts, bottom = [], -(-triangle.bottom // TILE)
    while bottom:
        top, highest = bottom - 1, max(0, bottom - tallest)
        while top > highest and _triangular(bottom) - _triangular(top - 1) <= limit:
            top -= 1
        parts.append(Segment(*triangle[:3], top * TILE, min(bottom * TILE, triangle.bottom)))
        bottom = top
    return parts


def busy_share(works: list[int], heads: int, slots: int) -> float:
    """Estimate the share of the time that slots are busy, if each block takes the first free.

    `works` has the work of each segment, from the largest down.
    """
    mean = sum(works) * heads / slots
    if (at_least := mean / (mean + works[0])) >= ENOUGH_FILL:
        return at_least
    busy = [0] * slots
    for work in works:
        for _ in range(heads):
            heapq.heapreplace(busy, busy[0] + work)
    return mean / max(busy)


def _triangular(tiles: int) -> int:
    return tiles * (tiles + 1) // 2
