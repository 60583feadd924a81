"""Stand-ins for what only a GPU can run: CUDA's operators, our kernels, and compiled functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from megatron_ext.ops import fusions, native
from megatron_ext.ops.kernels import KERNELS
from megatron_ext.simulation import efficient_attention, interpreter
from megatron_ext.simulation.gpu import SimulatedGpu

aten = torch.ops.aten
# The arguments that a fusion adds up or rotates, whose values its backward pass does not need.
SUMMANDS: dict[Any, tuple[int, ...]] = {
    fusions.add: (0, 1, 2),
    fusions.add_and_norm: (0, 1, 2),
    fusions.rotate: (0, 1),
}


def _in_fp32(op: Any, rounded_results: int = 1) -> Callable[..., Any]:
    """Compute a 16-bit operator in fp32 and round once, as CUDA does and a CPU does not."""

    def run(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype.itemsize == 2:
            dtypes = {x.dtype for x in args[:3] if isinstance(x, Tensor)}
            if len(dtypes) > 1:
                raise RuntimeError(f"{op} got several dtypes: {dtypes}")
            args = tree_map_only(Tensor, Tensor.float, args)
        results, structure = tree_flatten(op(*args, **kwargs))
        results[:rounded_results] = tree_map_only(
            Tensor, lambda x: x.to(dtype), results[:rounded_results]
        )
        return tree_unflatten(results, structure) if out is None else out.copy_(results[0])

    return run


def _in_place(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: run(x, *args, out=x, **kwargs)


def _add_matmul_in_fp32(total: Tensor, a: Tensor, b: Tensor, _: Any, **options: Any) -> Tensor:
    return torch.addmm(total, a.float(), b.float(), **options)


STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _in_fp32(aten.mm.default),
    aten.mm.out: _in_fp32(aten.mm.default),
    aten.bmm.default: _in_fp32(aten.bmm.default),
    aten.addmm.default: _in_fp32(aten.addmm.default),
    aten.addmm.out: _in_fp32(aten.addmm.default),
    aten.addmm_.default: _in_place(_in_fp32(aten.addmm.default)),
    aten.baddbmm.default: _in_fp32(aten.baddbmm.default),
    aten.baddbmm_.default: _in_place(_in_fp32(aten.baddbmm.default)),
    aten.addmm.dtype_out: _add_matmul_in_fp32,
    aten.native_layer_norm.default: _in_fp32(aten.native_layer_norm.default),
    aten.native_layer_norm_backward.default: _in_fp32(aten.native_layer_norm_backward.default, 3),
    aten._efficient_attention_forward.default: efficient_attention.forward,
    aten._efficient_attention_backward.default: efficient_attention.backward,
}


def workspace_bytes(_: Tensor, query: Tensor, key: Tensor, *others: Any) -> int:
    """Bound the scratch of `_efficient_attention_backward`: fp32 sums for each segment and head."""
    _value, _bias, _out, bounds, _key_bounds, most_queries, most_keys, *_rest = others
    segments = len(query) if bounds is None else len(bounds) - 1
    if bounds is None:
        most_queries, most_keys = query.shape[1], key.shape[1]
    return int(4 * segments * query.shape[2] * query.shape[3] * (most_queries + 2 * most_keys))


def install(gpu: SimulatedGpu) -> None:
    _install_softmax(gpu)
    interpreter.install(gpu)
    torch.compiler.set_stance("force_eager")
    vars(fusions)["_compile"] = lambda function: functools.partial(_as_if_compiled, gpu, function)
    KERNELS["flex"] = replace(
        KERNELS["flex"], obstacle=lambda _: "a simulated GPU has no FlexAttention"
    )


def _install_softmax(gpu: SimulatedGpu) -> None:
    """Run the CPU's softmax kernel where the CUDA one is launched. Both take bare addresses."""
    cpu, describe = native._extension("_cpu"), native.describe

    def describe_on_gpu(*arguments: Any) -> Any:
        if len({gpu.holds(x) for x in arguments if isinstance(x, Tensor)}) > 1:
            gpu.fail(f"the softmax kernel got tensors on two devices, {gpu.device} and cpu")
        return arguments if gpu.holds(arguments[0]) else describe(*arguments)

    def run(*arguments: Any) -> None:
        cpu.softmax(describe(*arguments), native.cpu_instruction_set(), torch.get_num_threads())

    def launch(arguments: Any, device: int, stream: int) -> None:
        gpu.launch(run, *arguments)

    major, minor = gpu.model.capability
    vars(native).update(
        describe=describe_on_gpu,
        _extension={"_cpu": cpu, "_cuda": SimpleNamespace(softmax=launch)}.__getitem__,
        cuda_architectures=lambda: (10 * major + minor,),
    )


def _as_if_compiled(gpu: SimulatedGpu, function: Any, *arguments: Any) -> Any:
    """Run a function as it is written, and count one operator forward and one backward."""
    gpu.count(f"compiled {function.__name__}")
    if torch.is_grad_enabled() and any(map(_wants_gradient, arguments)):
        structure: list[Any] = []
        results = _OneOperator.apply(gpu, function, structure, *arguments)
        return tree_unflatten(results, structure[0])
    with gpu.uncounted():
        return function(*arguments)


def _wants_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


class _OneOperator(torch.autograd.Function):
    """Like compiled code, this keeps the fewest tensors, and recomputes the rest going backward."""

    @staticmethod
    def forward(
        ctx: Any, gpu: SimulatedGpu, function: Any, structure: list[Any], *args: Any
    ) -> Any:
        with gpu.uncounted():
            results, found = tree_flatten(function(*args))
            # The gradient does not depend on a summand's values, so one zero stands for them.
            kept = [
                x.new_zeros(()).expand(x.shape) if place in SUMMANDS.get(function, ()) else x
                for place, x in enumerate(args)
                if isinstance(x, Tensor)
            ]
        if function is fusions.add_and_norm:
            kept[0] = results[0]  # the sum, which the norm's backward pass reads
        ctx.save_for_backward(*kept)
        ctx.gpu, ctx.function = gpu, function
        ctx.constants = {place: x for place, x in enumerate(args) if not isinstance(x, Tensor)}
        structure.append(found)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        kept = iter(ctx.saved_tensors)
        args = [
            ctx.constants[n] if n in ctx.constants else next(kept).detach().requires_grad_(wanted)
            for n, wanted in enumerate(ctx.needs_input_grad[3:])
        ]
        ctx.gpu.count(f"compiled {ctx.function.__name__} backward")
        with torch.enable_grad(), ctx.gpu.uncounted():
            inputs = list(filter(_wants_gradient, args))
            grads = iter(torch.autograd.grad(tree_leaves(ctx.function(*args)), inputs, upstream))
        return None, None, None, *(next(grads) if _wants_gradient(x) else None for x in args)
