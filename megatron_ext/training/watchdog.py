"""Ends a rank that has made no progress, and leaves its stack in the log."""

from __future__ import annotations

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from typing import Self


class Watchdog:
    """A thread that ends the process when `beat` has not been called for too long.

    It fires at 80% of the collectives' timeout, because the first rank to fail by that would have
    the others killed, among them the one whose stack explains the hang.
    """

    def __init__(self, rank: int, timeout_seconds: float) -> None:
        self._rank = rank
        self._done = threading.Event()
        self.timeout_seconds = timeout_seconds
        self._last_beat = time.monotonic()

    def __enter__(self) -> Self:
        self.beat()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        faulthandler.cancel_dump_traceback_later()

    def beat(self) -> None:
        self._last_beat = time.monotonic()
        # This one needs no interpreter lock, so it also catches a hang that holds it.
        faulthandler.dump_traceback_later(0.95 * self.timeout_seconds, file=2, exit=True)

    def _watch(self) -> None:
        while (idle := time.monotonic() - self._last_beat) < 0.8 * self.timeout_seconds:
            if self._done.wait(0.2):
                return
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        heading = f"rank {self._rank} on {socket.gethostname()} made no progress for {idle:.0f} s"
        os.write(2, f"{heading}:\n{''.join(traceback.format_stack(frame))}".encode())
        time.sleep(0.1 * self.timeout_seconds)  # for the other ranks to write theirs
        os._exit(1)
