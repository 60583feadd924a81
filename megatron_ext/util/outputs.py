"""Keep a command's output from replacing a file of another kind."""

from __future__ import annotations

from pathlib import Path

from megatron_ext.util.errors import UsageError

MAX_OUTPUT_BYTES = 64 << 20  # no page, script or chart of ours is as large


def require_replaceable(path: Path | None, flag: str, kind: str, *marks: bytes) -> None:
    """Refuse to write over a file, unless it is empty or has all the `marks` of such an output."""
    if path is None or not path.is_file() or not (size := path.stat().st_size):
        return
    content = path.read_bytes() if size <= MAX_OUTPUT_BYTES else b""
    if not all(mark in content for mark in marks):
        raise UsageError(
            f"{flag} {path} exists and is not {kind}: choose another name, or delete it first"
        )
