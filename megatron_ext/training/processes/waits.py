"""Timing how long a rank waits for the others, without making the host wait for the GPU."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# The methods of a process group that communicate. torch's functions all end in one of them.
COLLECTIVES = (
    r"_?(all_?reduce|all_?gather|all_?to_?all|reduce|broadcast|gather|scatter|barrier|send|recv"
    r"|end_coalescing).*"
)
OWN_THREADS = "sagpt-"  # the watchdog and a background save hold up no step


class WaitClock:
    """Adds up the time spent in collectives between `start` and `stop`.

    torch has no hook around a collective, so its methods are wrapped for that long. On a GPU it is
    the stream that waits, so the clock is a pair of events in the stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        names = [name for name in vars(dist.ProcessGroup) if re.fullmatch(COLLECTIVES, name)]
        methods: list[tuple[type, str]] = [(dist.ProcessGroup, name) for name in names]
        methods.append((dist.Work, "wait"))
        self._plain = {(owner, name): vars(owner)[name] for owner, name in methods}
        self._timed = {(owner, name): self._wrap(getattr(owner, name)) for owner, name in methods}
        self._spans: list[tuple[Any, Any]] = []
        self._is_inside = False

    def start(self) -> None:
        self._spans, self._stream = [], self._current_stream()
        _install(self._timed)

    def stop(self) -> float:
        """Return the seconds waited. Call it once the GPU has finished the step."""
        _install(self._plain)
        if self._on_gpu:
            return sum(began.elapsed_time(end) for began, end in self._spans if end.query()) / 1000
        return sum(end - began for began, end in self._spans)

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **options: Any) -> Any:
            is_beside = threading.current_thread().name.startswith(OWN_THREADS)
            if is_beside or self._is_inside or self._current_stream() != self._stream:
                return method(*args, **options)
            began, self._is_inside = self._now(), True
            try:
                return method(*args, **options)
            finally:
                self._is_inside = False
                self._spans.append((began, self._now()))

        return timed

    def _current_stream(self) -> int | None:
        return torch.cuda.current_stream().cuda_stream if self._on_gpu else None

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _install(methods: dict[tuple[type, str], Any]) -> None:
    for (owner, name), method in methods.items():
        setattr(owner, name, method)
