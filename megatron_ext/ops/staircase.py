"""Cut the mask of rows with drafts into rectangles, which torch's attention kernel can compute.

A draft repeats its anchor's span. Sorted by their spans, a document's queries then form a staircase
with steps of any size, and the kernel's causal mask has only steps of one key. So each row's keys
are divided into strips. A query sees the strip in which its span ends through a *window*, which
has a bias. It sees all earlier keys of its span with no mask, as part of a *step*.

Positions here count along each row, one row after another.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.segments import ENOUGH_FILL, TILE, busy_share, runs

# A window computes half a strip of hidden keys for each query, and its bias a whole strip.
STRIPS_A_SPAN, NARROWEST_STRIP, WIDEST_STRIP = 8, 128, 1024
KEY_TILE = 64  # the keys that a thread block of the backward kernel takes at a time
DIVISIONS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 32])  # of each side, that the search tries


class Rectangles(NamedTuple):
    """In rectangle `i`, the sorted queries `top[i]:bottom[i]` see the keys `left[i]:right[i]`."""

    top: Any
    bottom: Any
    left: Any
    right: Any

    @property
    def heights(self) -> Any:
        return self.bottom - self.top

    @property
    def widths(self) -> Any:
        return self.right - self.left

    @property
    def work(self) -> Any:
        """Count the tiles of scores that a thread block computes for each rectangle."""
        return _pieces(self.heights, TILE) * _pieces(self.widths, KEY_TILE)

    @property
    def memory(self) -> int:
        """Count the 16-bit vectors that the backward pass needs for each head.

        A query and a key each take four. The fp32 workspace is as tall as the tallest rectangle.
        """
        copies = self.heights.sum() + self.widths.sum()
        return int(4 * copies + 2 * len(self.top) * self.heights.max())

    def select(self, which: Any) -> Rectangles:
        return Rectangles(*(side[which] for side in self))


class Staircase(NamedTuple):
    """A staircase holds the queries that see keys before their window, sorted into steps."""

    queries: Any  # The last is padding, -1, in a step of its own. So no call is ever empty.
    steps: Rectangles
    strip: int  # keys


class Windows(NamedTuple):
    """Each window is one strip of keys, and some of the queries whose spans end in it."""

    queries: Any  # [windows, height], padded with -1
    keys: Any  # [windows, strip], likewise
    spans: Any  # [windows, height, 2], within the strip


def has_drafts(plan: SpanPlan) -> bool:
    """Tell whether each row is documents, followed by queries that see only those documents."""
    start, end = np.moveaxis(plan.host_spans.numpy(), -1, 0)
    length = int(end.max())
    if not length < plan.keys == start.shape[1] or (start == end).any():
        return False
    column = np.arange(length)
    see_themselves = (start[:, :length] <= column) & (column < end[:, :length])
    stay_in_a_document = np.take_along_axis(start, end - 1, 1) == start
    return bool(see_themselves.all() and stay_in_a_document.all())


def find_staircase(plan: SpanPlan) -> Staircase:
    """Group the queries that see the same keys before their windows."""
    start, _, edge, strip = plan.derive(_spans_and_edges)
    queries = np.flatnonzero(start < edge)
    queries = queries[np.lexsort((edge[queries], start[queries]))]
    # The padding sees one key. Its start is set apart only until the steps are found.
    left, right = np.append(start[queries], -1), np.append(edge[queries], 1)
    top = np.flatnonzero(np.diff(left, prepend=-2) | np.diff(right, prepend=-2))
    steps = Rectangles(top, np.append(top[1:], len(left)), left[top].clip(0), right[top])
    return Staircase(np.append(queries, -1), steps, strip)


def find_windows(plan: SpanPlan, heads: int, slots: int) -> Windows:
    """Put each query into a window. Their one height suits a GPU with `slots` thread blocks."""
    start, end, edge, strip = plan.derive(_spans_and_edges)
    edges, counts = np.unique(edge, return_counts=True)
    heights = np.arange(KEY_TILE, counts.max() + KEY_TILE, KEY_TILE)
    waves = _pieces(_pieces(counts, heights[:, None]).sum(1) * heads, slots)
    height = heights[(waves * (heights + strip)).argmin()]  # an idle slot counts as a window

    each = _pieces(counts, height)
    queries = np.full(each.sum() * height, -1)
    queries[runs((each.cumsum() - each) * height, counts)] = edge.argsort(kind="stable")
    queries = queries.reshape(-1, height)
    spans = np.stack([(start - edge).clip(0), end - edge], axis=1)
    spans = np.append(spans, [[0, 1]], axis=0)[queries]  # the padding sees one key
    keys = np.repeat(edges, each)[:, None] + np.arange(strip)
    is_seen = np.arange(strip) < spans[..., 1].max(1, keepdims=True)
    return Windows(queries, np.where(is_seen, keys, -1), spans)


def cut_steps(plan: SpanPlan, heads: int, slots: int) -> Rectangles:
    """Cover the steps with the rectangles that need the least memory and still fill the GPU.

    The backward kernel needs a copy of each rectangle's queries and keys, so the steps themselves,
    which are flat and wide, would copy each key too often. The largest rectangles come first.
    """
    _, steps, strip = plan.derive(find_staircase)
    tried = []
    for strips in np.unique(_pieces(steps.widths.max(), strip * DIVISIONS)):
        columns = _into_columns(steps, strips * strip)
        for tiles in np.unique(_pieces(columns.heights.max(), TILE * DIVISIONS)):
            tried.append(_no_taller(columns, tiles * TILE))
    timed = []
    for rectangles in sorted(tried, key=lambda x: x.memory):
        rectangles = rectangles.select((-rectangles.work).argsort(kind="stable"))
        share = busy_share(rectangles.work.tolist(), heads, slots)
        if share >= ENOUGH_FILL:
            return rectangles
        timed.append((rectangles.work.sum() / share, rectangles))
    return min(timed, key=lambda pair: pair[0])[1]


def _spans_and_edges(plan: SpanPlan) -> tuple[Any, Any, Any, int]:
    """Return each span's start, its end and the first key of its last strip, then their width."""
    rows, length, _ = plan.host_spans.shape
    start, end = plan.host_spans.numpy().reshape(-1, 2).T
    wanted = int((end - start).mean()) // STRIPS_A_SPAN // NARROWEST_STRIP * NARROWEST_STRIP
    strip = min(max(wanted, NARROWEST_STRIP), WIDEST_STRIP)
    row = np.repeat(np.arange(rows) * length, length)
    return row + start, row + end, row + (end - 1) // strip * strip, strip


