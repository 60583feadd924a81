"""This module builds the indices that `varlen.py` gathers and sums by, once for each micro-batch.

An index into q, k or v counts through `[s, b]`, as Megatron stores them. The log-sum-exps are kept
with all prefixes first, then all rests, then one infinity, which turns a query into padding.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ext.ops.plan import SpanPlan, send
from megatron_ext.ops.tiled.segments import DocumentBounds, cut_segments, find_documents, runs

UNMASKED, CAUSAL_FROM_BOTTOM_RIGHT = 0, 2  # torch's `custom_mask_type`
LSE_ALIGNMENT = 32  # queries
WINDOW_HEIGHT = 96  # queries. With blocks of up to 33, their keys fit one tile of 128.
WINDOW_ALIGNMENT = 16  # keys, for the rows of a bias


class ForwardCall(NamedTuple):
    """One forward call serves all prefixes, or all rests."""

    own: slice  # its share of the gathered queries
    places: Tensor  # of its queries in the output
    options: dict[str, Any]


class ForwardIndices(NamedTuple):
    """These are the forward pass's gathers and calls. None stands for everything, in order."""

    queries: Tensor | None  # the prefixes, the rests, and the padding of the last window
    keys: Tensor | None  # each row, then each window
    calls: list[ForwardCall]
    infinities: Tensor  # the positive one and the negative one
    # Into those, followed by each call's flattened `[segments, heads, padded]`. It finds the
    # log-sum-exps as they are kept, and with blocks also those of the windows, in the same order.
    lse: Tensor


class Bags(NamedTuple):
    """Bags list the rows that hold each position's partial gradients, for `embedding_bag`."""

    rows: Tensor
    offsets: Tensor


class BackwardIndices(NamedTuple):
    """These are the backward pass's gathers, first for the segments and then for the windows."""

    queries: Tensor
    keys: Tensor
    lse: Tensor  # `[segments, padded]`, then the windows' queries
    lengths: tuple[int, int, int]  # of the segments' share of those three
    bags: list[Bags]  # for q, k and v. With blocks there is one, for all three joined.
    options: dict[str, Any]


class _Windows(NamedTuple):
    """Windows are the rests' queries in runs of `WINDOW_HEIGHT`, each with its blocks' keys."""

    queries: Any  # [windows * WINDOW_HEIGHT], padded with -1
    keys: Any  # [windows * width], likewise
    width: int


def forward_indices(plan: SpanPlan, heads: int) -> ForwardIndices:
    """Plan one unmasked call for the prefixes, and one causal call for the rests."""
    documents, windows = _documents(plan), plan.derive(_windows)
    firsts, sizes, prefixes, reach, has_blocks = documents
    calls, segments, done = [], [], 0
    for skipped, counts, keys, mask in [
        (0, prefixes, prefixes, UNMASKED),
        (prefixes, sizes - prefixes, sizes - has_blocks, CAUSAL_FROM_BOTTOM_RIGHT),
    ]:
        if not counts.any():
            continue
        (places,) = send_vectors(plan, torch.int64, to_places(plan, runs(firsts + skipped, counts)))
        starts, keys, counts = (x[counts > 0] for x in (firsts, keys, counts))
        lengths = send_vectors(
            plan, torch.int32, offsets(counts), np.append(starts, len(reach)), keys
        )
        options = call_options(lengths, counts, keys, mask) | {"seqlen_k": lengths[2]}
        calls.append(ForwardCall(slice(done, done + len(places)), places, options))
        segments.append(counts)
        done += len(places)
    padding = windows.queries[windows.queries < 0]
    queries = _unless_in_order(plan, np.append(_kept_order(documents), padding))
    keys = _unless_in_order(plan, np.append(np.arange(done), windows.keys))
    infinities = send(torch.tensor([torch.inf, -torch.inf], dtype=torch.float32), plan.device)
    (lse,) = send_vectors(plan, torch.int32, _lse_as_kept(segments, windows, heads).ravel())
    return ForwardIndices(queries, keys, calls, infinities, lse)


