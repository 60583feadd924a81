"""This method of `tiled` calls torch's memory-efficient kernel, which runs on V100s and newer.

The forward pass makes one variable-length call for all prefixes, and one for all rests. The
backward pass makes one call on copies of the queries and keys, cut by `segments.py`, and sums the
copies' gradients in a fixed order. With blocks, each pass adds a call on windows of the diagonal.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_ext.ops.flash import aligned
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.tiled.segments import find_documents
from megatron_ext.ops.tiled.varlen_indices import (
    BackwardIndices,
    backward_indices,
    forward_indices,
    window_options,
)

V100_SMS = 80
NARROW_HEAD = 64  # up to this size, an SM runs two thread blocks of the backward kernel at once


def suits(plan: SpanPlan) -> bool:
    """Tell whether these spans are documents that this method serves."""
    return plan.derive(find_documents) is not None


def forward(
    qkv: Sequence[Tensor], out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float
) -> None:
    """Fill `out`, and `statistics` with the log-sum-exps."""
    heads = out.shape[1]
    indices = plan.derive(forward_indices, heads)
    windows = plan.derive(window_options, heads, out.dtype)
    q = _take(qkv[0], indices.queries, heads)
    k, v = (_take(x, indices.keys, heads) for x in qkv[1:])
    results = [_attend((q[:, call.own], k, v), call.options, scale) for call in indices.calls]
    rests = indices.calls[-1].own
    if windows:
        own = (q[:, rests.start :], k[:, rests.stop :], v[:, rests.stop :])
        results.append(_attend(_as_windows(own, windows), windows, scale))
    lse = torch.cat([indices.infinities, *(each.view(-1) for _, each in results)])
    kept = statistics.view(-1)[: (rests.stop + 1) * heads]
    if windows:  # a rest's softmax is in two parts, which weigh as their sums of exponentials do
        pair = lse.index_select(0, indices.lse).view(2, -1)
        torch.logaddexp(pair[0], pair[1], out=kept)
        shares = pair.softmax(0).view(2, -1, heads, 1)[:, rests]
        in_windows = results[-1][0].flatten(0, 1)[: shares.shape[1]]
        results[-2][0].mul_(shares[0]).addcmul_(in_windows, shares[1])
    else:
        torch.index_select(lse, 0, indices.lse, out=kept)
    words = _by_position(out).view(torch.int64)
    for call, (part, _) in zip(indices.calls, results, strict=False):
        words.index_copy_(1, call.places, part.view(torch.int64))


def backward(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    gradients: Sequence[Tensor],
    plan: SpanPlan,
    scale: float,
) -> None:
    """Fill the `gradients` of q, k and v."""
    batch, heads, length, width = out.shape
    indices = plan.derive(backward_indices, heads, _slots(out.device, width))
    windows = plan.derive(window_options, heads, out.dtype)
    parts = _gradients_of_copies(qkv, out, statistics, grad, indices, windows, scale)
    parts = [x.view(-1, heads * width) for x in parts]
    if windows:
        parts = [torch.cat(parts)]
    # One thread adds up a position's copies, in order and in fp32, so there are no atomics.
    sums = [torch.embedding_bag(parts.pop(0), *bags)[0] for bags in indices.bags]
    _store([x.view(-1, length, batch, heads, width) for x in sums], gradients)


def _store(sums: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Copy the gradients into the operator's packed buffer, and sum those of grouped heads.

    `sums` is three tensors `[1, s, b, heads, head_dim]`, or one that holds all three.
    """
    dq, dk, dv = (x.permute(2, 0, 1, 3) for x in gradients)
    totals, (length, batch, groups, width) = [x for each in sums for x in each.unbind()], dk.shape
    gap = dv.storage_offset() - dk.storage_offset()
    if dq.shape == dk.shape:
        assert gap == dk.storage_offset() - dq.storage_offset() == width
        torch.cat(totals, 3, out=dq.as_strided((length, batch, groups, 3 * width), dq.stride()))
        return
    dq.copy_(totals[0])
    pairs = [(totals[1], dk), (totals[2], dv)]
    if len(sums) == 1:
        pairs = [(sums[0][1:], dk.as_strided((2, *dk.shape), (gap, *dk.stride())))]
    for total, target in pairs:
        torch.sum(total.unflatten(-2, (groups, -1)), -2, out=target)


