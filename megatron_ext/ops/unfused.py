"""Unfused attention is two batched matmuls around a softmax, and keeps the `[s, s]` scores."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.softmax import fused_softmax, reference_softmax


def softmax_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: SpanPlan,
    scale: float,
    dropout_p: float,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend with torch's matmuls and the fused masked softmax."""
    # Scaling inside the matmul keeps fp16 scores from overflowing.
    # The queries of a group of heads are one matrix, so that their keys need no copies.
    by_group = (len(k) * k.shape[1], q.shape[1] // k.shape[1] * q.shape[2])
    scores = torch.baddbmm(
        q.new_empty(()), q.reshape(*by_group, q.shape[3]), k.flatten(0, 1).mT, beta=0, alpha=scale
    ).view(*q.shape[:3], k.shape[2])
    weights = fused_softmax(scores if bias is None else scores + bias.to(q.dtype), plan.spans, 1.0)
    weights = F.dropout(weights, dropout_p).view(*by_group, k.shape[2])
    return torch.bmm(weights, v.flatten(0, 1)).view(*q.shape[:3], v.shape[3])


def reference_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: SpanPlan,
    scale: float,
    dropout_p: float,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend in plain torch with a dense mask, in at least fp32. It checks the other kernels."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT
    if bias is not None:
        scores, scale = scores * scale + bias.to(wide), 1.0
    weights = reference_softmax(scores, plan.spans, scale)
    return (F.dropout(weights, dropout_p) @ v.to(wide)).to(q.dtype)
