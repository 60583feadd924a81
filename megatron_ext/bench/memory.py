"""Measure the peak tensor memory of a function."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Measure the peak bytes that `work` adds. On a CPU, operators' scratch space is not seen."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _Tracker() as tracker:
        work()
    return tracker.peak


class _Tracker(TorchDispatchMode):
    """Tracks the CPU storages that operators allocate, and the peak of their total size."""

    def __init__(self) -> None:
        super().__init__()
        self._live: weakref.WeakSet[Any] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if new := _storages(result) - _storages((args, kwargs)):
            self._live |= new
            # Sizes are read afresh, because full sharding frees a storage by resizing it.
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def _storages(tree: Any) -> set[Any]:
    plain = (x for x in tree_leaves(tree) if type(x) in (torch.Tensor, torch.nn.Parameter))
    return {x.untyped_storage() for x in plain if x.device.type == "cpu"}
