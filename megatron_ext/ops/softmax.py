"""This torch operator takes a softmax over each query's span of keys. See docs/performance.md."""

from __future__ import annotations

from typing import Any

import torch

from megatron_ext.masks import visible_keys
from megatron_ext.ops import native
from megatron_ext.ops.spans import check_span_layout, checked_spans


def masked_softmax(scores: torch.Tensor, spans: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """Return `softmax(scale * scores)` over the keys in each query's span, and 0 elsewhere.

    `scores` is `[b, heads, queries, keys]` in fp32, fp16 or bf16. `spans` is int32
    `[b, queries, 2]`, on the same device or on the host, where malformed ones raise ValueError.
    An empty span gives zeros and zero gradient.
    """
    _check_rank(scores)
    batch, _, queries, keys = scores.shape
    if not isinstance(spans, torch.Tensor):
        check_span_layout(spans, batch, queries)
    if spans.device.type == "cpu":
        spans = checked_spans(spans, batch, queries, keys).to(scores.device, non_blocking=True)
    return fused_softmax(scores, spans, scale)


def fused_softmax(scores: torch.Tensor, spans: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """Compute `masked_softmax` for spans that are already checked and on the scores' device.

    Values outside the row are clamped to it.
    """
    return _forward(scores, spans, scale)


def reference_softmax(
    scores: torch.Tensor, spans: torch.Tensor, scale: float = 1.0
) -> torch.Tensor:
    """Compute `masked_softmax` in plain torch with a dense mask, in any floating-point dtype."""
    hidden = ~visible_keys(spans.to(scores.device), scores.shape[-1]).unsqueeze(1)
    scaled = scores.to(torch.promote_types(scores.dtype, torch.float32)) * scale
    # A row of nothing but -inf would give NaN, so an empty span's row is filled with zeros.
    scaled = scaled.masked_fill(hidden, -torch.inf).masked_fill(hidden.all(-1, keepdim=True), 0)
    return scaled.softmax(dim=-1).masked_fill(hidden, 0).to(scores.dtype)


def _check_rank(scores: torch.Tensor) -> None:
    if scores.dim() != 4:
        raise ValueError(
            f"scores must have shape [batch, heads, queries, keys], not {list(scores.shape)}"
        )


def _check_operands(scores: torch.Tensor, spans: torch.Tensor) -> None:
    """Check the layout that the kernels assume, since they get only addresses."""
    _check_rank(scores)
    if scores.dtype not in native.DTYPES:
        raise ValueError(
            f"scores must be float32, float16 or bfloat16, not {scores.dtype}; "
            "reference_softmax takes any floating-point dtype"
        )
    check_span_layout(spans, scores.shape[0], scores.shape[2])
    if spans.device != scores.device:
        raise ValueError(f"spans are on {spans.device}, but scores are on {scores.device}")


@torch.library.custom_op("megatron_ext::masked_softmax", mutates_args=())
def _forward(scores: torch.Tensor, spans: torch.Tensor, scale: float) -> torch.Tensor:
    _check_operands(scores, spans)
    return native.softmax(scores, None, spans, scale)


@torch.library.custom_op("megatron_ext::masked_softmax_backward", mutates_args=())
def _backward(
    probabilities: torch.Tensor, gradient: torch.Tensor, spans: torch.Tensor, scale: float
) -> torch.Tensor:
    _check_operands(probabilities, spans)
    expected = (probabilities.shape, probabilities.dtype, probabilities.device)
    if (gradient.shape, gradient.dtype, gradient.device) != expected:
        raise ValueError("the gradient must have the shape, dtype and device of the probabilities")
    return native.softmax(probabilities, gradient, spans, scale)


def _output_shape(values: torch.Tensor, *_: object) -> torch.Tensor:
    return values.new_empty(values.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, spans, ctx.scale = inputs
    ctx.save_for_backward(output, spans)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    probabilities, spans = ctx.saved_tensors
    return _backward(probabilities, gradient, spans, ctx.scale), None, None


_forward.register_fake(_output_shape)
_backward.register_fake(_output_shape)
_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
