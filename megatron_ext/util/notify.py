"""Hand events to the user's `--notify` command, without ever making the run wait for it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

LOG = "notify.log"
RUNNER = Path(__file__).with_name("notify_runner.py")
MAX_SECONDS = 3600  # for one command
MAX_RUNNING = 4  # for each kind of event, so that slow work on saves never holds up an alarm
MAX_WAITING = 100  # for each kind of event
HEAD_START_SECONDS = 0.5  # a command that is quicker than this sees the events in their order
CLOSE_SECONDS = 5
POLL_SECONDS = 0.02

# With these, a program that the command starts would take itself for a part of the job.
JOB_PREFIXES = ("MASTER_", "TORCHELASTIC_", "ROLE_", "SLURM", "SRUN_", "PMI_", "PMIX_")
JOB_NAMES = ("RANK", "WORLD_SIZE")  # also after LOCAL_ and GROUP_
CLUSTER_NAMES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")  # which `sbatch` may need


class Notice(NamedTuple):
    kind: str
    heading: str  # for the log
    event: str  # one line of JSON


class Notifier:
    """Starts one command for each event, from a thread that lives until it is closed and idle."""

    def __init__(self, run_dir: Path, command: str, warn: Callable[[str], None]) -> None:
        self._log, self._command, self._warn = run_dir / LOG, command, warn
        self._waiting: deque[Notice] = deque()
        self._running: dict[subprocess.Popen[bytes], Notice] = {}
        self._lock = threading.Lock()  # for `_waiting` and `_thread`; never held during a wait
        self._thread: threading.Thread | None = None
        self._next_start = 0.0
        self._hurry_from, self._is_closed = float("inf"), False
        self._wake = threading.Event()
        self._start_thread()  # now, since the watchdog takes a thread that appears later for work

    def send(self, notice: Notice) -> None:
        """Queue the command for one event, and return at once."""
        with self._lock:
            self._is_closed = False
            has_room = sum(each.kind == notice.kind for each in self._waiting) < MAX_WAITING
            if has_room:
                self._waiting.append(notice)
            if self._thread is None:
                self._start_thread()
        self._wake.set()
        if not has_room:
            self._warn_of_backlog()

    def close(self) -> None:
        """Wait a few seconds at most. Commands that still run then are left to end alone."""
        if self._is_closed:
            return
        self._hurry_from, self._is_closed = time.monotonic() + CLOSE_SECONDS / 4, True
        self._wake.set()
        if thread := self._thread:
            thread.join(CLOSE_SECONDS)
        with self._lock:
            has_backlog = bool(self._waiting)
            self._waiting.clear()
        if has_backlog:
            self._warn_of_backlog()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._work, name="sagpt-notify", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while True:
            self._wake.clear()
            self._reap()
            with self._lock:
                if self._is_closed and not (self._waiting or self._running):
                    self._thread = None
                    return
                notice = self._take_next()
            if notice:
                self._start(notice)
            else:
                self._wake.wait(POLL_SECONDS if self._running else None)

    def _take_next(self) -> Notice | None:
        """Remove and return the oldest event whose command may start now."""
        if self._running and time.monotonic() < min(self._next_start, self._hurry_from):
            return None
        kinds = [each.kind for each in self._running.values()]
        for notice in self._waiting:
            if kinds.count(notice.kind) < MAX_RUNNING:
                self._waiting.remove(notice)
                return notice
        return None

    def _start(self, notice: Notice) -> None:
        order = {
            "command": self._command,
            "event": notice.event,
            "heading": notice.heading,
            "log": str(self._log),
            "seconds": MAX_SECONDS,
        }
        try:
            # In a session of its own, it gets none of the signals that are meant for the job.
            runner = subprocess.Popen(
                [sys.executable, "-I", "-S", str(RUNNER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: text for name, text in os.environ.items() if not _is_of_the_job(name)},
                start_new_session=True,
            )
            self._running[runner] = notice
            assert runner.stdin
            with runner.stdin:
                runner.stdin.write(json.dumps(order).encode())
        except OSError as error:
            self._warn(f"the --notify command could not be started: {error.strerror}")
        self._next_start = time.monotonic() + HEAD_START_SECONDS

    def _reap(self) -> None:
        for runner in [each for each in self._running if each.poll() is not None]:
            del self._running[runner]
            if runner.returncode:
                self._warn(f"the --notify command failed: {self._log} has each of its failures")

    def _warn_of_backlog(self) -> None:
        self._warn("the --notify command is too slow for this run, so it misses some events")


def _is_of_the_job(name: str) -> bool:
    is_rank = name.removeprefix("LOCAL_").removeprefix("GROUP_") in JOB_NAMES
    return is_rank or (name.startswith(JOB_PREFIXES) and name not in CLUSTER_NAMES)
