"""`sagpt status` says how a run is doing."""

from __future__ import annotations

import argparse
from datetime import timedelta
from pathlib import Path

from megatron_ext.cli.output import (
    Cell,
    Figures,
    add_json_flag,
    format_cell,
    paragraphs,
    printable,
    report,
    table,
)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "status",
        help="say how a run is doing",
        description="Give a run's state, progress, last healthy checkpoint and recent events. "
        "This only reads the run's folder, from any host that sees it.",
    )
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run folder")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from megatron_ext.report.status import read_status

    report(lambda: read_status(args.folder), _describe, args.json)


def _describe(status: Figures) -> str:
    cells: dict[str, Cell] = {
        "state": "{state}: {reason}",
        "step": _step,
        "loss": "{loss:.4f}",
        "speed": _speed,
        "time left": lambda known: _duration(known["seconds_left"]),
        "last checkpoint": "{last_checkpoint[path]}",
        "last healthy": _healthy,
        "best": "{best_checkpoint[path]}, validation loss {best_checkpoint[valid_loss]:.4f}",
    }
    rows = [[name, text] for name, cell in cells.items() if (text := format_cell(cell, status))]
    events = [
        [
            printable(each["time"]),
            printable(each["event"]),
            format_cell("step {step}", each),
            printable(each["message"].partition("\n")[0]),
        ]
        for each in status["events"]
    ]
    return paragraphs(table(rows, left=2), table(events, left=4))


def _step(known: Figures) -> str:
    text = f"{known['step']}{format_cell(' of {last_step}', known)}"
    if known["state"] == "running" and "seconds_since_step" in known:
        text += f", {_duration(known['seconds_since_step'])} ago"
    return text


def _speed(known: Figures) -> str:
    pace = format_cell(", {seconds_per_step:.2f} s a step", known)
    return f"{known['tokens_per_second']:,.0f} tokens/s{pace}"


def _healthy(known: Figures) -> str:
    return format_cell("{last_healthy_checkpoint[path]}", known) or "none is known to be healthy"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
