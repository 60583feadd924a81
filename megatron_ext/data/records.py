"""This module reads the records of one file: JSON Lines, a JSON array, CSV, Parquet or Arrow."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from megatron_ext.data import lines
from megatron_ext.data.lines import Advance
from megatron_ext.data.tables import SUFFIXES, read_rows, table_format
from megatron_ext.util.errors import UsageError
from megatron_ext.util.sheets import read_sheet

SHEETS = (".csv", ".tsv")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def extension(path: Path) -> str:
    """Return the extension in lower case, looking past that of a compressor."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


class Record(NamedTuple):
    values: dict[str, Any]
    path: Path
    unit: str  # what `number` counts: a line, a record of an array, or a row
    number: int
    source: str = ""  # its text in the file

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    def get(self, key: str, fix: str) -> Any:
        """Return a key's value. `fix` is the advice for a record that lacks it."""
        if key not in self.values:
            names = list(itertools.islice(self.values, 10))
            if self.unit == "row" or extension(self.path) in SHEETS:
                found = ", ".join(names)
                raise UsageError(f'{self.path} has no column "{key}" (found: {found}): {fix}')
            found = ", ".join(map(json.dumps, names)) or "none"
            raise UsageError(f'{self.place}: there is no key "{key}" (found: {found}): {fix}')
        return self.values[key]

    def check(self, text: str) -> None:
        """Refuse text of this record that is too long, or is not Unicode."""
        if len(text) > lines.DOCUMENT_LIMIT:
            raise UsageError(f"{self.place}: over {lines.DOCUMENT_LIMIT:,} characters: split it")
        if not text.isascii():
            lines.check_unicode(text, self.place, self.source)


def read_records(path: Path, keys: Collection[str] | None, advance: Advance) -> Iterator[Record]:
    """Yield a file's records. Any file but a table or a sheet is JSON.

    Given `keys`, only those columns of a table are read, and the others have the value `...`.
    """
    if is_table(path):
        rows = enumerate(read_rows(path, keys, advance), 1)
        return (Record(values, path, "row", number) for number, values in rows)
    if extension(path) in SHEETS:
        sheet = read_sheet(_checked_lines(path, advance), path)
        return (Record(values, path, "line", number) for number, values in sheet)
    if lines.first_character(path) == "[":
        return _array_records(path, advance)
    return _line_records(path, advance)


def is_table(path: Path) -> bool:
    if table_format(path):
        return True
    if path.suffix.lower() in SUFFIXES:
        raise UsageError(
            f"{path} does not start as a Parquet or Arrow file does: copy it again, with "
            "`git lfs pull` if it came from Git, or rename it if it is text"
        )
    return False


def _checked_lines(path: Path, advance: Advance) -> Iterator[str]:
    for number, line in lines.read_lines(path, advance):
        lines.check_unicode(line, f"{path}, line {number}", line)
        yield line


def _array_records(path: Path, advance: Advance) -> Iterator[Record]:
    """Yield the items of the file's arrays, one at a time. `cat` may have joined several."""
    import ijson

    number = unparsed = 0

    def read(size: int) -> bytes:
        nonlocal unparsed
        unparsed += len(part := text.read(size))
        if unparsed > lines.DOCUMENT_LIMIT + size:
            raise ValueError(f"no record ends within {lines.DOCUMENT_LIMIT:,} characters")
        lines.check_unicode(part, f"{path}, after record {number}", part)
        return part.encode()

    # The backend in C would turn half of a Unicode character into a question mark.
    parse = ijson.get_backend("python").items
    with lines.opened(path, advance) as text:
        try:
            items = parse(SimpleNamespace(read=read), "item", use_float=True, multiple_values=True)
            for number, values in enumerate(items, 1):
                if not isinstance(values, dict):
                    raise UsageError(f"{path}, record {number}: not a JSON object: repair it")
                unparsed = 0
                yield Record(values, path, "record", number)
        except UsageError:
            raise
        except (ijson.JSONError, ValueError) as error:
            raise UsageError(
                f"{path}, after record {number}: not a valid JSON array ({error}): repair the file"
            ) from None


def _line_records(path: Path, advance: Advance) -> Iterator[Record]:
    for number, line in lines.read_lines(path, advance):
        line = line.removeprefix("\ufeff")  # `cat` leaves one at the start of each joined file
        if not line or line.isspace():
            continue
        try:
            values = _parse(line)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        yield Record(values, path, "line", number, line)


def _parse(line: str) -> dict[str, Any]:
    try:
        values = json.loads(line)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        else:
            reason = str(error)
        raise UsageError(f"not valid JSON ({reason}): {_how_to_fix(line)}") from None
    if not isinstance(values, dict):
        raise UsageError(f"not a JSON object: {_how_to_fix(line)}")
    return values


def _how_to_fix(line: str) -> str:
    if line.lstrip().startswith("["):
        return "JSON Lines has one object a line; `jq -c '.[]'` converts an array"
    if line.strip() == "{":
        return "JSON Lines has one object a line; `jq -c .` converts indented JSON"
    return "repair or remove the line"
