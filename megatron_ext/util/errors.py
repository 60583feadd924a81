"""Mistakes that the user can put right, and how they are worded."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path


class UsageError(ValueError):
    """Commands show it as one message, with exit status 2 and no traceback."""


def describe(error: Exception) -> str:
    """Without the "[Errno 2]" of a system error."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def tell_torchrun(message: str) -> None:
    """Its own report of the failure is long, and ends with what it finds in this file."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()))}
        report = {"message": {"message": message, "extraInfo": details}}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps(report))


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """The end of a message, or nothing where no name is close."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f": did you mean {close[0]}?" if close else ""