def _into_columns(steps: Rectangles, width: int) -> Rectangles:
    """Let a document's steps share each run of `width` keys that they see whole.

    Such a column reaches from the first step that sees it to the document's last. What is left of
    a step is narrower than a column.
    """
    opens = (np.diff(steps.left, prepend=-1) != 0) | (np.diff(steps.right, prepend=0) < 0)
    lasts = np.append(np.flatnonzero(opens)[1:], len(opens)) - 1
    whole = steps.widths // width
    before = np.where(opens, 0, np.roll(whole, 1))  # the columns that began at an earlier step
    step = np.repeat(np.arange(len(whole)), whole - before)
    left = steps.left[step] + runs(before, whole - before) * width
    columns = (steps.top[step], steps.bottom[lasts[opens.cumsum() - 1]][step], left, left + width)
    rests = steps._replace(left=steps.left + whole * width)
    rests = rests.select(rests.widths > 0)
    return Rectangles(*map(np.append, columns, rests))


def _no_taller(rectangles: Rectangles, height: int) -> Rectangles:
    each = _pieces(rectangles.heights, height)
    parts = rectangles.select(np.repeat(np.arange(len(each)), each))
    top = runs(rectangles.top, each, height)
    return parts._replace(top=top, bottom=np.minimum(top + height, parts.bottom))


def _pieces(length: Any, size: Any) -> Any:
    return -(-length // size)
