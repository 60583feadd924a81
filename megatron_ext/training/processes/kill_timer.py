"""A timer in the kernel that kills this process, even while it is stopped."""

from __future__ import annotations

import ctypes
import math
import os
import signal
import time

SIGEV_SIGNAL = 0


class KillTimer:
    """Wraps a POSIX timer that sends SIGKILL. Python's own timers send signals that must wait."""

    def __init__(self) -> None:
        self._library, self._timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
        # `struct sigevent` has 64 bytes: a value of 8, the signal, and how to deliver it.
        event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL, SIGEV_SIGNAL)
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "timer_create")

    def set(self, seconds: float) -> None:
        """Kill the process after this time from now, or never if it is 0."""
        # `struct itimerspec` has a period and a delay, each in seconds and nanoseconds.
        times = (ctypes.c_long * 4)(0, 0, math.ceil(seconds), 0)
        self._library.timer_settime(self._timer, 0, times, None)
