"""Write and read `events.jsonl`, which lists what has happened to a run."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_ext.util.errors import UsageError
from megatron_ext.util.notify import Notice, Notifier

FORMAT_VERSION = 1
FILE = "events.jsonl"

Event = dict[str, Any]


def say_on_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Events:
    """Records a run's events, and hands each to the user's `--notify` command."""

    def __init__(self, run_dir: Path, command: str | None = None) -> None:
        self._run_dir = run_dir.resolve()
        self._notifier = Notifier(self._run_dir, command, self.warn) if command else None
        self._warned: set[str] = set()
        self.say: Callable[[str], None] = say_on_stderr  # for warnings

    def emit(self, kind: str, step: int | None, message: str, **details: Any) -> None:
        """Record one event. Only one process may report each.

        A full disk gives only a warning, since the event may be the news of that very disk.
        """
        time = datetime.now(UTC).isoformat(timespec="seconds")
        event = {"event": kind, "time": time, "step": step, "message": message, **details}
        event |= {"run": str(self._run_dir), "job": os.environ.get("SLURM_JOB_ID")}
        line = json_line(event | {"format_version": FORMAT_VERSION})
        try:
            _append(self._run_dir / FILE, line)
        except OSError as error:
            self.warn(f"{self._run_dir / FILE} misses events: {error.strerror}")
        if self._notifier:
            heading = f"{time} {kind}" if step is None else f"{time} {kind}, step {step}"
            self._notifier.send(Notice(kind, heading, line))

    def close(self) -> None:
        """Wait a few seconds at most for the user's commands that still run."""
        if self._notifier:
            self._notifier.close()

    def warn(self, text: str) -> None:
        """Say a warning, unless it has been said before."""
        if text not in self._warned:
            self._warned.add(text)
            with contextlib.suppress(OSError, ValueError):  # the log is full, or closed
                self.say(f"warning: {text}")


class NoEvents(Events):
    """Records nothing, for a job that only evaluates and so is no part of the run's history."""

    def emit(self, kind: str, step: int | None, message: str, **details: Any) -> None:
        """Do nothing."""


def json_line(content: dict[str, Any]) -> str:
    """Serialise a flat record. JSON has no NaN or infinity, so those become null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in content.items()
    }
    return json.dumps(finite, default=str) + "\n"


def _append(path: Path, line: str) -> None:
    """Append a line in one write, and never onto the end of one that a crash has cut."""
    with path.open("a+b") as file:
        size = file.tell()
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write((f"\n{line}" if is_cut else line).encode())


def read_events(run_dir: Path) -> list[Event]:
    """Return a run's events, oldest first, without damaged lines. Earlier releases have none."""
    path = run_dir / FILE
    if not path.exists():
        return []
    records = whole_records(path, path.read_bytes().splitlines(), FORMAT_VERSION)
    return [
        each
        for each in records
        if all(isinstance(each.get(name), str) for name in ("event", "time", "message"))
        and isinstance(each.get("step", ""), int | None)
    ]


def whole_records(path: Path, lines: Iterable[bytes], newest: int) -> Iterator[dict[str, Any]]:
    """Yield the lines of `path` that are JSON objects, and refuse a format after `newest`."""
    for line in lines:
        try:
            record = json.loads(line)
            version = record.get("format_version", 1)
            is_later = version > newest
        except (ValueError, TypeError, AttributeError, RecursionError):
            continue
        if is_later:
            raise UsageError(
                f"{path} has format version {version}, and this release reads up to {newest}: "
                "upgrade megatron-ext"
            )
        yield record
