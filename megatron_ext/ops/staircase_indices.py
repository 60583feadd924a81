"""This module builds the indices that `varlen.py` uses on rows with drafts, once a micro-batch.

Each pass makes one unmasked call for the steps of `staircase.py`, and one call for its windows.
The log-sum-exps are kept in the order of `[s, b]`, followed by one infinity for the padding.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ext.ops.plan import SpanPlan, send
from megatron_ext.ops.segments import runs
from megatron_ext.ops.staircase import cut_steps, find_staircase, find_windows
from megatron_ext.ops.varlen_indices import (
    UNMASKED,
    BackwardIndices,
    call_options,
    find_lse,
    joined_bags,
    offsets,
    padded_queries,
    send_vectors,
    to_places,
)


class StaircaseIndices(NamedTuple):
    """These are the forward pass's gathers, first for the steps and then for the windows."""

    queries: Tensor
    keys: Tensor  # each row, then each window
    lengths: tuple[int, int]  # of the steps' share of those two
    options: dict[str, Any]  # of the call for the steps
    infinities: Tensor  # the positive one and the negative one
    # Into those, followed by both calls' log-sum-exps: each position's in its step, then its window
    lse: Tensor
    in_steps: Tensor  # where each position's output is. Without a step it is the padding's.
    in_windows: Tensor


def forward_indices(plan: SpanPlan, heads: int, slots: int) -> StaircaseIndices:
    """Plan the forward calls. Their steps share keys, which this kernel reads without copies."""
    queries, steps, _ = plan.derive(find_staircase)
    windows, total = plan.derive(find_windows, heads, slots), plan.host_spans.numel() // 2
    in_steps, in_windows = (_find_places(plan, x.ravel()) for x in (queries, windows.queries))
    count, height = windows.queries.shape
    of_steps, of_windows = find_lse([steps.heights, np.full(count, height)], heads)
    of_steps[-1] = 1  # the negative infinity, for a position that is in no step
    infinity = np.zeros((1, heads), dtype=int)
    lse = np.concatenate([of_steps[in_steps], infinity, of_windows[in_windows], infinity])
    lengths = (offsets(steps.heights), np.append(steps.left, total), steps.widths)
    *sent, sent_lse = send_vectors(plan, torch.int32, *lengths, lse.ravel())
    gathered = (np.append(queries, windows.queries), np.append(np.arange(total), windows.keys))
    places = (*(to_places(plan, x) for x in gathered), in_steps, in_windows)
    q, k, *outputs = send_vectors(plan, torch.int64, *places)
    options = call_options(sent, steps.heights, steps.widths, UNMASKED) | {"seqlen_k": sent[2]}
    infinities = send(torch.tensor([torch.inf, -torch.inf], dtype=torch.float32), plan.device)
    return StaircaseIndices(q, k, (len(queries), total), options, infinities, sent_lse, *outputs)


def backward_indices(plan: SpanPlan, heads: int, slots: int) -> BackwardIndices:
    """Plan the backward calls for a GPU that runs `slots` thread blocks at once."""
    rectangles, windows = cut_steps(plan, heads, slots), plan.derive(find_windows, heads, slots)
    heights, widths = rectangles.heights, rectangles.widths
    queries = plan.derive(find_staircase).queries[runs(rectangles.top, heights)]
    keys, lse = runs(rectangles.left, widths), padded_queries(queries, heights)
    lengths = (len(queries), len(keys), len(lse))
    queries, lse = (np.append(x, windows.queries) for x in (queries, lse))
    keys = np.append(keys, windows.keys)
    lse = np.where(lse < 0, plan.host_spans.numel() // 2, to_places(plan, lse))
    q, k, lse = send_vectors(
        plan, torch.int64, to_places(plan, queries), to_places(plan, keys), lse
    )
    cu_seqlens = send_vectors(plan, torch.int32, offsets(heights), offsets(widths))
    options = call_options(cu_seqlens, heights, widths, UNMASKED)
    return BackwardIndices(q, k, lse, lengths, [joined_bags(plan, queries, keys, keys)], options)


def window_options(plan: SpanPlan, heads: int, slots: int, dtype: torch.dtype) -> dict[str, Any]:
    """Describe the call for the windows, whose bias all heads and layers share."""
    windows = plan.derive(find_windows, heads, slots)
    (count, height), width = windows.queries.shape, windows.keys.shape[1]
    (spans,) = send_vectors(plan, torch.int32, windows.spans.ravel())
    start, end = spans.view(count, 1, height, 2).split(1, dim=3)
    key = torch.arange(width, dtype=torch.int32, device=plan.device)
    is_hidden = (key < start) | (key >= end)
    bias = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    options = call_options((None, None), np.array(height), np.array(width), UNMASKED)
    return options | {"bias": bias.expand(-1, heads, -1, -1)}


def _find_places(plan: SpanPlan, gathered: Any) -> Any:
    """Return where each position of `[s, b]` is in `gathered`. One that is missing gets the end."""
    found = np.full(plan.host_spans.numel() // 2, len(gathered) - 1)
    found[to_places(plan, gathered[gathered >= 0])] = np.flatnonzero(gathered >= 0)
    return found
