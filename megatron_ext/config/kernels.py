"""This module knows each attention kernel's facts without torch, and the order of `auto`.

The kernels themselves are in `megatron_ext.ops`. A new one is a file `NAME_kernel.py` there, which
sets `KERNEL = make_kernel(facts, attend)` and needs no entry here. The file's name gives the kernel
its name, so the file is imported only when its kernel is asked for.
"""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from dataclasses import dataclass
from typing import Any

from megatron_ext.util.errors import UsageError

# From this many queries on, `auto` takes `tiled` before `softmax`. See docs/performance.md.
LONG = {"cpu": 512, "cuda": 4096}

_PACKAGE, _SUFFIX = "megatron_ext.ops", "_kernel"


@dataclass(frozen=True, kw_only=True)
class KernelFacts:
    """These facts say what a kernel supports, and what it keeps for the backward pass."""

    keeps_scores: bool = False  # `[s, s]` of them. Only such a kernel can add a bias to them
    keeps_fp32_scores: bool = False  # both before and after the mask
    repeats_keys: bool = True  # it needs a copy of the keys and values for each query head
    reads_streams: bool = False  # it takes rows of different lengths without padding them
    compiles_for_each_length: bool = False
    plans_on_host: bool = True  # it reads more of a plan than `spans`, so no CUDA graph can hold it
    needs_ampere: bool = False  # on a GPU
    has_dropout: bool = True
    has_float64: bool = False


BUILT_IN_KERNELS = {
    "triton": KernelFacts(
        repeats_keys=False, reads_streams=True, needs_ampere=True, plans_on_host=False
    ),
    "softmax": KernelFacts(keeps_scores=True, repeats_keys=False, plans_on_host=False),
    "tiled": KernelFacts(repeats_keys=False, has_dropout=False),
    "flex": KernelFacts(compiles_for_each_length=True, needs_ampere=True, has_dropout=False),
    "reference": KernelFacts(
        keeps_scores=True, keeps_fp32_scores=True, has_float64=True, plans_on_host=False
    ),
}


def kernel_names() -> list[str]:
    """List the built-in kernels and then the added ones, without importing any of them."""
    package = importlib.util.find_spec(_PACKAGE)
    assert package is not None
    modules = (each.name for each in pkgutil.iter_modules(package.submodule_search_locations))
    added = [module.removesuffix(_SUFFIX) for module in modules if module.endswith(_SUFFIX)]
    for name in added:
        if name == "auto" or name in BUILT_IN_KERNELS:
            raise UsageError(f"the kernel name {name} is taken: rename ops/{name}{_SUFFIX}.py")
    return [*BUILT_IN_KERNELS, *added]


def find_kernel(name: str) -> KernelFacts:
    """Return a kernel's facts. Only one that is not built in makes this import torch."""
    return BUILT_IN_KERNELS[name] if name in BUILT_IN_KERNELS else import_kernel(name).facts


def import_kernel(name: str) -> Any:
    """Import the file of an added kernel, and return its `ops.kernels.Kernel`."""
    if name not in (known := kernel_names()):
        raise UsageError(f"unknown attention kernel {name!r}: choose from {', '.join(known)}")
    module = importlib.import_module(f"{_PACKAGE}.{name}{_SUFFIX}")
    if not hasattr(module, "KERNEL"):
        raise UsageError(f"{module.__file__} must set KERNEL = make_kernel(facts, attend)")
    return module.KERNEL


def preferred_kernels(device_type: str, is_16_bit: bool, queries: int) -> list[str]:
    """List the kernels in the order in which `auto` tries them, where nothing is timed.

    It never takes the reference or an added kernel, which run only when they are named.
    """
    order = ["tiled", "softmax"] if queries >= LONG.get(device_type, 0) else ["softmax", "tiled"]
    return ["triton", *order] if device_type == "cuda" and is_16_bit else order
