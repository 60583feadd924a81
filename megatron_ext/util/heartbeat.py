"""Write and read `heartbeat.json`, which shows that a job lives and how far it has come."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import typing
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import json_line, read_events, whole_records

FORMAT_VERSION = 1
FILE = "heartbeat.json"
INTERVAL_SECONDS = 2
SILENCE_SECONDS = 120  # a shared file system may show a file a minute late
LONG_SILENCE_SECONDS = 3600


@dataclass
class Beat:
    """The content of the file. Times are in seconds since 1970."""

    time: float = 0  # of the latest beat, which is stored as the time of the file
    silence_seconds: float = SILENCE_SECONDS  # after this long without a beat, the job is dead
    host: str = ""
    pid: int = 0
    place: str | None = None  # see `this_place`
    pid_started: str | None = None  # tells the process from a later one with its pid
    job: str | None = None  # Slurm's
    events_before: int = 0  # the events after these are this job's
    has_ended: bool = False
    # The rest outlasts a job, so that one which is refused at its start hides nothing.
    checkpoints: str | None = None  # relative to the run folder, if they are inside it
    trusted_step: int | None = None
    step: int | None = None
    last_step: int | None = None
    step_time: float | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_per_step: float | None = None


class Heartbeat:
    """Holds a job's figures. Between `start` and `stop` a thread keeps writing them down."""

    def __init__(self, run_dir: Path, warn: Callable[[str], None]) -> None:
        self._run_dir, self._warn = run_dir, warn
        self._thread: threading.Thread | None = None
        self._wake, self._writing = threading.Event(), threading.Lock()
        self._written, self._is_guarding = "", False
        self.beat = Beat()
        self.find_trusted_step: Callable[[], int] | None = None

    def guard(self) -> None:
        """Keep other jobs out by their heartbeats, on a file system that has no locks."""
        self._is_guarding = True
        self.require_no_rival()

    def require_no_rival(self) -> None:
        if rival := self._find_rival():
            raise UsageError(
                f"{self._run_dir} is in use by another job on {rival.host}: use another --run-dir, "
                f"or wait for it. If it was killed, wait {rival.silence_seconds:.0f} s"
            )

    def _find_rival(self) -> Beat | None:
        """Return the beat of another job that lives. A requeued job's earlier self is none."""
        beat = read_heartbeat(self._run_dir) if self._is_guarding else None
        if beat is None or (beat.host, beat.pid) == (socket.gethostname(), os.getpid()):
            return None
        is_requeued = "SLURM_RESTART_COUNT" in os.environ and beat.job == os.getenv("SLURM_JOB_ID")
        return beat if is_alive(beat) and not is_requeued else None

    def start(self) -> None:
        """Begin to write. Only the process that holds the run's lock may."""
        with contextlib.suppress(UsageError, OSError):  # no training depends on these files
            self.beat = read_heartbeat(self._run_dir) or self.beat
        events_before = 0
        with contextlib.suppress(UsageError, OSError):
            events_before = len(read_events(self._run_dir))
        self.update(
            silence_seconds=SILENCE_SECONDS,
            host=socket.gethostname(),
            pid=os.getpid(),
            place=this_place(),
            pid_started=start_of(os.getpid()),
            job=os.environ.get("SLURM_JOB_ID"),
            events_before=events_before,
            has_ended=False,
        )
        self._write()
        self._thread = threading.Thread(target=self._work, name="sagpt-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self.update(has_ended=True)
        self.hurry()
        if self._thread:
            self._thread.join(SILENCE_SECONDS)

    def update(self, **figures: Any) -> None:
        """Set fields of the next beat. This touches no file, so every step may call it."""
        vars(self.beat).update(figures)

    def hurry(self) -> None:
        """Have the thread write now."""
        self._wake.set()

    def allow_silence(self, seconds: float) -> None:
        """Tell readers how long to wait, before native code keeps the thread from running."""
        self.update(silence_seconds=seconds)
        if self._thread:
            self._write()

    def _work(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(INTERVAL_SECONDS)
            self._wake.clear()
            is_last = self.beat.has_ended
            self._write()

    def _write(self) -> None:
        """Replace the file, or only touch it if nothing has changed.

        The watchdog takes written bytes for work, so a job that hangs must write none.
        """
        path, staging = self._run_dir / FILE, self._run_dir / f".{FILE}.new"
        with self._writing:
            if self.find_trusted_step:
                self.update(trusted_step=self.find_trusted_step())
            content = {"format_version": FORMAT_VERSION, **asdict(self.beat)}
            del content["time"]
            try:
                if self._find_rival():  # of two jobs that began at once, the last to write stays
                    return
                if (text := json_line(content)) == self._written and path.exists():
                    os.utime(path)
                else:
                    staging.write_text(text)
                    staging.replace(path)
                    self._written = text
            except OSError as error:
                self._warn(f"cannot write {path} ({error.strerror}), so `sagpt status` may err")


def read_heartbeat(run_dir: Path) -> Beat | None:
    """Return the latest beat, or None if the file is missing or damaged."""
    path, types = run_dir / FILE, typing.get_type_hints(Beat)
    try:
        with path.open("rb") as file:  # opening makes NFS ask its server for the file's time
            stored = next(whole_records(path, [file.read()], FORMAT_VERSION), {})
            stored["time"] = os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None
    for name, kind in types.items():
        accepted = kind | int if isinstance(0.0, kind) else kind
        if name not in stored or not isinstance(stored[name], accepted):
            return None
    return Beat(**{name: stored[name] for name in types})


def is_alive(beat: Beat) -> bool:
    """Tell whether the job lives: by its process on its own host, and elsewhere by its beats."""
    if beat.has_ended:
        return False
    if beat.place and beat.place == this_place() and beat.pid_started:
        return start_of(beat.pid) == beat.pid_started
    return time.time() - beat.time <= beat.silence_seconds


def this_place() -> str | None:
    """Name this boot, namespace and user: where all are the same, a pid can be trusted."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def start_of(pid: int) -> str | None:
    """Return the clock tick at which a process started, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()
