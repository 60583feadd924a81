"""Attention in a few calls to torch's memory-efficient kernel, which runs on V100s and newer.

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
from megatron_ext.ops.varlen_indices import (
    BackwardIndices,
    Copies,
    backward_indices,
    forward_indices,
    window_options,
)

V100_SMS = 80
NARROW_HEAD = 64  # up to this size, an SM runs two thread blocks of the backward kernel at once


def forward(
    qkv: Sequence[Tensor], out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float
) -> None:
    """Fill `out`, and `statistics` with the log-sum-exps."""
    heads = out.shape[1]
    indices = plan.derive(forward_indices, heads)
    windows = plan.derive(window_options, heads, out.dtype)
    q = _take(qkv[0], indices.queries, heads)
    k, v = (_take(x, indices.keys, heads) for x in qkv[1:])
    words, kept = _by_position(out).view(torch.int64), statistics.view(-1, heads)
    for call in indices.calls:
        part, lse = _attend(q[:, call.own], k, v, call.options, scale)
        # Row `i` of this view holds every head's value, if element `i` is that of a first head.
        padded = lse.shape[2]
        by_slot = lse.as_strided((lse.numel() - (heads - 1) * padded, heads), (1, padded))
        lse = torch.index_select(by_slot, 0, call.slots, out=kept[call.own])
        if windows and call is indices.calls[-1]:
            own = (q[:, call.own.start :], k[:, call.own.stop :], v[:, call.own.stop :])
            _merge(part, lse, *_attend(*_as_windows(own, windows), windows, scale))
        words.index_copy_(1, call.places, part.view(torch.int64))
    kept[words.shape[1]].fill_(torch.inf)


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
    for gradient, copies in zip(gradients, (indices.queries, *[indices.keys] * 2), strict=True):
        total = _sum_copies(parts.pop(0), copies, heads * width)
        target = gradient.permute(2, 0, 1, 3)
        if gradient.shape[1] == heads:
            target.copy_(total.view(target.shape))
        else:
            torch.sum(total.view(length, batch, gradient.shape[1], -1, width), 3, out=target)


def _gradients_of_copies(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    indices: BackwardIndices,
    windows: dict[str, Any] | None,
    scale: float,
) -> list[Sequence[Tensor]]:
    """Return each call's part of the gradients of q, of k and of v."""
    heads, segments = out.shape[1], len(indices.options["cu_seqlens_q"]) - 1
    inputs = [_take(x, indices.queries.places, heads) for x in (qkv[0], out, grad)]
    inputs += [_take(x, indices.keys.places, heads) for x in qkv[1:]]
    lse = statistics.view(-1, heads).T.index_select(1, indices.lse)
    if not windows:
        return [[x] for x in _differentiate(inputs, lse, segments, indices.options, scale)]
    queries, keys, slots = indices.lengths
    ends = (queries, queries, queries, keys, keys)
    ours, theirs = zip(
        *(x.tensor_split([n], 1) for x, n in zip(inputs, ends, strict=True)), strict=True
    )
    calls = (
        _differentiate(ours, lse[:, :slots], segments, indices.options, scale),
        _differentiate(
            _as_windows(theirs, windows), lse[:, slots:], len(windows["bias"]), windows, scale
        ),
    )
    return list(zip(*calls, strict=True))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], scale: float
) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._efficient_attention_forward.default(
        q, k, v, **options, compute_log_sumexp=True, scale=scale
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


def _merge(out: Tensor, lse: Tensor, window_out: Tensor, window_lse: Tensor) -> None:
    """Update `out` and `lse` to a softmax that also covers the keys of the windows."""
    window_lse = window_lse.mT.flatten(0, 1)[: len(lse)]
    share = (window_lse - lse).sigmoid_().to(out.dtype)
    out.lerp_(window_out.flatten(0, 1)[: len(lse)], share[..., None])
    torch.logaddexp(lse, window_lse, out=lse)


def _sum_copies(parts: Sequence[Tensor], copies: Copies, channels: int) -> Tensor:
    """Sum each position's copies in fp32. One thread adds them in order, with no atomics."""
    rows = [x.view(-1, channels) for x in parts]
    joined = torch.cat(rows) if len(rows) > 1 else rows[0]
    return torch.embedding_bag(joined, copies.order, copies.offsets)[0]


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
