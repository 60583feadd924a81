"""Reading a table as a program or a spreadsheet saves it."""

from __future__ import annotations

import codecs
import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.util.errors import UsageError

EMPTY = {"", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null"}  # noqa: RUF001
LARGEST = 1e9


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its mark. Only names and notes can be in a Windows code page."""
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: save it as UTF-8 text (a workbook as CSV)")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


@dataclass(frozen=True)
class Row:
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
        """Nobody writes a count with three decimals, so 2,048 and 2.048 are both 2048."""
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


def read_rows(path: Path, required: Collection[str]) -> list[Row]:
    """The header is the row that names most of `required`. Whatever is above it is a title."""
    text = read_text(path)
    found = []
    for delimiter in ",;\t|":
        records = _records(text, delimiter)
        for place, (_, cells) in enumerate(records[:50]):
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            found.append((len(set(required) & set(names)), names, records[place + 1 :], delimiter))
    if not found:
        raise UsageError(f"{path} is empty, or is no CSV file")
    _, header, body, delimiter = max(found, key=lambda candidate: candidate[0])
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
        Row(f"{path}, line {line}", dict(zip(header, cells, strict=False)), mark)
        for line, cells in body
    ]


def _records(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    return [(line, cells) for line, cells in records if any(cells)]


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """Told by the numbers that cannot be read as groups of thousands."""
    clear = (re.fullmatch(r"\d+([.,])(?:\d{1,2}|\d{4,})|0([.,])\d+", cell) for cell in cells)
    marks = {match[1] or match[2] for match in clear if match}
    if len(marks) == 1:
        return marks.pop()
    return "." if delimiter == "," and not marks else None
