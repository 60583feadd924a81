"""This module loads the compiled kernels and hands tensors to them, with no silent fallback."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from megatron_ext.util.errors import UsageError

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of Dtype in csrc/problem.h
CUDA_ALIGNMENT = 16

_REBUILD = "`pip install --force-reinstall --no-deps -e .` in megatron-ext's source folder"
_forced_instruction_set: str | None = None


class KernelUnavailableError(UsageError):
    """The installed build has no kernel for this device."""


class Problem(NamedTuple):
    """A problem holds a launch's addresses and sizes, as in csrc/problem.h."""

    input: int
    gradient: int  # 0 in the forward pass
    output: int
    spans: int
    batch: int
    heads: int
    queries: int
    keys: int
    scale: float
    dtype: int


def cpu_instruction_sets() -> tuple[str, ...]:
    """List which of "avx512", "avx2" and "portable" this processor runs, fastest first."""
    return tuple(_extension("_cpu").instruction_sets())


def cpu_instruction_set() -> str:
    """Name the instruction set that the CPU kernels use."""
    return _forced_instruction_set or cpu_instruction_sets()[0]


@contextlib.contextmanager
def use_cpu_instruction_set(name: str) -> Iterator[None]:
    """Force an instruction set for a while, in every thread."""
    global _forced_instruction_set
    if name not in cpu_instruction_sets():
        raise ValueError(f"this processor runs {', '.join(cpu_instruction_sets())}, not {name!r}")
    previous, _forced_instruction_set = _forced_instruction_set, name
    try:
        yield
    finally:
        _forced_instruction_set = previous


@functools.cache
def cuda_architectures() -> tuple[int, ...]:
    """List the compiled targets, such as `(80, 90)`. Empty when the build found no nvcc."""
    if importlib.util.find_spec(f"{__package__}._cuda") is None:
        return ()
    return tuple(_extension("_cuda").architectures())


def check_architecture(capability: tuple[int, int], built: Sequence[int]) -> None:
    """Raise unless code built for these targets runs on a GPU of this compute capability."""
    if not built:
        raise KernelUnavailableError(
            "megatron-ext was built without its CUDA kernels, because no nvcc was found. "
            f"Set CUDA_HOME to a CUDA toolkit that has bin/nvcc, then run {_REBUILD}."
        )
    major, minor = capability
    needed = 10 * major + minor
    # Machine code serves later GPUs of its own generation; the newest target's PTX, all later ones.
    if needed < max(built) and not any(10 * major <= target <= needed for target in built):
        fix = f"Set CUDA_HOME to CUDA 12, then run {_REBUILD}."
        raise KernelUnavailableError(
            f"This GPU is sm_{needed}, but megatron-ext's kernels were built for "
            f"{', '.join(f'sm_{target}' for target in built)}. "
            + (fix if major >= 7 else "They need a V100 (sm_70) or newer.")
        )


@functools.cache
def require_kernel(device: torch.device) -> None:
    """Raise KernelUnavailableError, naming the fix, unless the kernels can run on `device`."""
    if device.type == "cpu":
        _extension("_cpu")
    elif device.type == "cuda":
        check_architecture(torch.cuda.get_device_capability(device), cuda_architectures())
    else:
        raise KernelUnavailableError(f"the kernels run on cpu and cuda, not on {device.type}")


def softmax(
    values: torch.Tensor, gradient: torch.Tensor | None, spans: torch.Tensor, scale: float
) -> torch.Tensor:
    """Run the kernel forward from scores, or backward from probabilities and their `gradient`.

    The caller has checked that shapes, dtypes and devices agree.
    """
    device = values.device
    require_kernel(device)
    output = values.new_empty(values.shape)
    if output.numel() == 0:
        return output
    alignment = CUDA_ALIGNMENT if values.is_cuda else values.element_size()
    values, spans = dense(values, alignment), spans.contiguous()
    gradient = None if gradient is None else dense(gradient, alignment)
    problem = describe(values, gradient, output, spans, scale)
    if values.is_cuda:
        stream = torch.cuda.current_stream(device).cuda_stream
        _extension("_cuda").softmax(problem, device.index, stream)
    else:
        _extension("_cpu").softmax(problem, cpu_instruction_set(), torch.get_num_threads())
    return output


def dense(tensor: torch.Tensor, alignment: int) -> torch.Tensor:
    """Make a tensor contiguous and aligned to `alignment` bytes, copying only if needed."""
    if tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def describe(
    values: torch.Tensor,
    gradient: torch.Tensor | None,
    output: torch.Tensor,
    spans: torch.Tensor,
    scale: float,
) -> Problem:
    """Build a kernel's arguments. They are bare addresses: keep the tensors alive."""
    batch, heads, queries, keys = values.shape
    return Problem(
        input=values.data_ptr(),
        gradient=0 if gradient is None else gradient.data_ptr(),
        output=output.data_ptr(),
        spans=spans.data_ptr(),
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        scale=scale,
        dtype=DTYPES.index(values.dtype),
    )


@functools.cache
def _extension(name: str) -> ModuleType:
    # torch is imported first, so the CPU kernels share its libgomp and with it its threads.
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError as error:
        raise KernelUnavailableError(
            f"megatron-ext's compiled kernels cannot be loaded ({error}). Run {_REBUILD}."
        ) from error
