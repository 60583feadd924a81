"""This linear layer adds the bias and accumulates the weight's gradient inside its matmuls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def matmul_into(total: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Write or add `a @ b` to `total` in one kernel. `total` may be fp32 beside 16-bit inputs."""
    beta = int(accumulate)
    if not len(b):  # as on a context-parallel rank that has only a prefix's positions
        if not accumulate:
            total.zero_()
    elif total.dtype == a.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda and total.dtype == torch.float32:
        torch.addmm(total, a, b, beta=beta, out_dtype=total.dtype, out=total)
    else:  # torch has no such kernel
        (total.add_ if accumulate else total.copy_)(a @ b)


class WeightGradient:
    """This is the buffer into which a backward pass writes a weight's gradient.

    With `in_place` it is the one that Megatron's data parallelism keeps for the weight, if there is
    one. Otherwise it is a new tensor.
    """

    def __init__(self, weight: Any, in_place: bool) -> None:
        self._weight, self.accumulates = weight, False
        is_fully_sharded = in_place and hasattr(weight, "__fsdp_param__")
        # Megatron marks an embedding that is also the output layer. Its lookup adds a gradient too.
        self._is_tied = in_place and getattr(weight, "zero_out_wgrad", False)
        if is_fully_sharded and not self._is_tied:
            self.buffer = weight.main_grad = weight.get_main_grad()
            self.accumulates = not weight._gbuf.is_data_distributed  # or it is a fresh bucket
        elif in_place and not is_fully_sharded and hasattr(weight, "grad_added_to_main_grad"):
            self.buffer, self.accumulates = weight.main_grad, True
        else:
            self.buffer, in_place = weight.new_empty(weight.shape), False
        self._in_place = in_place

    def finish(self) -> Tensor | None:
        """Return what the backward pass must hand to autograd for the weight."""
        if not self._in_place:
            return self.buffer
        if self._is_tied:
            return None
        self._weight.grad_added_to_main_grad = True
        return torch.empty_like(self._weight)  # never read: it makes Megatron's hook fire


class Matmuls:
    """The three matmuls of a linear layer. The first two also return what the third will read."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return F.linear(x, weight, bias), x

    def input_gradient(self, grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return grad @ weight, grad.T

    def weight_gradient(self, target: WeightGradient, flipped_grad: Tensor, x: Tensor) -> None:
        matmul_into(target.buffer, flipped_grad, x.reshape(-1, x.shape[-1]), target.accumulates)


PLAIN = Matmuls()


class Options(NamedTuple):
    in_place: bool = False  # see `WeightGradient`
    group: Any = None  # the tensor-parallel ranks that share the input, if there are several
    sequence_parallel: bool = False  # each of them holds a part of the input
    activation: Callable[[Tensor], Tensor] | None = None  # it made the input from `source`
    matmuls: Matmuls = PLAIN


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, source: Tensor | None = None
) -> Tensor:
    """Compute `F.linear`. Given a `source`, the backward pass recomputes `x` from it."""
    is_plain = options.group is None and options.matmuls is PLAIN
    if is_plain and (torch.compiler.is_compiling() or not torch.is_grad_enabled()):
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _Linear.apply(x, weight, bias, options, source)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, options: Options, source: Any) -> Tensor:
        # Saved tensors may come back as copies, without the attributes that Megatron sets.
        ctx.weight, ctx.options, ctx.recomputes = weight, options, source is not None
        if options.sequence_parallel:
            source, (x, gathering) = x, _all_gather(x, options.group)
            gathering.wait()
        y, kept = options.matmuls.output(x, weight, bias)
        ctx.save_for_backward(kept if source is None else source, weight)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients. As in Megatron, each collective overlaps an independent matmul."""
        (x, weight), options = ctx.saved_tensors, ctx.options
        learns, own_shape, pending = ctx.needs_input_grad[1], x.shape, None
        x = options.activation(x).to(grad.dtype) if ctx.recomputes and learns else x
        if options.sequence_parallel and learns:
            x, pending = _all_gather(x, options.group)
        positions, grad = grad.shape[:-1], grad.reshape(-1, grad.shape[-1])
        whole, flipped_grad = options.matmuls.input_gradient(grad, weight)
        x_grad = whole = whole.view(*positions, weight.shape[1])
        if pending is not None:
            pending.wait()
        if options.sequence_parallel:
            x_grad = whole.new_empty(own_shape)
            pending = dist.reduce_scatter_tensor(x_grad, whole, group=options.group, async_op=True)
        elif options.group is not None:
            pending = dist.all_reduce(x_grad, group=options.group, async_op=True)

        weight_grad = None
        if learns:
            target = WeightGradient(ctx.weight if options.in_place else weight, options.in_place)
            options.matmuls.weight_gradient(target, flipped_grad, x)
            weight_grad = target.finish()
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        if pending is not None:
            pending.wait()
        return x_grad, weight_grad, bias_grad, None, None


def _all_gather(x: Tensor, group: Any) -> tuple[Tensor, Any]:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, x.contiguous(), group, async_op=True)
