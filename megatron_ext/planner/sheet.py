"""Read a CSV file as a program or a spreadsheet saves it."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from megatron_ext.util.errors import UsageError

EMPTY = {"", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null"}  # noqa: RUF001
LARGEST = 1e9
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """Read a text file that is in one of `ENCODINGS`, with plain line ends and spaces."""
    match = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=math.inf).best()
    if match is None or "\0" in (text := str(match)):
        raise UsageError(f"{path} is not a text file: save it as UTF-8 text (a workbook as CSV)")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


@dataclass(frozen=True)
class CsvRow:
    """This is one row of a CSV file, whose cells are parsed by their column's name."""

    where: str
    cells: Mapping[str, str]
    decimal_mark: str | None  # None where the file's numbers do not tell

    def text(self, column: str) -> str:
        cell = unicodedata.normalize("NFKC", self.cells.get(column, ""))
        return "" if cell.lower() in EMPTY else cell

    def refuse(self, column: str, wanted: str) -> UsageError:
        return UsageError(f"{self.where}: {column} is {self.cells.get(column)!r}, not {wanted}")

    def choice[T](self, column: str, choices: Mapping[str, T]) -> T | None:
        cell = re.sub(r"(?<=\d)[.,]0+$", "", self.text(column).lower())
        if cell and cell not in choices:
            raise self.refuse(column, f"one of {', '.join(choices)}")
        return choices.get(cell)

    def count(self, column: str) -> int | None:
        """Parse a whole number. A count has no three decimals, so 2,048 and 2.048 are both 2048."""
        cell = _without_spaces(self.text(column))
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", cell):
            if cell.endswith(f"{self.decimal_mark or '.'}000"):
                raise self.refuse(column, "clear: write it without separators or decimals")
            cell = re.sub("[.,]", "", cell)
        value = self._parse(column, cell)
        if value is not None and not value.is_integer():
            raise self.refuse(column, "a whole number")
        return None if value is None else int(value)

    def number(self, column: str) -> float | None:
        cell = _without_spaces(self.text(column))
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
            if self.decimal_mark is None:
                raise self.refuse(column, "clear: drop the separator, or add a decimal place")
            cell = cell if self.decimal_mark in cell else re.sub("[.,]", "", cell)
        return self._parse(column, cell)

    def _parse(self, column: str, cell: str) -> float | None:
        if "," in cell and "." in cell:
            cell = cell.replace(min(",.", key=cell.index), "")
        try:
            value = float(cell.replace(",", ".")) if cell else None
        except ValueError:
            value = math.nan
        if value is not None and not 1 / LARGEST <= value <= LARGEST:
            raise self.refuse(column, "a positive number up to 1e9")
        return value


def _without_spaces(cell: str) -> str:
    return re.sub(r"[\s'’]", "", cell)  # noqa: RUF001


def read_rows(path: Path, required: Collection[str]) -> list[CsvRow]:
    """Read the rows of a CSV file that must have the `required` columns."""
    delimiter, ((_, names), *body) = _records(path, required)
    header = list(map(_column_name, names))
    if missing := [name for name in required if name not in header]:
        raise UsageError(f"{path} has no column named {', '.join(missing)}")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]}")
    if not body:
        raise UsageError(f"{path} has a header and no rows")
    mark = _decimal_mark([cell for _, cells in body for cell in cells], delimiter)
    for line, cells in body:
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns: "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        if any("\n" in cell and cell.count(delimiter) >= len(header) - 1 for cell in cells):
            raise UsageError(f"{path}, line {line}: a quote is not closed, and swallows other rows")
    return [
        CsvRow(f"{path}, line {line}", dict(zip(header, cells, strict=False)), mark)
        for line, cells in body
    ]


def _records(path: Path, required: Collection[str]) -> tuple[str, list[tuple[int, list[str]]]]:
    """Return the delimiter, and the line number and cells of each row from the header on.

    The header is the line that names most of `required`. Whatever is above it is a title.
    """
    lines = io.StringIO(read_text(path)).readlines() or [""]
    header = max(lines[:100], key=lambda line: sum(n in _column_name(line) for n in required))
    titles = lines.index(header)
    try:
        delimiter = csv.Sniffer().sniff(header, delimiters=",;\t|").delimiter
        reader = csv.reader(lines[titles:], delimiter=delimiter, skipinitialspace=True)
        records = [(titles + reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error:
        raise UsageError(f"{path} is empty, or is no CSV file") from None
    return delimiter, records[:1] + [(line, cells) for line, cells in records[1:] if any(cells)]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """Infer the decimal mark from the numbers that cannot be groups of thousands."""
    clear = (re.fullmatch(r"\d+([.,])(?:\d{1,2}|\d{4,})|0([.,])\d+", cell) for cell in cells)
    marks = {match[1] or match[2] for match in clear if match}
    if len(marks) == 1:
        return marks.pop()
    return "." if delimiter == "," and not marks else None
