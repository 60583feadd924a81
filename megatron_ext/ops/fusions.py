"""These functions do the element-wise work between a layer's matmuls, for torch.compile to fuse.

Each is plain torch, so it computes the same function compiled or not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fused[F: Callable[..., Any]](function: F, compiled: bool, any_length: bool = False) -> F:
    """Return `function`, compiled into as few kernels as possible if `compiled` is set.

    With `any_length`, one compilation serves every size of its activations' first axis.
    """
    if not compiled or torch.compiler.is_compiling():
        return function
    return _with_few_compilations(function, any_length)


@functools.cache
def _with_few_compilations(function: Any, any_length: bool) -> Any:
    def call(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():  # some inputs still want a gradient, which is compiled in
            arguments = tuple(map(_detached, arguments))
        return _compile(function)(*(map(_of_any_length, arguments) if any_length else arguments))

    return call


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def _of_any_length(x: Any) -> Any:
    if isinstance(x, Tensor) and x.dim() > 2:
        x = x if torch.is_grad_enabled() else x.detach()  # as start-up compiled it
        torch._dynamo.mark_dynamic(x, 0)
    return x


@functools.cache
def _compile(function: Any) -> Any:
    # Timing would pick the order of a sum anew in each process, and a resume would not be exact.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"deterministic": True})


def norm(x: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    """Apply LayerNorm, or RMSNorm where there is no `shift`."""
    if shift is None:
        return F.rms_norm(x, gain.shape, gain, eps)
    return F.layer_norm(x, gain.shape, gain, shift, eps)


def add(residual: Tensor, branch: Tensor, bias: Tensor | None) -> Tensor:
    return residual + (branch if bias is None else branch + bias)


def add_and_norm(
    residual: Tensor, branch: Tensor, bias: Tensor | None, *weights: Any
) -> tuple[Tensor, Tensor]:
    """Return the new residual stream, and its `norm` under `weights`."""
    residual = add(residual, branch, bias)
    return residual, norm(residual, *weights)


def activate(x: Tensor, activation: Callable[[Tensor], Tensor], gated: bool) -> Tensor:
    if not gated:
        return activation(x)
    gate, value = x.chunk(2, dim=-1)
    return activation(gate) * value


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> list[Tensor]:
    """Apply rotary embeddings to the first `cos.shape[-1]` channels of `q` and `k`."""
    width, results = cos.shape[-1], []
    for whole in (q, k):
        x = whole[..., :width]
        if interleaved:
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
        else:
            turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], dim=-1)
        x = x * cos + turned * sin
        results.append(x if width == whole.shape[-1] else torch.cat([x, whole[..., width:]], -1))
    return results
