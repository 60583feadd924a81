"""This module reads the documents of one text, JSON Lines, Parquet or Arrow file."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from more_itertools import spy

from megatron_ext.data import lines as reader
from megatron_ext.data.tables import Advance, Keys, read_columns, read_table, table_format
from megatron_ext.util.errors import UsageError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".arrow", ".arrows", ".feather"), "table"),
}
SPLITS = ("file", "paragraph", "line")

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")

Lines = Iterator[tuple[int, str]]


def extension(path: Path) -> str:
    """Return the extension in lower case, looking past that of a compressor."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


def read_documents(
    path: Path,
    split: str = "file",
    json_key: str = "text",
    advance: Callable[[int], object] = lambda size: None,
) -> Iterator[str]:
    """Yield a file's documents, with the empty ones for the caller to count."""
    if _is_table(path):
        return read_table(path, json_key, advance)
    lines = itertools.dropwhile(lambda line: line[1].isspace(), reader.read_lines(path, advance))
    start, all_lines = spy(lines)
    if FORMATS.get(extension(path)) == "json" or (start and _is_record(start[0][1], json_key)):
        return _json_documents(path, all_lines, json_key)
    return _text_documents(path, all_lines, split) if start else iter([""])


def read_records(path: Path, keys: Keys, advance: Advance) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield each record's place, for messages, and its values. Any file but a table is JSON."""
    if _is_table(path):
        rows = enumerate(read_columns(path, keys, advance), 1)
        return ((f"{path}, row {number}", values) for number, values in rows)
    records = _json_records(path, reader.read_lines(path, advance), keys)
    return ((f"{path}, line {number}", values) for number, values in records)


def _is_table(path: Path) -> bool:
    if table_format(path):
        return True
    if FORMATS.get(path.suffix.lower()) == "table":
        raise UsageError(
            f"{path} does not start as a Parquet or Arrow file does: copy it again, with "
            "`git lfs pull` if it came from Git, or rename it if it is text"
        )
    return False


def _is_record(line: str, key: str) -> bool:
    """Recognise JSON Lines under another name, which as text would train on its braces."""
    try:
        return line.lstrip().startswith("{") and key in json.loads(line)
    except (ValueError, RecursionError):
        return False


def _json_documents(path: Path, lines: Lines, key: str) -> Iterator[str]:
    for number, (text,) in _json_records(path, lines, [(key, "--json-key")]):
        if not isinstance(text, str):
            raise UsageError(
                f'{path}, line {number}: "{key}" must be a string, not {json.dumps(text)[:40]}'
            )
        reader.check_unicode(text, path, number)
        yield text


def _json_records(path: Path, lines: Lines, keys: Keys) -> Iterator[tuple[int, tuple[Any, ...]]]:
    for number, line in lines:
        line = line.removeprefix("\ufeff")  # `cat` leaves one at the start of each joined file
        if not line or line.isspace():
            continue
        try:
            values = _values(line, keys)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        yield number, values


def _values(line: str, keys: Keys) -> tuple[Any, ...]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        else:
            reason = str(error)
        raise UsageError(f"not valid JSON ({reason}): {_how_to_fix(line)}") from None
    if not isinstance(record, dict):
        raise UsageError(f"not a JSON object: {_how_to_fix(line)}")
    for key, flag in keys:
        if key not in record:
            found = ", ".join(map(json.dumps, itertools.islice(record, 10))) or "none"
            raise UsageError(f'there is no key "{key}" (found: {found}): choose one with {flag}')
    return tuple([record[key] for key, _ in keys])


def _how_to_fix(line: str) -> str:
    if line.lstrip().startswith("["):
        return "JSON Lines has one object a line; `jq -c '.[]'` converts an array"
    if line.strip() == "{":
        return "JSON Lines has one object a line; `jq -c .` converts indented JSON"
    return "repair or remove the line"


def _text_documents(path: Path, lines: Lines, split: str) -> Iterator[str]:
    """Split text into documents, each without its outer blank lines and its last newline."""
    document = io.StringIO()
    end = size = 0
    for number, line in lines:
        blank = line.isspace()
        if end and (split == "line" or (blank and split == "paragraph")):
            yield document.getvalue()[:end]
            document = io.StringIO()
            end = size = 0
        if end or not blank:
            reader.check_unicode(line, path, number)
            size += document.write(line)
        if not blank:
            end = size - line.endswith("\n")
        if end > reader.DOCUMENT_LIMIT:
            finer = "--split line" if split == "paragraph" else "--split paragraph or --split line"
            raise reader.too_long(path, number, f"use {finer}")
    if end:
        yield document.getvalue()[:end]
