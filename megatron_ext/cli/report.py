"""`sagpt report` writes an HTML page of training curves."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from megatron_ext.cli.output import printable


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "report",
        help="write an HTML page of training curves",
        description="Write one self-contained page with the curves, settings and restarts of "
        "these runs, side by side. They may still be training.",
    )
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="RUN", help="a run folder")
    add("--output", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    axes = ("step", "scored-tokens", "operations", "time")
    add("--x-axis", choices=axes, default="step", help="default: step; time is that of the steps")


def run(args: argparse.Namespace) -> None:
    from megatron_ext.report import write_report

    for warning in write_report(args.folders, args.output, args.x_axis):
        print(f"sagpt: warning: {printable(warning)}", file=sys.stderr)
    print(f"wrote {args.output}")
