"""Ends a rank that has made no progress, and leaves its stack in the log."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import socket
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Self

import torch.distributed as dist

from megatron_ext.training.processes import out_of_memory
from megatron_ext.training.processes.ranks import NO_TIMEOUT

PATIENCE = 3  # times the timeout, outside a step: flushing one large file shows no progress
INNER_FRAMES = 3  # reading a frame's variables keeps them alive, so outer frames are left alone
WORK_COUNTER = "work"


class Watchdog:
    """A thread that ends the process when the job has stood still for 80% of the timeout.

    Within a training step only `beat` counts as progress. Outside one, any rank whose Python code
    advances or whose bytes reach the disk keeps all ranks alive, through a counter in `store`. So a
    save, a load or a compilation may take any time, and one that hangs is still caught.
    """

    def __init__(self, rank: int, size: int, store: dist.Store, timeout_seconds: float) -> None:
        self._rank, self._size, self._store = rank, size, store
        self._done = threading.Event()
        self.timeout_seconds = timeout_seconds
        self._activity: object = None
        self._work_count = 0

    def __enter__(self) -> Self:
        self.expect_slow_work()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(1)
        faulthandler.cancel_dump_traceback_later()

    def expect_steps(self) -> None:
        """From now on, demand a `beat` within the timeout."""
        self._in_step, self._limit = True, self.timeout_seconds
        self.beat()

    def expect_slow_work(self) -> None:
        """From now on, demand only that some rank works."""
        # Threads that are there already, such as the loader's, stir whether or not the work does.
        self._bystanders = {each.ident for each in threading.enumerate()}
        self._bystanders.discard(threading.main_thread().ident)
        self._in_step, self._limit = False, PATIENCE * self.timeout_seconds
        self.beat()

    def suspend(self) -> None:
        """Demand nothing, for native code that holds the interpreter lock and so shows no work."""
        self._limit = NO_TIMEOUT.total_seconds()
        self.beat()

    def beat(self) -> None:
        self._last_beat = time.monotonic()
        self._deadline = self._last_beat + 0.8 * self._limit
        # This one needs no interpreter lock, so it also catches a hang that holds it.
        faulthandler.dump_traceback_later(0.95 * self._limit, file=2, exit=True)

    def _watch(self) -> None:
        while not self._done.wait(pause := min(2.0, self.timeout_seconds / 20)):
            if time.monotonic() - self._last_beat > pause:  # quick steps cost the store nothing
                with contextlib.suppress(dist.DistError):  # the store's host has died
                    self._ask_the_others()
            if (now := time.monotonic()) >= self._deadline:
                self._end_process(now - self._last_beat)

    def _ask_the_others(self) -> None:
        if out_of_memory.was_reported(self._store):
            out_of_memory.wait_for_all(self._store, self._size)
            os._exit(2)  # the main thread waits in a collective that will never end
        before, self._activity = self._activity, None if self._in_step else self._observe()
        has_worked = not self._in_step and self._activity != before
        count = self._store.add(WORK_COUNTER, int(has_worked))
        if count != self._work_count and not self._done.is_set():
            self._work_count = count
            self.beat()

    def _observe(self) -> object:
        """Take a snapshot that changes with work. CPU time would not do: a wait for a GPU spins."""
        ignored = self._bystanders | {threading.get_ident()}
        places = [
            (frame.f_code, frame.f_lasti, depth < INNER_FRAMES and _variables(frame))
            for thread, innermost in sys._current_frames().items()
            if thread not in ignored
            for depth, (frame, _) in enumerate(traceback.walk_stack(innermost))
        ]
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return places, (usage.ru_inblock + usage.ru_oublock) // 2048  # MiB; a log line is no work

    def _end_process(self, idle: float) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        heading = f"rank {self._rank} on {socket.gethostname()} made no progress for {idle:.0f} s"
        os.write(2, f"{heading}:\n{''.join(traceback.format_stack(frame))}".encode())
        time.sleep(0.1 * self._limit)  # for the other ranks to write theirs
        os._exit(1)


def _variables(frame: FrameType) -> list[int]:
    """Identify a frame's values, which tell one turn of a loop from the next."""
    return [id(value) for value in list(frame.f_locals.values())]
