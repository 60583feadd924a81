"""This module reads the rows of one Parquet or Arrow file. It needs the `parquet` extra."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from megatron_ext.data.lines import Advance
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather")

_ROWS_AT_ONCE = 256
_ARROW_FILE = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Text may begin with Parquet's four letters, but not with a control character after them.
_SIGNATURES = {"Parquet": rb"PAR1([\x00-\x1f]|$)", "Arrow": rb"ARROW1\x00\x00|\xff\xff\xff\xff"}

Columns = Collection[str] | None  # None stands for all


def table_format(path: Path) -> str | None:
    """Name the file's format by its content, if it is Parquet or Arrow."""
    with path.open("rb") as file:
        start = file.read(8)
    return next((name for name, magic in _SIGNATURES.items() if re.match(magic, start)), None)


def read_rows(path: Path, columns: Columns, advance: Advance) -> Iterator[dict[str, Any]]:
    """Yield each row as the JSON record that it stands for. Unread columns hold `...`."""
    arrow, kind = require("pyarrow", "parquet"), table_format(path)
    batches = _parquet_batches if kind == "Parquet" else _arrow_batches
    try:
        for names, batch in batches(path, columns, advance):
            rows = [dict.fromkeys(names, ...) for _ in range(batch.num_rows)]
            for field, values in zip(batch.schema, batch.columns, strict=True):
                convert = _converter(field.type)
                for row, value in zip(rows, values.to_pylist(), strict=True):
                    row[field.name] = convert(value)
            yield from rows
    except (arrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} is a damaged {kind} file ({error}): copy it again") from None


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Return a function that undoes what a table of this type has done to a record's value.

    A struct has the keys of all rows, with null for those that one lacks. Where their types differ,
    the datasets library stores JSON text.
    """
    types = require("pyarrow.types", "parquet")
    if getattr(kind, "extension_name", "") == "arrow.json":
        return lambda text: None if text is None else json.loads(text)
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda row: row and {k: fields[k](v) for k, v in row.items() if v is not None}
    if types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda items: items and {key: convert(value) for key, value in items}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        convert = _converter(kind.value_type)
        return lambda items: items and list(map(convert, items))
    return lambda value: value


def _parquet_batches(path: Path, columns: Columns, advance: Advance) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "parquet")
    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    names = file.schema_arrow.names
    chosen = [name for name in names if name in (columns or names)]
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=chosen):
        advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
        yield names, batch


def _arrow_batches(path: Path, columns: Columns, advance: Advance) -> Iterator[Any]:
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
        names, position = reader.schema.names, 0
        for batch in batches:
            chosen = batch.select([at for at, x in enumerate(names) if x in (columns or names)])
            chosen.validate(full=True)  # Arrow trusts a file's offsets
            advance(size or file.tell() - position)
            position = file.tell()
            for at in range(0, len(batch), _ROWS_AT_ONCE):
                yield names, chosen.slice(at, _ROWS_AT_ONCE)
        if reader is batches:
            _check_end_of_stream(file)


def _check_end_of_stream(file: Any) -> None:
    """Refuse a stream that is cut between two batches or followed by another, as Arrow does not."""
    file.seek(-len(_END_OF_STREAM), os.SEEK_CUR)
    if file.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
        raise OSError("it does not end where its stream does")
