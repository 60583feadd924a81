"""Read the rows of a CSV or TSV file, as a program or a spreadsheet saves it."""

from __future__ import annotations

import csv
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_ext.util.errors import UsageError

csv.field_size_limit(sys.maxsize)  # the callers have limits of their own


def read_sheet(lines: Iterable[str], path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's first line number, and its cells under the names in the first row."""
    rows = _rows(iter(lines), path)
    header = [name.strip() for name in next(rows, (0, []))[1]]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]}: rename one")
    needed = max((at + 1 for at, name in enumerate(header) if name), default=0)
    for number, cells in rows:
        if len(cells) < needed or any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {number}: {len(cells)} cells under the {len(header)} columns "
                f"{', '.join(header):.200}: the first row must name the columns, and a cell that "
                "holds the separator or a line break needs quotes"
            )
        if [cell.strip("\ufeff ") for cell in cells] != header:  # `cat` repeats it
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _rows(lines: Iterator[str], path: Path) -> Iterator[tuple[int, list[str]]]:
    above, first = next((x for x in enumerate(lines) if x[1].strip(",;\t| \r\n")), (0, ""))
    usual = "\t" if ".tsv" in path.name.lower() else ","
    separator = max(f"{usual},;\t|", key=first.count)
    padded = f"{separator} " in first
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=separator, skipinitialspace=padded, strict=True
    )
    number = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}: a quoted cell does not end properly ({error}): a cell that "
            "begins with a quote must stand in quotes, with its own quotes doubled"
        ) from None
