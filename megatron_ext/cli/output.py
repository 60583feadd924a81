"""How commands print figures: an aligned table for people, JSON for programs."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from megatron_ext.util.streams import STDERR, STDOUT, redirected

Figures = dict[str, Any]


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and nothing else, on standard output"
    )


def report(work: Callable[[], Figures], describe: Callable[[Figures], str], as_json: bool) -> None:
    """Do the work, then print its figures. Whatever it prints itself goes to standard error."""
    with redirected(STDOUT, STDERR), contextlib.redirect_stdout(sys.stderr):
        figures = work()
    if os.environ.get("RANK", "0") == "0":  # under torchrun, every rank has the same figures
        print(json.dumps(figures, indent=2) if as_json else describe(figures))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if place < left else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
