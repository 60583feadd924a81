"""Print a command's figures: as an aligned table for people, or as JSON for programs."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from megatron_ext.util.streams import STDERR, STDOUT, announce_start, redirected

Figures = dict[str, Any]
Cell = str | Callable[[Figures], str]  # a format string over a row's keys, or a function of it


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and nothing else, on standard output"
    )


def report(
    work: Callable[[], Figures], describe: Callable[[Figures], str], as_json: bool, doing: str = ""
) -> None:
    """Do the work, then print its figures. Whatever it prints itself goes to standard error."""
    if doing:
        announce_start(doing, sys.stderr if as_json else sys.stdout)
    with redirected(STDOUT, STDERR), contextlib.redirect_stdout(sys.stderr):
        figures = work()
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every rank has the same figures
        print(json.dumps(figures, indent=2) if as_json else describe(figures))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Align rows of text in columns: the first `left` to the left, and the rest to the right."""
    sides = ["left" if place < left else "right" for place in range(len(rows[0]) if rows else 0)]
    options: Any = {"disable_numparse": True, "preserve_whitespace": True}
    return tabulate(rows, tablefmt="plain", colalign=sides, **options)


def figure_table(columns: Mapping[str, Cell], rows: Sequence[Figures], left: int = 1) -> str:
    """Format `rows` under the headings of `columns`. A column with no figure at all is left out."""
    cells = {heading: [format_cell(cell, row) for row in rows] for heading, cell in columns.items()}
    kept = [[heading, *column] for heading, column in cells.items() if any(column)]
    return table(list(zip(*kept, strict=True)), left)


def format_cell(cell: Cell, row: Figures) -> str:
    """Format one cell. It is empty if a figure that it needs is missing or None."""
    known = {name: value for name, value in row.items() if value is not None}
    try:
        return printable(cell.format_map(known) if isinstance(cell, str) else cell(known))
    except KeyError:
        return ""


def printable(text: str) -> str:
    """Escape line breaks and terminal control codes, which a name in a user's file may hold."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
