"""Name the attention kernel that the trainer is expected to take on each kind of device."""

from __future__ import annotations

from megatron_ext.config.kernels import find_kernel, preferred_kernels
from megatron_ext.planner.hardware import Gpu


def runs_on(kernel: str, gpu: Gpu) -> bool:
    """Tell whether a kernel trains on this device. Like bf16, some begin with the A100."""
    return not find_kernel(kernel).needs_ampere or (gpu.has_bf16 and gpu.name != "CPU")


def choose_kernel(asked: str, gpu: Gpu, dtype: str, length: int, dropout: bool = False) -> str:
    """Name the kernel that `asked` stands for. For `auto` that is the trainer's first choice."""
    if asked != "auto":
        return asked
    order = preferred_kernels("cpu" if gpu.name == "CPU" else "cuda", dtype != "fp32", length)
    serving = (name for name in order if find_kernel(name).has_dropout or not dropout)
    return next(name for name in serving if runs_on(name, gpu))
