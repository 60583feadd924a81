"""The books of a simulated GPU's memory: what is allocated, what for, and the peak."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import UntypedStorage


class Pool:
    """The memory of CUDA graphs. It only grows, and nothing but a capture can use it."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self.blocks: weakref.WeakSet[Any] = weakref.WeakSet()  # that its graphs use
        self.token = UntypedStorage()  # it stands for the pool in the books


class Memory:
    """Counts the bytes of live storages, as `torch.cuda.memory_allocated` does."""

    def __init__(self) -> None:
        self.allocated_bytes = self.peak_bytes = 0
        self.current_use: Callable[[], str] = str  # says what a new allocation is for
        self.by_use: Counter[str] = Counter()
        self.peak_by_use: Counter[str] = Counter()
        self.pools: dict[int, Pool] = {}  # of the storages that a capture has made
        self._entries: dict[int, tuple[int, str]] = {}  # each storage's size and use

    def holds(self, storage: UntypedStorage) -> bool:
        return storage._cdata in self._entries

    def size_of(self, storage: UntypedStorage) -> int:
        return self._entries[storage._cdata][0]

    def add(self, storage: UntypedStorage, pool: Pool | None = None) -> None:
        """Enter a new storage, or the present size of one that an operator may have resized."""
        if not self.holds(storage):
            weakref.finalize(storage, self._remove, storage._cdata).atexit = False
            if pool:
                self._add_to_pool(storage, pool)
            self._enter(storage._cdata, 0 if pool else storage.nbytes(), self.current_use())
        elif storage._cdata in self.pools:
            return
        elif storage.resizable() and storage.nbytes() != self.size_of(storage):
            self.resize(storage, storage.nbytes())

    def _add_to_pool(self, storage: UntypedStorage, pool: Pool) -> None:
        def leave(key: int, size: int) -> None:
            self.pools.pop(key).live_bytes -= size

        self.pools[storage._cdata] = pool
        pool.live_bytes += storage.nbytes()
        weakref.finalize(storage, leave, storage._cdata, storage.nbytes()).atexit = False

    def grow(self, pool: Pool) -> None:
        if not self.holds(pool.token):
            self.add(pool.token)
        if pool.live_bytes > self.size_of(pool.token):
            self._enter(pool.token._cdata, pool.live_bytes, "activations")

    def resize(self, storage: UntypedStorage, size: int) -> None:
        self._enter(storage._cdata, size, self.current_use())

    def set_use(self, storage: UntypedStorage, use: str) -> None:
        self._enter(storage._cdata, self.size_of(storage), use)

    def rename_use(self, old: str, new: str) -> None:
        for key, (size, use) in list(self._entries.items()):
            if use == old:
                self._enter(key, size, new)

    def note_peak(self, scratch_bytes: int = 0) -> None:
        """Raise the peak to what is allocated now, plus what a kernel takes while it runs."""
        if self.allocated_bytes + scratch_bytes > self.peak_bytes:
            self.peak_bytes = self.allocated_bytes + scratch_bytes
            self.peak_by_use = self.by_use + Counter({self.current_use(): scratch_bytes})

    def reset_peak(self) -> None:
        self.peak_bytes, self.peak_by_use = self.allocated_bytes, +self.by_use

    def _enter(self, key: int, size: int, use: str) -> None:
        if key in self._entries:
            self._remove(key)
        self._entries[key] = (size, use)
        self.allocated_bytes += size
        self.by_use[use] += size

    def _remove(self, key: int) -> None:
        size, use = self._entries.pop(key)
        self.allocated_bytes -= size
        self.by_use[use] -= size
