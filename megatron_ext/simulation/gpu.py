"""A simulated GPU's state: the memory that it holds, and the records of what it was asked to do."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, UntypedStorage

from megatron_ext.simulation.memory import Memory

PROGRAMS = ("megatron", "deepspeed")  # the packages whose lines a wait or a fault is charged to
OBSERVERS = ("megatron_ext.simulation", "megatron_ext.dry_run")  # but never these


class Model(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gib: float


MODELS = {
    "V100": Model("V100", (7, 0), 80, 31.7),
    "A100": Model("A100", (8, 0), 108, 79.1),
    "H100": Model("H100", (9, 0), 132, 79.1),
    "H200": Model("H200", (9, 0), 132, 139.8),
}


class DeviceFault(RuntimeError):
    """The program did what CUDA or NCCL refuses."""


class SimulatedGpu:
    """A tensor is on this GPU if its storage is, so views and aliases need no bookkeeping."""

    def __init__(self, model: Model, is_hollow: bool) -> None:
        self.is_hollow = is_hollow
        self.model, self.name = model, f"simulated {model.name}"
        self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        self.uuid = uuid.uuid4()
        self.generator = torch.Generator()  # the default one
        self.generators: dict[int, torch.Generator] = {}  # the others, by their addresses
        self.operators: Counter[str] = Counter()  # by name, without views
        self.waits: Counter[str] = Counter()  # of the host for the device, by the line that waited
        self.faults: list[str] = []
        self.communicators: dict[str, str] = {}  # NCCL's, each with the line that first used it
        self.nccl_groups: set[str] = set()  # the process groups that take no host tensors
        self.is_batching_exchanges = False
        # The bytes that this rank has sent, by the kind of collective and the ranks in it.
        self.sent_bytes: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self.memory = Memory()
        self.capturing: Any = None  # the graph that records the device's work, if one does
        self._is_counting = True

    def holds(self, tensor: Tensor) -> bool:
        return self.memory.holds(storage_of(tensor))

    def adopt(self, tensor: Tensor) -> None:
        """Take a tensor's storage for the GPU's memory, until it is freed."""
        self.memory.add(storage_of(tensor), self.capturing and self.capturing.pool)
        if self._is_counting:
            self.note_peak()

    def note_peak(self) -> None:
        if self.capturing:
            self.memory.grow(self.capturing.pool)
        self.memory.note_peak()

    def count(self, operator: str) -> None:
        if self._is_counting:
            self.operators[operator] += 1

    def launch(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        """Run a kernel that writes into its arguments, or record it during a capture."""
        if self.capturing:
            self.capturing.record(kernel, arguments)
        elif not self.is_hollow:
            kernel(*arguments)

    def wait(self, *_: Any, **__: Any) -> None:
        if self.capturing:
            self.fail("the host waited for the device during a capture")
        if self._is_counting:
            self.waits[calling_line()] += 1

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave out a stand-in's operators, waits and temporaries, which a real GPU has not."""
        was_counting, self._is_counting = self._is_counting, False
        try:
            yield
        finally:
            self._is_counting = was_counting
            if was_counting:
                self.note_peak()

    def fail(self, what: str) -> NoReturn:
        """Record a fault and raise it. The record remains if the program catches the exception."""
        self.faults.append(f"{what}, at {calling_line()}")
        raise DeviceFault(self.faults[-1])


def storage_of(tensor: Tensor) -> UntypedStorage:
    """Return the storage of a tensor, or that of the local shard or pending result in a wrapper."""
    inner = getattr(tensor, "_local_tensor", getattr(tensor, "elem", tensor))
    return inner.untyped_storage()


def calling_line() -> str:
    """Name the innermost line of Megatron, DeepSpeed or this package that is running."""
    frame: Any = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(PROGRAMS) and not module.startswith(OBSERVERS):
            return f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "the script"