def _gradients_of_copies(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    indices: BackwardIndices,
    windows: dict[str, Any] | None,
    scale: float,
) -> Sequence[Tensor]:
    """Return each call's part of the gradient of q, then of k, then of v."""
    heads, segments = out.shape[1], indices.options["cu_seqlens_q"].numel() - 1
    inputs = [_take(x, indices.queries, heads) for x in (qkv[0], out, grad)]
    inputs += [_take(x, indices.keys, heads) for x in qkv[1:]]
    lse = statistics.view(-1, heads).T.index_select(1, indices.lse)
    if not windows:
        return _differentiate(inputs, lse, segments, indices.options, scale)
    queries, keys, slots = indices.lengths
    cuts = list(zip(inputs, (queries, queries, queries, keys, keys), strict=True))
    in_segments = [x[:, :cut] for x, cut in cuts]
    in_windows = _as_windows([x[:, cut:] for x, cut in cuts], windows)
    first = _differentiate(in_segments, lse[:, :slots], segments, indices.options, scale)
    second = _differentiate(in_windows, lse[:, slots:], len(in_windows[0]), windows, scale)
    return [x for pair in zip(first, second, strict=True) for x in pair]


def _attend(qkv: Sequence[Tensor], options: dict[str, Any], scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._efficient_attention_forward.default(
        *qkv, **options, compute_log_sumexp=True, scale=scale
    )[:2]


def _differentiate(
    inputs: Sequence[Tensor], lse: Tensor, segments: int, options: dict[str, Any], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    q, out, grad, k, v = inputs
    return torch.ops.aten._efficient_attention_backward.default(
        *(grad, q, k, v),
        **options,
        out=out,
        logsumexp=lse.view(len(lse), segments, -1).transpose(0, 1),
        philox_seed=_no_seed(),
        philox_offset=_no_seed(),
        bias_requires_grad=False,
        scale=scale,
        num_splits_key=1,  # more would add to the gradient of q in any order
    )[:3]


def _as_windows(tensors: Sequence[Tensor], windows: dict[str, Any]) -> list[Tensor]:
    return [x.view(len(windows["bias"]), -1, *x.shape[2:]) for x in tensors]


def _by_position(x: Tensor) -> Tensor:
    """Turn `[b, heads, s, head_dim]` into `[1, s * b, heads, head_dim]`, a view of Megatron's."""
    return x.permute(2, 0, 1, 3).reshape(1, -1, x.shape[1], x.shape[3])


def _take(x: Tensor, places: Tensor | None, heads: int) -> Tensor:
    """Gather `[1, places, heads, head_dim]`, repeating each head of `x` for its group of heads."""
    x, group = _by_position(aligned(x)), heads // x.shape[1]
    if places is None:
        return x if group == 1 else x.repeat_interleave(group, dim=2)
    words = x.view(torch.int64)  # torch's indexing moves one element a thread
    if group == 1:
        return words.index_select(1, places).view(x.dtype)
    words = words.unsqueeze(3).expand(-1, -1, -1, group, -1)
    return words.index_select(1, places).flatten(2, 3).view(x.dtype)


@functools.cache
def _slots(device: torch.device, head_dim: int) -> int:
    """Count the thread blocks of the backward kernel that the GPU runs at once."""
    sms = V100_SMS
    if device.type == "cuda":
        sms = torch.cuda.get_device_properties(device).multi_processor_count
    return sms * (2 if head_dim <= NARROW_HEAD else 1)


@functools.cache
def _no_seed() -> Tensor:
    """Return a stand-in for the random state, which the kernel reads only with dropout."""
    return torch.zeros((), dtype=torch.int64, device="cpu")
