"""Runs the launches of Triton kernels in Triton's own interpreter."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from megatron_ext.simulation.gpu import SimulatedGpu


def skip_unread_checks() -> None:
    """Spare the interpreter its tests for integer overflow, which take two fifths of its time.

    It computes them for every sum and product, and reads them only in its debug mode.
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def install(gpu: SimulatedGpu) -> None:
    """Triton reads TRITON_INTERPRET as it is imported, which has happened by now."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    skip_unread_checks()
    interpreted = functools.cache(InterpretedFunction)
    prepared: set[str] = set()  # the modules whose names this launch has given to the interpreter

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        if not all(gpu.holds(x) for x in arguments if isinstance(x, Tensor)):
            gpu.fail(f"the Triton kernel {kernel.__name__} got a host tensor")
        gpu.count(f"triton {kernel.__name__}")
        gpu.launch(functools.partial(interpret, kernel, options), *arguments)

    def interpret(kernel: Any, options: dict[str, Any], *arguments: Any) -> None:
        prepared.clear()
        with _disable_current_modes(), torch.no_grad():
            copies: dict[int, tuple[Tensor, Tensor]] = {}
            interpreted(kernel.fn).run(*(_widened(x, copies) for x in arguments), **options)
            for storage, copy in copies.values():
                storage.copy_(copy)

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        """Run a function inside a kernel. Preparing it for each call would take half the time."""
        run = interpreted(function.fn)
        if function.fn.__module__ in prepared:
            return run.rewrite()(*arguments, **options)
        prepared.add(function.fn.__module__)
        return run(*arguments, **options)

    JITFunction.run, JITFunction.__call__ = launch, call


def _widened(x: Any, copies: dict[int, tuple[Tensor, Tensor]]) -> Any:
    """Return a bf16 tensor in fp32, since the interpreter has no bf16, and all else as it is.

    Tensors that share a storage share its copy. `copies` collects each storage and its copy.
    """
    if not isinstance(x, Tensor) or x.dtype != torch.bfloat16:
        return x
    storage = x.untyped_storage()
    if storage.data_ptr() not in copies:
        whole = torch.empty(0, dtype=x.dtype).set_(storage)
        copies[storage.data_ptr()] = (whole, whole.float())
    return copies[storage.data_ptr()][1].as_strided(x.shape, x.stride(), x.storage_offset())
