"""Attention in two calls to torch's memory-efficient kernel, which runs on V100s and newer.

With block size 1, each document is a prefix that sees itself whole, and a rest that sees the
document causally. So one variable-length call serves all prefixes, and one all rests.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ext.ops.plan import SpanPlan, send

UNMASKED, CAUSAL_FROM_BOTTOM_RIGHT = 0, 2  # torch's `custom_mask_type`
# torch pads its statistics and its fp32 workspace to the longest segment. Past this many padded
# queries for each real one, that takes more memory than bands do.
MOST_PADDING = 8


class Call(NamedTuple):
    """The segments of one call. Positions count through `[s, b]`, as Megatron stores them."""

    queries: Tensor
    keys: Tensor
    slots: Tensor  # each query's place in torch's statistics, `[segments, padded_length]`
    segments: int
    padded_length: int
    options: dict[str, Any]


def plan_calls(plan: SpanPlan) -> list[Call]:
    """The two calls, or none where the spans have another form."""
    rows, length, _ = plan.host_spans.shape
    start, end = plan.host_spans.numpy().reshape(-1, 2).T
    column = np.tile(np.arange(length), rows)
    firsts = np.flatnonzero((start == column) | (column == 0))
    sizes, prefixes = np.diff(firsts, append=len(column)), end[firsts] - start[firsts]
    left = np.repeat(column[firsts], sizes)
    expected_end = np.maximum(left + np.repeat(prefixes, sizes), column + 1)
    is_of_the_form = (start == left).all() and (end == expected_end).all()
    if not is_of_the_form or length != plan.keys or (prefixes > sizes).any():
        return []
    if len(sizes) * sizes.max() > MOST_PADDING * len(column):
        return []
    prefixes = np.where(prefixes > 1, prefixes, 0)  # a prefix of one token is causal
    segments = [
        (firsts, np.zeros_like(sizes), prefixes, UNMASKED),
        (firsts, prefixes, sizes, CAUSAL_FROM_BOTTOM_RIGHT),
    ]
    return [_call(plan, *each) for each in segments if (each[1] < each[2]).any()]


def _call(plan: SpanPlan, firsts: Any, skipped: Any, sizes: Any, mask: int) -> Call:
    """Each segment has `sizes` keys from `firsts` on, and as queries all but `skipped` of them."""
    rows, length, _ = plan.host_spans.shape
    firsts, skipped, sizes = (x[skipped < sizes] for x in (firsts, skipped, sizes))
    counts = sizes - skipped
    padded_length = -(-int(counts.max()) // 32) * 32

    def runs(starts: Any, lengths: Any) -> Any:
        return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())

    def sent(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return send(torch.from_numpy(values).to(dtype), plan.device)

    places = (runs(firsts + skipped, counts), runs(firsts, sizes))
    queries, keys = (sent(x % length * rows + x // length) for x in places)
    options = {
        "bias": None,
        "cu_seqlens_q": sent(np.append(0, counts.cumsum()), torch.int32),
        "cu_seqlens_k": sent(np.append(0, sizes.cumsum()), torch.int32),
        "max_seqlen_q": int(counts.max()),
        "max_seqlen_k": int(sizes.max()),
        "dropout_p": 0.0,
        "custom_mask_type": mask,
    }
    slots = sent(runs(np.arange(len(counts)) * padded_length, counts))
    return Call(queries, keys, slots, len(counts), padded_length, options)


def forward(
    qkv: Sequence[Tensor], out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float
) -> None:
    q, k, v, out = map(_by_position, (*qkv, out))
    for call in plan.derive(plan_calls):
        part, lse, *_ = torch.ops.aten._efficient_attention_forward(
            *_gathered(call, q, k, v), **call.options, compute_log_sumexp=True, scale=scale
        )
        _words(out).index_copy_(0, call.queries, _words(part[0]))
        _lse(statistics, out)[call.queries] = lse.mT.flatten(0, 1)[call.slots]


def backward(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    plan: SpanPlan,
    scale: float,
) -> list[Tensor]:
    like = out
    q, k, v, out, grad = map(_by_position, (*qkv, out, grad))
    dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    unused = torch.empty((), dtype=torch.int64)  # the random state of a dropout
    for number, call in enumerate(plan.derive(plan_calls)):
        lse = statistics.new_full((call.segments * call.padded_length, q.shape[1]), torch.inf)
        lse[call.slots] = _lse(statistics, out)[call.queries]
        parts = torch.ops.aten._efficient_attention_backward(
            _take(grad, call.queries),
            *_gathered(call, q, k, v),
            **call.options,
            out=_take(out, call.queries),
            logsumexp=lse.unflatten(0, (call.segments, -1)).mT.contiguous(),
            philox_seed=unused,
            philox_offset=unused,
            bias_requires_grad=False,
            scale=scale,
            num_splits_key=1,  # more would add to the gradient of q in any order
        )
        _words(dq).index_copy_(0, call.queries, _words(parts[0][0]))
        for total, part in zip((dk, dv), parts[1:3], strict=True):
            summed = part + _take(total, call.keys) if number else part
            _words(total).index_copy_(0, call.keys, _words(summed[0]))
    return [x.unflatten(0, (like.shape[2], -1)).permute(1, 2, 0, 3) for x in (dq, dk, dv)]


def _by_position(x: Tensor) -> Tensor:
    """From `[b, heads, s, head_dim]` to a dense `[s * b, heads, head_dim]`."""
    return x.permute(2, 0, 1, 3).contiguous().flatten(0, 1)


def _lse(statistics: Tensor, out: Tensor) -> Tensor:
    """The part of `statistics` that holds the log-sum-exps, as `[s * b, heads]`."""
    return statistics.view(2, *out.shape[:2])[0]


def _words(x: Tensor) -> Tensor:
    """torch's indexing moves one element a thread, so let an element be 8 bytes."""
    return x.view(torch.int64)


def _take(x: Tensor, positions: Tensor) -> Tensor:
    return _words(x).index_select(0, positions).view(x.dtype)[None]


def _gathered(call: Call, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [_take(q, call.queries), _take(k, call.keys), _take(v, call.keys)]
