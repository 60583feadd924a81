"""The `flex` kernel is torch's FlexAttention, with its block mask read off the spans."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

from megatron_ext.ops.plan import SpanPlan, send

BLOCK = 128
MAX_SHAPES = 64  # each shape is compiled, and torch's own limit is 8


def flex_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: SpanPlan,
    scale: float,
    dropout_p: float,
) -> torch.Tensor:
    mask = plan.derive(block_mask)
    if torch.compiler.is_compiling():
        return flex.flex_attention(q, k, v, block_mask=mask, scale=scale)
    with torch._dynamo.config.patch(recompile_limit=MAX_SHAPES):
        return _compiled()(q, k, v, block_mask=mask, scale=scale)


@functools.cache
def _compiled() -> Callable[..., torch.Tensor]:
    # With `fullgraph`, too many recompilations raise, instead of falling back to dense scores.
    return torch.compile(flex.flex_attention, fullgraph=True, dynamic=False)


def block_mask(plan: SpanPlan) -> flex.BlockMask:
    """Build the block mask. The spans are data to the kernel, so new prefixes never recompile."""
    queries = plan.host_spans.shape[1]
    padded = F.pad(plan.host_spans, (0, 0, 0, -queries % BLOCK))  # with empty spans
    start, end = padded.unflatten(1, (-1, BLOCK)).unbind(-1)  # [b, query block, BLOCK]
    first_key = torch.arange(0, plan.keys, BLOCK)
    lowest = start.masked_fill(start == end, plan.keys).amin(-1, keepdim=True)
    touched = (first_key + BLOCK > lowest) & (first_key < end.amax(-1, keepdim=True))
    full = (first_key >= start.amax(-1, keepdim=True)) & (
        first_key + BLOCK <= end.amin(-1, keepdim=True)
    )
    starts, ends = (send(bound.flatten(1).contiguous(), plan.device) for bound in (start, end))

    def is_visible(
        row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        return (key >= starts[row, query]) & (key < ends[row, query])

    partial_count, partial_indices = _kv_blocks(touched & ~full, plan.device)
    full_count, full_indices = _kv_blocks(full, plan.device)
    return flex.BlockMask.from_kv_blocks(
        partial_count, partial_indices, full_count, full_indices,
        BLOCK_SIZE=BLOCK, mask_mod=is_visible, seq_lengths=(queries, plan.keys),
    )  # fmt: skip


def _kv_blocks(blocks: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Count the marked key blocks of each query block, and list their indices first."""
    marks = blocks[:, None].int()
    indices = marks.argsort(dim=-1, descending=True, stable=True)
    return send(marks.sum(-1).int(), device), send(indices.int(), device)
