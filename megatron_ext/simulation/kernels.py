"""Stand-ins for what only a GPU can run: CUDA's operators, our kernels, and compiled functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from megatron_ext.ops import fusions, native
from megatron_ext.ops.kernels import KERNELS
from megatron_ext.simulation import efficient_attention, interpreter
from megatron_ext.simulation.gpu import SimulatedGpu

aten = torch.ops.aten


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


def _add_matmul_in_fp32(total: Tensor, a: Tensor, b: Tensor, _: Any, **options: Any) -> Tensor:
    return torch.addmm(total, a.float(), b.float(), **options)


STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _in_fp32(aten.mm.default),
    aten.mm.out: _in_fp32(aten.mm.default),
    aten.bmm.default: _in_fp32(aten.bmm.default),
    aten.addmm.default: _in_fp32(aten.addmm.default),
    aten.addmm.out: _in_fp32(aten.addmm.default),
    aten.addmm_.default: lambda x, *args, **kw: _in_fp32(aten.addmm.default)(x, *args, out=x, **kw),
    aten.addmm.dtype_out: _add_matmul_in_fp32,
    aten.native_layer_norm.default: _in_fp32(aten.native_layer_norm.default),
    aten.native_layer_norm_backward.default: _in_fp32(aten.native_layer_norm_backward.default, 3),
    aten._efficient_attention_forward.default: efficient_attention.forward,
    aten._efficient_attention_backward.default: efficient_attention.backward,
}


def install(gpu: SimulatedGpu) -> None:
    _install_softmax(gpu)
    interpreter.install(gpu)
    torch.compiler.set_stance("force_eager")
    vars(fusions)["_compile"] = lambda function: functools.partial(_as_if_compiled, gpu, function)
    KERNELS["flex"] = replace(KERNELS["flex"], obstacle=lambda _: "it is not simulated")


def _install_softmax(gpu: SimulatedGpu) -> None:
    """Run the CPU's softmax kernel where the CUDA one is launched. Both take bare addresses."""
    cpu, describe = native._extension("_cpu"), native.describe

    def describe_on_gpu(*arguments: Any) -> native.Problem:
        if len({gpu.holds(x) for x in arguments if isinstance(x, Tensor)}) > 1:
            gpu.fail(f"the softmax kernel got tensors on two devices, {gpu.device} and cpu")
        return describe(*arguments)

    def launch(problem: native.Problem, device: int, stream: int) -> None:
        cpu.softmax(problem, native.cpu_instruction_set(), torch.get_num_threads())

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
    """Like compiled code, this keeps only its inputs, and recomputes the rest going backward."""

    @staticmethod
    def forward(
        ctx: Any, gpu: SimulatedGpu, function: Any, structure: list[Any], *args: Any
    ) -> Any:
        ctx.gpu, ctx.function = gpu, function
        ctx.constants = [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args))
        with gpu.uncounted():
            results, found = tree_flatten(function(*args))
        structure.append(found)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        args = [
            constant if x is None else x.detach().requires_grad_(x.requires_grad)
            for x, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        ctx.gpu.count(f"compiled {ctx.function.__name__} backward")
        with torch.enable_grad(), ctx.gpu.uncounted():
            torch.autograd.backward(tree_flatten(ctx.function(*args))[0], upstream)
        return None, None, None, *(x.grad if _wants_gradient(x) else None for x in args)
