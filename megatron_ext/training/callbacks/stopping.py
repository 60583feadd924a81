"""What the ranks tell each other after a step: whether to stop, and their use of memory."""

from __future__ import annotations

import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from megatron_ext.training.processes.ranks import device_maximum
from megatron_ext.util.markers import JobMarkers, stop_file

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
REQUESTS = (None, "paused", "stopped")  # a later one wins; only a paused job is requeued


@contextmanager
def signal_handlers_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class StopRequests:
    """Signals and marker files that ask a run to save and leave."""

    def __init__(
        self, run_dir: Path, rank: int, device: torch.device, pooled_bytes: Callable[[], int]
    ) -> None:
        self._pooled_bytes = pooled_bytes  # of CUDA graphs
        self._run_dir, self._device, self._markers = run_dir, device, JobMarkers(run_dir)
        self._reads_files = rank == 0  # one rank looks at the shared file system, not hundreds
        self._signalled = False

    def listen(self) -> None:
        """Catch signals from now on. Until now one ends the process, which loses no step."""
        for number in SIGNALS:
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # `sagpt launch` holds them back

    def poll(self, figures: list[float]) -> tuple[str | None, int, list[float]]:
        """Return any request to stop, the fullest rank's peak memory and each figure's max.

        This is collective, and runs on the device: gloo's ring takes two hops for every rank.
        The memory is in bytes: those allocated on a GPU, or those resident on a CPU.
        """
        device = self._device
        if device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(device) + self._pooled_bytes()
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        own = [REQUESTS.index(self._request()), memory, *figures]
        request, most, *largest = device_maximum(own, device)
        return REQUESTS[int(request)], int(most), largest

    def _request(self) -> str | None:
        if self._reads_files and stop_file(self._run_dir):
            return "stopped"
        is_paused = self._signalled or (self._reads_files and self._markers.pause.exists())
        return "paused" if is_paused else None

    def _note(self, *_: Any) -> None:
        self._signalled = True
