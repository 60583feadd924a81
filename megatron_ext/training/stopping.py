"""What the ranks tell each other after a step: whether to stop, and their use of memory."""

from __future__ import annotations

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.training.settings import Run
from megatron_ext.util.markers import JobMarkers, stop_file

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
REQUESTS = (None, "paused", "stopped")  # a later one wins


@contextmanager
def signal_handlers_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Status(NamedTuple):
    request: str | None  # to save and leave: "paused" may come back, "stopped" may not
    peak_memory: int  # bytes on the fullest rank: allocated on a GPU, resident on a CPU


class Watch:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._signalled = False
        self._markers = JobMarkers(run.folder.path)

    def listen(self) -> None:
        """Until now a signal ends the process, which loses nothing: no step has run."""
        for number in SIGNALS:
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # `sagpt launch` holds them back

    def poll(self) -> Status:
        """The same answer on every rank."""
        device = self._run.device
        if device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(device)
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        figures = torch.tensor([REQUESTS.index(self._request()), memory], device=device)
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        request, memory = figures.tolist()
        return Status(REQUESTS[request], memory)

    def _request(self) -> str | None:
        """One rank looks at the shared file system, not hundreds."""
        looks = self._run.ranks.rank == 0
        if looks and stop_file(self._run.folder.path):
            return "stopped"
        return "paused" if self._signalled or (looks and self._markers.pause.exists()) else None

    def _note(self, *_: Any) -> None:
        self._signalled = True
