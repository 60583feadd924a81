"""This module reads the documents of one file of text or of records."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from more_itertools import spy

from megatron_ext.data import lines as reader
from megatron_ext.data.records import SHEETS, Record, extension, is_table, read_records
from megatron_ext.data.tables import SUFFIXES
from megatron_ext.util.errors import UsageError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines"), "json"),
    **dict.fromkeys((*SUFFIXES, *SHEETS), "table"),
}
SPLITS = ("file", "paragraph", "line")
NO_TEXT = (
    "choose one with --json-key, or read pairs with --prompt-key and --answer-key, or chats with "
    "--messages-key"
)

Lines = Iterator[tuple[int, str]]


def read_documents(
    path: Path,
    split: str = "file",
    json_key: str = "text",
    advance: Callable[[int], object] = lambda size: None,
) -> Iterator[str]:
    """Yield a file's documents, with the empty ones for the caller to count."""
    if has_records(path, json_key):
        return (_text_of(each, json_key) for each in read_records(path, [json_key], advance))
    lines = itertools.dropwhile(lambda line: line[1].isspace(), reader.read_lines(path, advance))
    start, all_lines = spy(lines)
    return _text_documents(path, all_lines, split) if start else iter([""])


def has_records(path: Path, key: str) -> bool:
    """Tell records from text. JSON Lines under another name would train on its braces."""
    if is_table(path) or FORMATS.get(extension(path), "text") != "text":
        return True
    if reader.first_character(path) != "{":
        return False
    try:
        return key in next(read_records(path, [key], lambda size: None)).values
    except UsageError:
        return False


def _text_of(record: Record, key: str) -> str:
    text = record.get(key, NO_TEXT)
    if not isinstance(text, str):
        shown = json.dumps(text, default=str)[:40]
        fix = "remove the record" if text is None else "choose a key with text, with --json-key"
        raise UsageError(f'{record.place}: "{key}" must be a string, not {shown}: {fix}')
    record.check(text)
    return text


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
            if not line.isascii():
                reader.check_unicode(line, f"{path}, line {number}", line)
            size += document.write(line)
        if not blank:
            end = size - line.endswith("\n")
        if end > reader.DOCUMENT_LIMIT:
            finer = "--split line" if split == "paragraph" else "--split paragraph or --split line"
            raise reader.too_long(path, number, f"use {finer}")
    if end:
        yield document.getvalue()[:end]
