"""`megatron_ext::attention` is the torch operator around the kernels that keep no scores.

Its spans are on the host. `torch.compile` sees one opaque call, so planning them breaks no graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops import flash, tiled
from megatron_ext.ops.plan import freeze, plan_spans

_BACKENDS: dict[str, Any] = {"triton": flash, "tiled": tiled}


def fused_attention(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, dropout_p: float
) -> Tensor:
    """Bring the arguments into the form that the operator takes, and call it."""
    if 0 in (q.numel(), k.numel(), v.numel()) or dropout_p == 1:
        return (q.sum() + k.sum() + v.sum()) * q.new_zeros(*q.shape[:3], v.shape[3])
    if scale <= 0:  # the kernels find the max score before they scale it
        q, scale = q * scale, 1.0
    value_width = v.shape[3]
    width = -(-max(q.shape[3], value_width) // flash.ALIGNMENT) * flash.ALIGNMENT
    if not q.shape[3] == value_width == width:
        q, k, v = (F.pad(x, (0, width - x.shape[3])) for x in (q, k, v))
    seed = torch.randint(2**62, (1,), device=q.device) if dropout_p else None
    # Frozen, so that the backward pass finds the same plan whatever the caller does meanwhile.
    attend = _forward if torch.compiler.is_compiling() else _Direct.apply
    out, _ = attend(q, k, v, freeze(spans), seed, scale, dropout_p, kernel)
    return out if value_width == width else out[..., :value_width]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    results, plan = _empty_results(q), plan_spans(spans, q, k)
    _BACKENDS[kernel].forward((q, k, v), *results, plan, scale, dropout_p, seed)
    return results


_forward = torch.library.custom_op("megatron_ext::attention", _attend, mutates_args=())


@_forward.register_fake
def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocate the output, laid out for Megatron's next layer, and two fp32 statistics a query."""
    batch, heads, queries, width = q.shape
    strides = (heads * width, width, batch * heads * width, 1)  # of [s, b, heads, head_dim]
    statistics = q.new_empty(batch, heads, queries, 2, dtype=torch.float32)
    return q.new_empty_strided(q.shape, strides), statistics


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    seed: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    scale: float,
    dropout_p: float,
    kernel: str,
) -> Tensor:
    packed, plan = _empty_gradients(q, k), plan_spans(spans, q, k)
    gradients = _unpack(packed, q, k)
    _BACKENDS[kernel].backward(
        (q, k, v), out, statistics, grad, gradients, plan, scale, dropout_p, seed
    )
    return packed


_backward = torch.library.custom_op("megatron_ext::attention_backward", _gradients, mutates_args=())


@_backward.register_fake
def _empty_gradients(q: Tensor, k: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.numel() + 2 * k.numel())


def _unpack(packed: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v as views of one buffer.

    Where they have one shape, they are laid out like the output of Megatron's QKV projection, so
    that `split_heads` has nothing to copy.
    """
    batch, heads, length, width = k.shape
    if q.shape == k.shape:
        return packed.view(length, batch, heads, 3, width).permute(3, 1, 2, 0, 4).unbind()
    dq, dkv = packed.split([q.numel(), 2 * k.numel()])
    dq = dq.view(q.shape[2], batch, q.shape[1], width).permute(1, 2, 0, 3)
    return dq, *dkv.view(2, length, batch, heads, width).permute(0, 2, 3, 1, 4).unbind()


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(backward: Any, ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    q, k, *rest = ctx.saved_tensors
    return *_unpack(backward(q, k, *rest, grad, *ctx.options), q, k), *(None,) * 5


_forward.register_autograd(partial(_differentiate, _backward), setup_context=_save_for_backward)


class _Direct(torch.autograd.Function):
    """This is the operator without torch's dispatcher, a tenth of the host's time for a layer."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save_for_backward(ctx, inputs, results := _attend(*inputs))
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _differentiate(_gradients, ctx, *grads)


def split_heads(qkv: Tensor) -> tuple[Tensor, ...]:
    """Split `[s, b, heads, 3, head_dim]` into q, k and v, as `qkv.unbind(3)` does.

    The backward pass copies nothing when the three gradients come straight from the operator.
    """
    return qkv.unbind(3) if torch.compiler.is_compiling() else _SplitHeads.apply(qkv)


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.unbind(3)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        packed, (length, batch, heads, width) = gradients[0]._base, gradients[0].shape
        if packed is not None and packed.shape == (3 * gradients[0].numel(),):
            whole = packed.view(length, batch, heads, 3, width)
            is_shared = all(x._base is packed for x in gradients)
            if is_shared and _layouts(gradients) == _layouts(whole.unbind(3)):
                return whole
        return torch.stack(gradients, dim=3)


def _layouts(views: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """Say where each view lies in its storage, without the operator that `is_set_to` dispatches."""
    return [(x.storage_offset(), x.shape, x.stride()) for x in views]
