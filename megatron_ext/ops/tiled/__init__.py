"""The `tiled` attention kernel keeps no scores, skips most hidden keys, and needs no compiler.

In 16 bits a GPU makes a few calls of torch's kernel where `varlen.py` can express the spans. All
else goes through `bands.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.tiled import bands, varlen


def forward(
    qkv: Sequence[Tensor], out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float, *_: Any
) -> None:
    """Fill `out`, and `statistics` with what the backward pass needs of each query."""
    _method(plan, out).forward(qkv, out, statistics, plan, scale)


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
    _method(plan, out).backward(qkv, out, statistics, grad, gradients, plan, scale)


def _method(plan: SpanPlan, like: Tensor) -> Any:
    # In fp32 torch's kernel splits each number into TF32 parts, and is less exact than a matmul.
    return varlen if like.is_cuda and like.itemsize == 2 and varlen.suits(plan) else bands
