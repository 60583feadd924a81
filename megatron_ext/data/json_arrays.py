"""This module reads the items of a JSON array one at a time, however large the file is."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.data import lines
from megatron_ext.data.tables import Advance
from megatron_ext.util.errors import UsageError

_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()
# An error that may only mean that the text is cut lies in its last word, or is this one.
_LONGEST_WORD, _OPEN = 16, "Unterminated string"


def first_character(path: Path) -> str:
    """Return a file's first character that is not white space, if it has one."""
    return _Cursor(path, lambda size: None).peek()


def read_items(path: Path, advance: Advance) -> Iterator[tuple[Any, str]]:
    """Yield each item of the file's arrays, with its text. `cat` may have joined several."""
    cursor = _Cursor(path, advance)
    while cursor.peek():
        cursor.take("[")
        if cursor.peek() == "]":
            cursor.take("]")
            continue
        yield cursor.value()
        while cursor.take(",]") == ",":
            yield cursor.value()


class _Cursor:
    """A place in a file's text. It holds little more than the value that is being parsed."""

    def __init__(self, path: Path, advance: Advance) -> None:
        self._path, self._chunks = path, lines.read_chunks(path, advance)
        self._text, self._at, self._first_line = "", 0, 1

    def peek(self) -> str:
        """Move past white space, and return the next character, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            wanted = " or ".join(map(repr, expected))
            raise self._error(self._at, f"{wanted} is missing" if found else "the file ends early")
        self._at += 1
        return found

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                problem = self._error(error.pos, error.msg.removesuffix(" at"))
                if len(self._text) - self._at > lines.DOCUMENT_LIMIT:
                    limit = f"{lines.DOCUMENT_LIMIT:,} characters"
                    raise UsageError(f"{problem}, or split a record of over {limit}") from None
                is_cut = len(self._text) - error.pos < _LONGEST_WORD or _OPEN in error.msg
                if not (is_cut and self._read_more()):
                    raise problem from None
            except (ValueError, RecursionError) as error:
                raise self._error(self._at, str(error)) from None
            else:
                start, self._at = self._at, end
                return value, self._text[start:end]

    def _read_more(self) -> bool:
        """Drop the text before the cursor, and double the rest, so that retries cost little."""
        count = 1 + (len(self._text) - self._at) // lines.CHUNK_CHARACTERS
        more = "".join(itertools.islice(self._chunks, count))
        self._first_line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, at: int, reason: str) -> UsageError:
        line = self._first_line + self._text.count("\n", 0, at)
        return UsageError(
            f"{self._path}, line {line}: not a valid JSON array ({reason}): repair the file"
        )
