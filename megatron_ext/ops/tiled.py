"""The `tiled` attention kernel keeps no scores, skips most hidden keys, and needs no compiler.

A CPU runs our own kernel on each tile. A GPU makes a few calls where `varlen.py`
can express the spans, and otherwise one for each band of queries, across all rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops import bands, native, varlen
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.tiles import Tile, cut_tiles


def forward(
    qkv: Sequence[Tensor], out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float, *_: Any
) -> None:
    """Fill `out`, and `statistics` with what the backward pass needs of each query."""
    method = _method(plan, out)
    method.forward(qkv if method is varlen else _ungrouped(*qkv), out, statistics, plan, scale)


def backward(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    gradients: Sequence[Tensor],
    plan: SpanPlan,
    scale: float,
    *_: Any,
) -> None:
    """Fill the `gradients` of q, k and v."""
    method = _method(plan, out)
    if method is varlen:
        varlen.backward(qkv, out, statistics, grad, gradients, plan, scale)
        return
    found = method.backward(_ungrouped(*qkv), out, statistics, grad, plan, scale)
    for gradient, values in zip(gradients, found, strict=True):
        if gradient.shape != values.shape:
            values = values.unflatten(1, (gradient.shape[1], -1)).sum(2)
        gradient.copy_(values)


def _method(plan: SpanPlan, like: Tensor) -> Any:
    """Choose what runs the attention: an object or a module with `forward` and `backward`."""
    if not like.is_cuda:
        return _CpuTiles
    # In fp32 torch's kernel splits each number into TF32 parts, and is less exact than a matmul.
    return varlen if like.itemsize == 2 and varlen.suits(plan) else bands


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = q.shape[1] // k.shape[1]
    return [q, *(x.repeat_interleave(group, dim=1) if group > 1 else x for x in (k, v))]


class _CpuTiles:
    """This method runs our CPU kernel on each tile, in fp32.

    torch's kernel has no causal mask for a tile, and reaches only 65% of the matmul rate.
    """

    @staticmethod
    def forward(
        qkv: Sequence[Tensor], out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float
    ) -> None:
        tiles, is_empty = plan.derive(_tiling)
        for tile, spans in tiles:
            own = (tile.rows, slice(None), tile.queries)
            q, k, v = _widened(*tile.cut(*qkv))
            part, kept = torch.empty_like(q), q.new_empty(*q.shape[:3], 2)
            native.cpu_attention([q, k, v, spans, part, kept], scale)
            out[own], statistics[own] = part[..., : out.shape[3]], kept
        if is_empty is not None:
            out.masked_fill_(is_empty, 0)

    @staticmethod
    def backward(
        qkv: Sequence[Tensor],
        out: Tensor,
        statistics: Tensor,
        grad: Tensor,
        plan: SpanPlan,
        scale: float,
    ) -> list[Tensor]:
        tiles, is_empty = plan.derive(_tiling)
        grad = grad if is_empty is None else grad.masked_fill(is_empty, 0)
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in qkv]
        for tile, spans in tiles:
            own = (tile.rows, slice(None), tile.queries)
            q, k, v, *results = _widened(*tile.cut(*qkv), out[own], grad[own])
            parts = [torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)]
            kept = statistics[own].contiguous()
            native.cpu_attention([q, k, v, spans, results[0], kept, results[1], *parts], scale)
            for total, part in zip(tile.cut(*totals), parts, strict=True):
                total.add_(part[..., : total.shape[3]])
        return totals


def _tiling(plan: SpanPlan) -> tuple[list[tuple[Tile, Tensor]], Tensor | None]:
    """Return each tile with its own spans, and which queries see nothing, as `[b, 1, s, 1]`."""
    is_empty = plan.host_spans.diff() == 0
    # Those are lent key 0, so that the kernel never meets an empty span.
    spans = torch.where(is_empty, plan.host_spans.new_tensor([0, 1]), plan.host_spans)
    tiles = [
        (tile, (spans[tile.rows.start, tile.queries] - tile.keys.start).contiguous())
        for tile in cut_tiles(spans.numpy())
    ]
    return tiles, is_empty[:, None] if is_empty.any() else None


def _widened(*tensors: Tensor) -> list[Tensor]:
    """Convert tensors to fp32, and pad the head size to a multiple of 32 for the kernel."""
    padding = -tensors[0].shape[3] % 32
    return [(F.pad(x, (0, padding)) if padding else x).float().contiguous() for x in tensors]
