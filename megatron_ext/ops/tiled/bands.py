"""This method of the `tiled` kernel attends under any spans, one band of queries at a time.

A band runs across all rows, through the fused softmax. Only one band's scores exist at a time, and
the backward pass computes them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.ops import native
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.softmax import reference_softmax

HEIGHT = 512
ROUND = 8  # keys: tensor cores want rows of scores that start on a 16-byte boundary


class Band(NamedTuple):
    queries: slice
    keys: slice  # that any row sees from them
    spans: Tensor  # within those keys

    def cut(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Slice this band's views out of three `[b, heads, s, head_dim]` tensors."""
        return [q[:, :, self.queries], k[:, :, self.keys], v[:, :, self.keys]]


def forward(qkv: Sequence[Tensor], out: Tensor, _: Tensor, plan: SpanPlan, scale: float) -> None:
    qkv = _ungrouped(*qkv)
    for band in plan.derive(_bands):
        q, k, v = band.cut(*qkv)
        out[:, :, band.queries] = _weights(q, k, band.spans, scale) @ v


def backward(
    qkv: Sequence[Tensor],
    _out: Tensor,
    _statistics: Tensor,
    grad: Tensor,
    gradients: Sequence[Tensor],
    plan: SpanPlan,
    scale: float,
) -> None:
    qkv, grad = _ungrouped(*qkv), grad.contiguous()
    totals = [gradients[0], *(torch.zeros_like(x, dtype=torch.float32) for x in qkv[1:])]
    for band in plan.derive(_bands):
        (q, k, v), (dq, dk, dv) = band.cut(*qkv), band.cut(*totals)
        weights, own = _weights(q, k, band.spans, scale), grad[:, :, band.queries]
        if _has_kernel(q):
            d_scores = native.softmax(weights, own @ v.mT, band.spans, scale)
        else:
            d_scores = torch._softmax_backward_data(own @ v.mT, weights, -1, q.dtype) * scale
        dq.copy_(d_scores @ k)
        dk.add_(d_scores.mT @ q)
        dv.add_(weights.mT @ own)
    for gradient, total in zip(gradients[1:], totals[1:], strict=True):
        is_grouped = gradient.shape != total.shape
        gradient.copy_(total.unflatten(1, (gradient.shape[1], -1)).sum(2) if is_grouped else total)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = q.shape[1] // k.shape[1]
    repeated = (x.repeat_interleave(group, dim=1) if group > 1 else x for x in (k, v))
    return [x.contiguous() for x in (q, *repeated)]


def _weights(q: Tensor, k: Tensor, spans: Tensor, scale: float) -> Tensor:
    # Scaling inside the matmul keeps fp16 scores from overflowing.
    scores = torch.baddbmm(
        q.new_empty(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=scale
    ).unflatten(0, q.shape[:2])
    if _has_kernel(q):
        return native.softmax(scores, None, spans, 1.0)
    return reference_softmax(scores, spans)


def _has_kernel(like: Tensor) -> bool:
    """Tell whether the fused softmax was built. Without nvcc, `tiled` uses torch's softmax."""
    return not like.is_cuda or bool(native.cuda_architectures())


def _bands(plan: SpanPlan) -> list[Band]:
    bands = []
    for top in range(0, plan.host_spans.shape[1], HEIGHT):
        queries = slice(top, top + HEIGHT)
        low, high = (int(x) for x in plan.host_spans[:, queries].aminmax())
        low = min(low, plan.keys - 1) // ROUND * ROUND
        keys = slice(low, min(plan.keys, max(high, low + 1) + -max(high, low + 1) % ROUND))
        bands.append(Band(queries, keys, plan.spans[:, queries] - low))
    return bands