def _lse_as_kept(segments: list[Any], windows: _Windows, heads: int) -> Any:
    """Compute `ForwardIndices.lse`, given the numbers of queries in each call's segments."""
    if len(windows.queries):
        segments = [*segments, np.full(len(windows.queries) // WINDOW_HEIGHT, WINDOW_HEIGHT)]
    found, infinity = find_lse(segments, heads), np.zeros((1, heads), dtype=int)
    if not len(windows.queries):
        return np.concatenate([*found, infinity])
    prefixes, rests, in_windows = found
    nothing = np.ones_like(prefixes)  # a prefix is in no window
    return np.concatenate([prefixes, rests, infinity, nothing, in_windows[: len(rests)], infinity])


def find_lse(segments: list[Any], heads: int) -> list[Any]:
    """Locate each call's log-sum-exps, `[queries, heads]`, once joined behind two infinities."""
    found, first = [], 2
    for counts in segments:
        padded = _padded(counts.max())
        first_head = first + runs(np.arange(len(counts)) * heads * padded, counts)
        found.append(first_head[:, None] + np.arange(heads) * padded)
        first += len(counts) * heads * padded
    return found


def padded_queries(queries: Any, counts: Any) -> Any:
    """Pad each segment's queries with -1, as the backward kernel reads their log-sum-exps."""
    padded = _padded(counts.max())
    found = np.full(len(counts) * padded, -1)
    found[runs(np.arange(len(counts)) * padded, counts)] = queries
    return found


def backward_indices(plan: SpanPlan, heads: int, slots: int) -> BackwardIndices:
    """Plan one causal call that fills a GPU which runs `slots` thread blocks at once."""
    documents, windows = _documents(plan), plan.derive(_windows)
    query, key, step, top, bottom = np.array(cut_segments(documents, heads, slots)).T
    counts, positions = bottom - top, len(documents.reach)
    queries, keys = runs(query + step * top, counts, step), runs(key, bottom, step)

    lse = padded_queries(queries, counts)
    kept_at = np.full(positions + 1, positions)  # so -1 finds the infinity
    kept_at[_kept_order(documents)] = np.arange(positions)

    lengths = (len(queries), len(keys), len(lse))
    queries, keys = np.append(queries, windows.queries), np.append(keys, windows.keys)
    if documents.has_blocks:
        bags = [joined_bags(plan, queries, keys, keys)]
    else:
        bags = [joined_bags(plan, queries), *[joined_bags(plan, keys)] * 2]
    lse = kept_at[np.append(lse, windows.queries)]
    gathered = send_vectors(plan, torch.int64, to_places(plan, queries), to_places(plan, keys), lse)
    cu_seqlens = send_vectors(plan, torch.int32, offsets(counts), offsets(bottom))
    options = call_options(cu_seqlens, counts, bottom, CAUSAL_FROM_BOTTOM_RIGHT)
    return BackwardIndices(gathered[0], gathered[1], gathered[2], lengths, bags, options)


def window_options(plan: SpanPlan, heads: int, dtype: torch.dtype) -> dict[str, Any] | None:
    """Describe the call for the keys of each query's block from its own on, if there are blocks.

    No mask of the kernel has that shape, so this call takes a bias, of linear size.
    """
    documents, (queries, _, width) = _documents(plan), plan.derive(_windows)
    if not documents.has_blocks:
        return None
    (reach,) = send_vectors(plan, torch.int32, np.where(queries < 0, 1, documents.reach[queries]))
    key = torch.arange(width, dtype=torch.int32, device=plan.device)
    ahead = key - key[:WINDOW_HEIGHT, None]
    is_hidden = (ahead < 0) | (ahead >= reach.view(-1, 1, WINDOW_HEIGHT, 1))
    bias = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    options = call_options((None, None), np.array(WINDOW_HEIGHT), np.array(width), UNMASKED)
    return options | {"bias": bias.expand(-1, heads, -1, -1)}


def _documents(plan: SpanPlan) -> DocumentBounds:
    documents = plan.derive(find_documents)
    assert documents is not None
    return documents


def _windows(plan: SpanPlan) -> _Windows:
    firsts, sizes, prefixes, reach, has_blocks = _documents(plan)
    if not has_blocks:
        return _Windows(firsts[:0], firsts[:0], 0)
    rests = runs(firsts + prefixes, sizes - prefixes)
    width = _padded(WINDOW_HEIGHT + reach[rests].max() - 1, WINDOW_ALIGNMENT)
    tops = np.arange(0, len(rests), WINDOW_HEIGHT)
    padded = np.append(rests, np.full(width, -1))
    keys = padded[tops[:, None] + np.arange(width)].ravel()
    return _Windows(padded[: len(tops) * WINDOW_HEIGHT], keys, width)


def _kept_order(documents: DocumentBounds) -> Any:
    firsts, sizes, prefixes, *_ = documents
    return np.append(runs(firsts, prefixes), runs(firsts + prefixes, sizes - prefixes))


def joined_bags(plan: SpanPlan, *gathered: Any) -> Bags:
    """Plan the sums for tensors that are joined, given the position of each one's rows."""
    total = plan.host_spans.numel() // 2
    bag = np.concatenate([to_places(plan, x) + number * total for number, x in enumerate(gathered)])
    rows = np.flatnonzero(np.concatenate(gathered) >= 0)  # padding is in no bag
    sizes = np.bincount(bag[rows], minlength=len(gathered) * total)
    rows = rows[np.argsort(bag[rows], kind="stable")]
    return Bags(*send_vectors(plan, torch.int64, rows, offsets(sizes)[:-1]))


def _unless_in_order(plan: SpanPlan, positions: Any) -> Tensor | None:
    places = to_places(plan, positions)
    if np.array_equal(places, np.arange(len(_documents(plan).reach))):
        return None
    return send_vectors(plan, torch.int64, places)[0]


def to_places(plan: SpanPlan, positions: Any) -> Any:
    """Turn positions along the rows into indices of `[s, b]`. Padding reads the first."""
    rows, length, _ = plan.host_spans.shape
    row, column = np.divmod(np.maximum(positions, 0), length)
    return column * rows + row


def call_options(cu_seqlens: Any, queries: Any, keys: Any, mask: int) -> dict[str, Any]:
    """Return the arguments of a call whose segments have these numbers of queries and keys."""
    return {
        "bias": None,
        "cu_seqlens_q": cu_seqlens[0],
        "cu_seqlens_k": cu_seqlens[1],
        "max_seqlen_q": int(queries.max()),
        "max_seqlen_k": int(keys.max()),
        "dropout_p": 0.0,
        "custom_mask_type": mask,
    }


def offsets(lengths: Any) -> Any:
    """Return where each of these runs begins when they are joined, and where the last ends."""
    return np.append(0, lengths.cumsum())


def _padded(length: Any, multiple: int = LSE_ALIGNMENT) -> int:
    return -(-int(length) // multiple) * multiple


def send_vectors(plan: SpanPlan, dtype: torch.dtype, *arrays: Any) -> tuple[Tensor, ...]:
    """Send several vectors to the device in one copy."""
    joined = send(torch.from_numpy(np.concatenate(arrays)).to(dtype), plan.device)
    return joined.split([len(x) for x in arrays])
