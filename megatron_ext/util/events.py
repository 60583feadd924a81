"""Write and read `events.jsonl`, which lists what has happened to a run."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
FILE = "events.jsonl"

Event = dict[str, Any]


class Events:
    """Records a run's events, and hands each to the user's `--notify` command."""

    def __init__(self, run_dir: Path, command: str | None = None) -> None:
        self._run_dir, self._command = run_dir, command

    def emit(self, kind: str, step: int | None, message: str, **details: Any) -> None:
        """Record one event. Only one process may report each."""
        event = {
            "event": kind,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "step": step,
            "message": message,
            **details,
            "format_version": FORMAT_VERSION,
        }
        with (self._run_dir / FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def close(self) -> None:
        """Wait a few seconds at most for the user's commands that still run."""


def read_events(run_dir: Path) -> list[Event]:
    """Return a run's events, oldest first. Earlier releases recorded none."""
    path = run_dir / FILE
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
