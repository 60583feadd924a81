"""This module reads the documents of one Parquet or Arrow file. It needs the `parquet` extra."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_ext.data.lines import DOCUMENT_LIMIT
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

_ROWS_AT_ONCE = 256
_ARROW_FILE = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Text may begin with Parquet's four letters, but not with a control character after them.
_SIGNATURES = {"Parquet": rb"PAR1([\x00-\x1f]|$)", "Arrow": rb"ARROW1\x00\x00|\xff\xff\xff\xff"}

Advance = Callable[[int], object]
Keys = Sequence[tuple[str, str]]  # each key or column, with the flag that chooses it


def table_format(path: Path) -> str | None:
    """Name the file's format by its content, if it is Parquet or Arrow."""
    with path.open("rb") as file:
        start = file.read(8)
    return next((name for name, magic in _SIGNATURES.items() if re.match(magic, start)), None)


def read_table(path: Path, column: str, advance: Advance) -> Iterator[str]:
    for row, (text,) in enumerate(read_columns(path, [(column, "--json-key")], advance), 1):
        if not isinstance(text, str):
            fix = "drop the row" if text is None else "choose a column of text with --json-key"
            raise UsageError(
                f'{path}, row {row}: "{column}" must be a string, not {text!r:.40}: {fix}'
            )
        if len(text) > DOCUMENT_LIMIT:
            raise UsageError(f"{path}, row {row}: over {DOCUMENT_LIMIT:,} characters: split it")
        yield text


def read_columns(path: Path, columns: Keys, advance: Advance) -> Iterator[tuple[Any, ...]]:
    """Yield each row's values in `columns`."""
    arrow, kind = require("pyarrow", "parquet"), table_format(path)
    batches = _parquet_batches if kind == "Parquet" else _arrow_batches
    try:
        for batch in batches(path, columns, advance):
            yield from zip(*(values.to_pylist() for values in batch), strict=True)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is a damaged {kind} file ({error}): copy it again") from None


def _parquet_batches(path: Path, columns: Keys, advance: Advance) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "parquet")
    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    _check_columns(path, columns, file.schema_arrow.names)
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[name for name, _ in columns]):
        advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
        yield [batch.column(batch.schema.names.index(name)) for name, _ in columns]


def _arrow_batches(path: Path, columns: Keys, advance: Advance) -> Iterator[Any]:
    """Read either of Arrow's formats: the datasets library writes streams, and Feather files."""
    ipc = require("pyarrow.ipc", "parquet")
    with path.open("rb") as file:
        if file.peek(8).startswith(_ARROW_FILE):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            size = path.stat().st_size // max(1, reader.num_record_batches)
        else:
            reader = batches = ipc.open_stream(file)
            size = 0
        _check_columns(path, columns, reader.schema.names)
        position = 0
        for batch in batches:
            chosen = [batch.column(reader.schema.names.index(name)) for name, _ in columns]
            for values in chosen:
                values.validate(full=True)  # Arrow trusts a file's offsets
            advance(size or file.tell() - position)
            position = file.tell()
            for at in range(0, len(batch), _ROWS_AT_ONCE):
                yield [values[at : at + _ROWS_AT_ONCE] for values in chosen]
        if reader is batches:
            _check_end_of_stream(file)


def _check_end_of_stream(file: Any) -> None:
    """Refuse a stream that is cut between two batches or followed by another, as Arrow does not."""
    file.seek(-len(_END_OF_STREAM), os.SEEK_CUR)
    if file.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
        raise OSError("it does not end where its stream does")


def _check_columns(path: Path, columns: Keys, names: Sequence[str]) -> None:
    for column, flag in columns:
        if column not in names:
            raise UsageError(
                f'{path} has no column "{column}" (found: {", ".join(names[:10])}): '
                f"choose one with {flag}"
            )
