"""Joining the job's processes, and letting them fail together with one message."""

from __future__ import annotations

import copy
import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from megatron_ext.patches import gloo_threads
from megatron_ext.util.errors import UsageError, describe

NO_TIMEOUT = timedelta(days=20)  # still fits 32 bits as milliseconds
PROBE_TAG = 0x5A6  # of messages that nobody receives


class SharedError(UsageError):
    """A mistake that is raised on every rank at once, so that one of them can report it."""


def device_maximum(values: Sequence[float], device: torch.device) -> list[float]:
    """Return the largest of each value over all ranks, through the training's own backend."""
    largest = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()


class Ranks:
    """The job's processes. They talk over gloo, which needs no GPU memory and no NCCL."""

    stream: torch.cuda.Stream | None = None  # that the main thread queues its work on

    def __init__(self, timeout: timedelta) -> None:
        self.on_gpu = torch.cuda.is_available()
        self.backend = "nccl" if self.on_gpu else "gloo"
        gloo_threads.apply()
        if "RANK" in os.environ:
            dist.init_process_group(self.backend, timeout=timeout)
        else:
            dist.init_process_group(self.backend, store=dist.HashStore(), rank=0, world_size=1)
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Under torchrun a node is one launcher, even where two of them share a host name.
        self.nodes = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK", "0")))

    @property
    def hosts(self) -> list[str]:
        return [host for host, _ in self.nodes]

    def has_left(self, rank: int) -> bool:
        """Tell at once whether another rank's process has closed its sockets, as a dead one has.

        gloo refuses a message to it, and queues one to any other. Any thread may ask.
        """
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # it compares the counts of messages
            return False
        try:
            self._group.send([torch.zeros(1, device="cpu")], rank, PROBE_TAG)
        except RuntimeError:
            return True
        return False

    @staticmethod
    def side_store() -> dist.Store:
        """Open a connection to the rendezvous store, which works while a collective hangs."""
        return dist.PrefixStore("sagpt", distributed_c10d._get_default_store().clone())

    @staticmethod
    def lift_timeouts() -> None:
        """Let every process group so far wait for ever, and leave hangs to the watchdog.

        A collective cannot tell a partner that hangs from one that saves or builds an index.
        """
        distributed_c10d._get_default_store().set_timeout(NO_TIMEOUT)
        for group in distributed_c10d._world.pg_map:
            group.set_timeout(NO_TIMEOUT)

    def claim_device(self) -> torch.device:
        if not self.on_gpu:
            return torch.device("cpu")
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            raise UsageError(
                f"{socket.gethostname()} has {count} GPUs, too few for its processes: "
                f"use --nproc-per-node {count}"
            )
        torch.cuda.set_device(index)
        self.stream = torch.cuda.current_stream()
        return torch.device("cuda", index)

    def leave_default_stream(self) -> None:
        """Do all further work on a new stream, since the default one cannot be captured."""
        torch.cuda.synchronize()
        self.stream = torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)

    def gather[T](self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def maximum(self, values: Sequence[float]) -> list[float]:
        """Return the largest of each value over all ranks."""
        largest = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self._group)
        return largest.tolist()

    def with_own_group(self) -> Ranks:
        """Return the same ranks over a new group, for another thread. Collective."""
        other = copy.copy(self)
        other._group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        return other

    def together[T](self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. A user's mistake on any of them is raised on all."""
        result: Any = None
        message = None
        try:
            result = work()
        except (UsageError, OSError) as error:
            message = describe(error)
        self.raise_if_any(message)
        return result

    def raise_if_any(self, mistake: str | None) -> None:
        """Raise the first rank's mistake on all, if any has one."""
        if first := next(filter(None, self.gather(mistake)), None):
            raise SharedError(first)

    def first[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give everyone its result."""
        result: Any = self.together(work if self.rank == 0 else lambda: None)
        return self.gather(result)[0]

    def barrier(self) -> None:
        dist.barrier(self._group)
