"""A file's lines, whatever its compression, Unicode encoding and line endings."""

from __future__ import annotations

import functools
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard

from megatron_ext.util.errors import UsageError

DOCUMENT_LIMIT = 64_000_000  # characters; War and Peace has 3 million

_CHUNK = 1 << 16
_COMPRESSED_CHUNK = 1 << 12  # small, since a decompressor returns all that its input expands to
_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_UNSUPPORTED = {
    rb"PAR1[\x00-\x1f]": "a Parquet file inside gzip or zstd: unpack it",
    rb"PK\x03\x04|.{257}ustar(\x00|  \x00)": "a zip or tar archive: unpack it",
    rb"BZh\d1AY&SY|\xfd7zXZ": "compressed with bzip2 or xz: unpack it, or use gzip or zstd",
    rb"%PDF-": "a PDF file: extract its text",
}


def read_lines(path: Path, advance: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    """Numbered from 1, with any line ending as `\\n`. `advance` is told of the bytes read.

    Bytes that are not UTF-8 arrive as surrogates, so that `check_unicode` can name their line.
    """
    number = 0
    with open(path, "rb") as file:
        chunks = _decompressed(file, advance)
        try:
            head = _take(chunks, 1024)
            _refuse_other_formats(path, head)
            stream = io.BufferedReader(_Stream(itertools.chain([head], chunks)), _CHUNK)
            text = io.TextIOWrapper(stream, _encoding(head), errors="surrogateescape")
            lines = iter(functools.partial(text.readline, DOCUMENT_LIMIT + 1), "")
            for number, line in enumerate(lines, 1):
                if len(line) > DOCUMENT_LIMIT and line[-1] != "\n":
                    raise too_long(path, number, "break it into shorter lines")
                yield number, line
        except (EOFError, zlib.error, zstandard.ZstdError, UnicodeError) as error:
            raise UsageError(
                f"{path} is truncated or damaged after line {number} ({error}): copy it again"
            ) from None


def check_unicode(text: str, path: Path, number: int) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        problem = (
            f"byte 0x{code & 0xFF:02X} is not UTF-8: convert the file, for example with "
            "`iconv -f cp1252 -t utf-8`"
            if 0xDC80 <= code <= 0xDCFF
            else f"\\u{code:04x} is half of a Unicode character: remove it"
        )
        raise UsageError(f"{path}, line {number}: {problem}") from None


def too_long(path: Path, number: int, fix: str) -> UsageError:
    return UsageError(
        f"{path}, line {number}: the document passes the limit of {DOCUMENT_LIMIT:,} characters: "
        + fix
    )


def _decompressed(file: io.BufferedReader, advance: Callable[[int], object]) -> Iterator[bytes]:
    def chunks(size: int) -> Iterator[bytes]:
        while chunk := file.read(size):
            advance(len(chunk))
            yield chunk

    if _GZIP.match(file.peek(4)):
        return _frames(chunks(_COMPRESSED_CHUNK), lambda: zlib.decompressobj(wbits=31))
    if _ZSTD.match(file.peek(4)):
        decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # for `zstd --long`
        return _frames(chunks(_COMPRESSED_CHUNK), decompressor.decompressobj)
    return chunks(_CHUNK)


def _frames(chunks: Iterator[bytes], start_frame: Callable[[], Any]) -> Iterator[bytes]:
    """zstandard's own reader takes a truncated file for a complete one."""
    frame = None
    for chunk in chunks:
        while chunk:
            frame = frame or start_frame()
            yield frame.decompress(chunk)
            chunk, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("the compressed data ends early")


def _take(chunks: Iterator[bytes], at_least: int) -> bytes:
    head = b""
    while len(head) < at_least and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head


def _refuse_other_formats(path: Path, head: bytes) -> None:
    for signature, problem in _UNSUPPORTED.items():
        if re.match(signature, head, re.DOTALL):
            raise UsageError(f"{path} is {problem}")


def _encoding(head: bytes) -> str:
    """By the byte-order mark, or else by the zero bytes that UTF-16 has among Latin letters."""
    guess = json.detect_encoding(head)
    unmarked = guess.endswith(("-le", "-be"))
    return "utf-8" if unmarked and 8 * head.count(0) < len(head) else guess


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
