"""This module reads a file's text, whatever its compression, Unicode encoding and line endings."""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_ext.util.errors import UsageError

DOCUMENT_LIMIT = 64_000_000  # characters; War and Peace has 3 million

Advance = Callable[[int], object]  # is told of the bytes that have been read


def read_lines(path: Path, advance: Advance) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, with any line ending as `\\n`."""
    with opened(path, advance) as text:
        lines = iter(functools.partial(text.readline, DOCUMENT_LIMIT + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > DOCUMENT_LIMIT and line[-1] != "\n":
                raise too_long(path, number, "break it into shorter lines")
            yield number, line


def first_character(path: Path) -> str:
    """Return a file's first character that is not white space, if it has one."""
    with opened(path, lambda size: None) as text:
        return next((x for x in iter(lambda: text.read(1), "") if x.strip("\ufeff").strip()), "")


@contextlib.contextmanager
def opened(path: Path, advance: Advance) -> Iterator[io.TextIOWrapper]:
    """Open a text file. Stray bytes arrive as surrogates, so that `check_unicode` names a line."""
    from xopen import xopen

    with path.open("rb", buffering=0) as file:
        counted: Any = _CountedReads(file, advance)
        try:
            stream: Any = xopen(io.BufferedReader(counted), "rb", threads=0)
            head = stream.peek(1024)[:1024]
            encoding = json.detect_encoding(head)
            _require_text(path, head.decode(encoding, "replace"))
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except (UsageError, MemoryError):
            raise
        except Exception as error:  # each decompressor has its own
            raise UsageError(f"{path} is truncated or damaged ({error}): copy it again") from None


class _CountedReads(io.RawIOBase):
    def __init__(self, file: io.FileIO, advance: Advance) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._advance(size := self._file.readinto(buffer) or 0)
        return size


def _require_text(path: Path, head: str) -> None:
    if path.suffix in (".bin", ".idx") and path.with_suffix(".idx").is_file():
        raise UsageError(f"{path} is tokenized already: train on it with --data-path")
    if head.startswith("version https://git-lfs."):
        raise UsageError(f"{path} is a Git LFS pointer: fetch its content with `git lfs pull`")
    if "\0" in head or head.startswith("%PDF-"):
        raise UsageError(
            f"{path} is a PDF or has zero bytes, as an archive, a workbook or a compressed table "
            "does: unpack it, or export its text"
        )


def check_unicode(text: str, place: str, source: str) -> None:
    """Refuse surrogates. One that is in the file's own `source` text stands for a stray byte.

    Any other comes from a JSON escape.
    """
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        problem = (
            f"byte 0x{code & 0xFF:02X} is not UTF-8: convert the file, for example with "
            "`iconv -f cp1252 -t utf-8`"
            if chr(code) in source
            else f"\\u{code:04x} is half of a Unicode character: remove it"
        )
        raise UsageError(f"{place}: {problem}") from None


def too_long(path: Path, number: int, fix: str) -> UsageError:
    return UsageError(
        f"{path}, line {number}: the document passes the limit of {DOCUMENT_LIMIT:,} characters: "
        + fix
    )
