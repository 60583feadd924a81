"""Time several implementations fairly, and describe the hardware."""

from __future__ import annotations

import ctypes
import functools
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_ext.models.build import default_device as default_device

# These are mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
CALLS_PER_TURN = {"cpu": 1, "cuda": 20}


def setting(device: torch.device) -> dict[str, Any]:
    """Prepare the allocator, and describe what the figures are measured on."""
    return {
        "hardware": hardware_name(device),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "allocator_keeps_memory": keep_freed_memory(),
    }


def dtypes(device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """Return fp32 and the device's 16-bit dtype, which is bf16 wherever the device has it."""
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32, torch.bfloat16 if has_bf16 else torch.float16


def training_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that models are timed in: 16 bits on a GPU, and fp32 on a CPU."""
    full, half = dtypes(device)
    return half if device.type == "cuda" else full


def require_agreement(
    contenders: Mapping[str, Callable[[], list[torch.Tensor]]], tolerance: float
) -> None:
    """Raise unless all results match Megatron's, within `tolerance` times its max magnitude."""
    expected = contenders["megatron"]()
    for name in contenders.keys() - {"megatron"}:
        for actual, wanted in zip(contenders[name](), expected, strict=True):
            if not (actual - wanted).abs().max() <= tolerance * wanted.abs().max():
                raise RuntimeError(f"{name} disagrees with Megatron, so nothing was timed")


def median_milliseconds(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    rounds: int,
    calls: int = 1,
) -> dict[str, float]:
    """Measure the median time of one call to each contender, after a round of warming up.

    They take turns in an order that rotates, so that a busy moment on the machine, or what a
    predecessor left in the cache, falls on all alike. Each turn queues `calls` calls before it
    waits, which on a GPU hides the time to launch them, as a training step does.
    """
    names = list(contenders)
    for name in names:
        _milliseconds(contenders[name], device, calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(_milliseconds(contenders[name], device, calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def copy_bandwidth(device: torch.device, size: int, rounds: int, calls: int = 1) -> float:
    """Measure the bytes read plus written each second, when torch copies `size` bytes."""
    source = torch.ones(max(size // 4, 1), device=device)
    target = torch.empty_like(source)
    times = median_milliseconds({"copy": lambda: target.copy_(source)}, device, rounds, calls)
    return 2 * source.nbytes / (times["copy"] / 1000)


@functools.cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s of a large square matmul. A CPU's is always taken in fp32."""
    size, dtype = (8192, dtype) if device.type == "cuda" else (2048, torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    times = median_milliseconds({"matmul": lambda: matrix @ matrix}, device, rounds=5)
    return 2 * size**3 / (times["matmul"] / 1000)


def keep_freed_memory() -> bool:
    """Make malloc reuse large blocks for the rest of the process, and tell whether that worked.

    By default each large tensor is mapped afresh, and the page faults outweigh the arithmetic, to
    the harm of whichever contender allocates most.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None:
        return False
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, _NEVER))


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
    return model[1] if model else platform.machine()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _milliseconds(function: Callable[[], object], device: torch.device, calls: int) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize(device)
    return (time.perf_counter() - start) * 1000 / calls
