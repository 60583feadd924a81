"""Read a CSV file as a program or a spreadsheet saves it."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_text
from megatron_ext.util.sheets import read_sheet

EMPTY = {"", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null"}  # noqa: RUF001
LARGEST = 1e9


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
    lines = read_text(path).replace("\N{NO-BREAK SPACE}", " ").splitlines(keepends=True)
    if not lines:
        raise UsageError(f"{path} is empty")
    # The header is the line that names most of `required`. Whatever is above it is a title.
    header = max(lines[:100], key=lambda line: sum(n in _column_name(line) for n in required))
    titles = lines.index(header)
    sheet = read_sheet(["\n"] * titles + [header.lower(), *lines[titles + 1 :]], path)
    rows = {line: {_column_name(k): x.strip() for k, x in cells.items()} for line, cells in sheet}
    if not rows:
        raise UsageError(f"{path} has no rows under a header")
    if missing := [name for name in required if name not in next(iter(rows.values()))]:
        raise UsageError(f"{path} has no column named {', '.join(missing)}")
    mark = _decimal_mark([cell for cells in rows.values() for cell in cells.values()], header)
    return [CsvRow(f"{path}, line {line}", cells, mark) for line, cells in rows.items()]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _decimal_mark(cells: list[str], header: str) -> str | None:
    """Infer the decimal mark from the numbers that cannot be groups of thousands."""
    clear = (re.fullmatch(r"\d+([.,])(?:\d{1,2}|\d{4,})|0([.,])\d+", cell) for cell in cells)
    marks = {match[1] or match[2] for match in clear if match}
    if len(marks) == 1:
        return marks.pop()
    return "." if "," in header and not marks else None
