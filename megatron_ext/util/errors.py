"""Define the error for a mistake that the user can put right, and word its message."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path


class UsageError(ValueError):
    """Reports a user's mistake.

    Commands show it as one message, with exit status 2 and no traceback.
    """


def describe(error: Exception) -> str:
    """Word an error for the user, without the "[Errno 2]" of a system error."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def tell_torchrun(message: str) -> None:
    """Write `message` to torchrun's error file, so that its long report ends with the cause."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()))}
        report = {"message": {"message": message, "extraInfo": details}}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps(report))


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Suggest the closest name as the end of a message, or nothing if none is close."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f": did you mean {close[0]}?" if close else ""
