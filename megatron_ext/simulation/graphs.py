"""CUDA graphs on the simulated GPU.

A capture records each kernel with the places of its tensors, and computes nothing. A replay runs
those kernels on whatever the places then hold, and none of the program's Python. Memory that a
real replay may have overwritten is filled with NaN.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from megatron_ext.simulation.gpu import SimulatedGpu, calling_line
from megatron_ext.simulation.memory import Pool

NAN_BYTE = 0xFF


class Block:
    """A storage as a graph knows it: by its address, which does not keep it alive."""

    def __init__(self, storage: UntypedStorage, pool: Pool | None) -> None:
        self.find, self.size, self.pool = weakref.ref(storage), storage.nbytes(), pool
        self.line = calling_line()
        self.spare: UntypedStorage | None = None  # a pool's memory outlives its tensors

    def storage(self, gpu: SimulatedGpu) -> UntypedStorage:
        if (alive := self.find()) is not None:
            return alive
        if self.pool is None:
            gpu.fail(f"a graph uses memory that has been freed (captured at {self.line})")
        if self.spare is None:
            self.spare = torch.full((self.size,), NAN_BYTE, dtype=torch.uint8).untyped_storage()
        return self.spare


class Place:
    """A tensor of a recorded kernel."""

    def __init__(self, tensor: Tensor, block: Block) -> None:
        self.block, self.dtype = block, tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, gpu: SimulatedGpu) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(self.block.storage(gpu), *self.layout)


class Launch(NamedTuple):
    kernel: Callable[..., Any]
    leaves: list[Any]
    structure: Any


class Graph:
    """Stands for `torch.cuda.CUDAGraph`."""

    def __init__(self, gpu: SimulatedGpu, blocks: Any) -> None:
        self._gpu, self._blocks = gpu, blocks  # of all graphs, by their storages
        self._launches: list[Launch] = []
        self._generators = [gpu.generator]
        self.sent_bytes: Any = {}

    def register_generator_state(self, generator: torch.Generator) -> None:
        self._generators.append(generator)

    def require_registered(self, generator: torch.Generator) -> None:
        if all(generator._cdata != each._cdata for each in self._generators):  # type: ignore[attr-defined]
            self._gpu.fail("a capture drew from a generator that was not registered")

    @contextlib.contextmanager
    def capture(self, pool: Pool | None, stream: Any) -> Iterator[None]:
        gpu = self._gpu
        if stream is torch.cuda.default_stream():
            gpu.fail("the default stream cannot be captured")
        self.pool = pool or Pool()
        self._spared = {block for block in self.pool.blocks if block.find() is not None}
        before, gpu.capturing = gpu.sent_bytes.copy(), self
        try:
            yield
        finally:
            gpu.capturing, self.sent_bytes = None, gpu.sent_bytes - before
            gpu.sent_bytes.subtract(self.sent_bytes)

    def record(self, kernel: Callable[..., Any], arguments: Any) -> None:
        if not self._gpu.is_hollow:
            leaves, structure = tree_flatten(arguments)
            self._launches.append(Launch(kernel, list(map(self._recorded, leaves)), structure))

    def _recorded(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if self._gpu.holds(x):
            return Place(x, self._block(x.untyped_storage()))
        if x.dim():
            self._gpu.fail("a capture copied between the host and the device")
        return x.clone()  # a scalar on the host is passed by value

    def _block(self, storage: UntypedStorage) -> Block:
        if storage not in self._blocks:
            pool = self._gpu.memory.pools.get(storage._cdata)
            self._blocks[storage] = Block(storage, pool)
            if pool:
                pool.blocks.add(self._blocks[storage])
        return self._blocks[storage]

    def replay(self) -> None:
        gpu = self._gpu
        gpu.count("graph replay")
        gpu.sent_bytes.update(self.sent_bytes)
        if gpu.is_hollow:
            return
        with _disable_current_modes(), torch.no_grad(), gpu.uncounted():
            # The graph may use all of its pool that was free when its capture began.
            for block in set(self.pool.blocks) - self._spared:
                block.spare = None
                if (alive := block.find()) is not None:
                    alive.fill_(NAN_BYTE)
            for kernel, leaves, structure in self._launches:
                values = [x.tensor(gpu) if isinstance(x, Place) else x for x in leaves]
                kernel(*tree_unflatten(values, structure))

    def reset(self) -> None:
        vars(self).clear()


def install(gpu: SimulatedGpu) -> None:
    def capture(graph: Graph, pool: Any = None, stream: Any = None, **_: Any) -> Any:
        return graph.capture(pool, stream)

    vars(torch.cuda).update(
        CUDAGraph=partial(Graph, gpu, weakref.WeakKeyDictionary()),
        graph=capture,
        graph_pool_handle=Pool,
        is_current_stream_capturing=lambda: bool(gpu.capturing),
    )
