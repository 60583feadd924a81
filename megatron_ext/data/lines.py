"""This module reads a file's lines, whatever its compression, Unicode encoding and line endings."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard

from megatron_ext.util.errors import UsageError

DOCUMENT_LIMIT = 64_000_000  # characters; War and Peace has 3 million
CHUNK_CHARACTERS = 1 << 16

_LINES_PER_REPORT = 256
_ZSTD_CHUNK = 1 << 12  # small, since the decompressor returns all that its input expands to
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, UnicodeError)
_UNSUPPORTED = {
    rb"PAR1[\x00-\x1f]": "a Parquet file inside gzip or zstd: unpack it",
    rb"ARROW1\x00\x00|\xff{4}": "an Arrow file inside gzip or zstd: unpack it",
    rb"version https://git-lfs\.": "a Git LFS pointer: fetch its content with `git lfs pull`",
    rb"MMIDIDX\x00\x00": "the index of a tokenized corpus: train on it with --data-path",
    rb"SQLite format 3\x00|\x93NUMPY|\x89HDF|\x89PNG|\xff\xd8\xff|\xd0\xcf\x11\xe0": (
        "a binary file, not text: export its text as JSON Lines"
    ),
    rb"\x04\x22\x4d\x18|7z\xbc\xaf": "compressed with lz4 or 7-Zip: unpack it, or use gzip or zstd",
    rb"PK\x03\x04|.{257}ustar(\x00|  \x00)": "a zip or tar archive: unpack it",
    rb"BZh\d1AY&SY|\xfd7zXZ": "compressed with bzip2 or xz: unpack it, or use gzip or zstd",
    rb"%PDF-": "a PDF file: extract its text",
}


def read_lines(path: Path, advance: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, with any line ending as `\\n`. `advance` is told of the bytes read.

    Bytes that are not UTF-8 arrive as surrogates, so that `check_unicode` can name their line.
    """
    number = position = 0
    with _opened(path, lambda: number) as (file, text):
        lines = iter(functools.partial(text.readline, DOCUMENT_LIMIT + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > DOCUMENT_LIMIT and line[-1] != "\n":
                raise too_long(path, number, "break it into shorter lines")
            if number % _LINES_PER_REPORT == 0:
                advance(file.tell() - position)
                position = file.tell()
            yield number, line
        advance(file.tell() - position)


def read_chunks(path: Path, advance: Callable[[int], object]) -> Iterator[str]:
    """Yield the text that `read_lines` would, in parts of a fixed size."""
    lines = position = 0
    with _opened(path, lambda: lines) as (file, text):
        while chunk := text.read(CHUNK_CHARACTERS):
            advance(file.tell() - position)
            lines, position = lines + chunk.count("\n"), file.tell()
            yield chunk


@contextlib.contextmanager
def _opened(path: Path, count_lines: Callable[[], int]) -> Iterator[tuple[Any, io.TextIOWrapper]]:
    """Open a file as bytes and as text, and name any damage that reading it meets."""
    try:
        encoding = _encoding(path)
        with path.open("rb") as file:
            yield file, io.TextIOWrapper(_decompressed(file), encoding, errors="surrogateescape")
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is truncated or damaged after line {count_lines()} ({error}): copy it again"
        ) from None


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


def _encoding(path: Path) -> str:
    """Name the text's Unicode encoding, and refuse a file that is not text."""
    with path.open("rb") as file:
        head = _decompressed(file).read(1024)
    for signature, problem in _UNSUPPORTED.items():
        if re.match(signature, head, re.DOTALL):
            raise UsageError(f"{path} is {problem}")
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        raise UsageError(f"{path} is tokenized already: train on it with --data-path")
    guess = json.detect_encoding(head)
    # Without a byte-order mark, one stray zero byte must not turn UTF-8 into UTF-16.
    return "utf-8" if guess.endswith(("-le", "-be")) and 8 * head.count(0) < len(head) else guess


def _decompressed(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    if file.peek(2).startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    return io.BufferedReader(_ZstdReader(file)) if _ZSTD.match(file.peek(4)) else file


class _ZstdReader(io.RawIOBase):
    """This reader decompresses zstd. zstandard's own takes a truncated file for a complete one."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._output = file, io.BytesIO()
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # for `zstd --long`
        self._frame = self._zstd.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._output.readinto(buffer)):
            chunk = self._frame.unused_data or self._file.read(_ZSTD_CHUNK)
            if self._frame.eof:
                if not chunk:
                    break
                self._frame = self._zstd.decompressobj()
            elif not chunk:
                raise EOFError("the compressed data ends early")
            self._output = io.BytesIO(self._frame.decompress(chunk))
        return size
