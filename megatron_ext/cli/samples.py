"""`sagpt samples` shows the documents and the text behind one step of a run."""

from __future__ import annotations

import argparse
from pathlib import Path

from megatron_ext.cli.numbers import count
from megatron_ext.cli.output import Figures, add_json_flag, paragraphs, printable, report


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "samples",
        help="show the text behind a step of a run",
        description="Show each row of a step. A corpus's documents are numbered from 0.",
    )
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--step", type=count, required=True, metavar="N")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    def find() -> Figures:
        from megatron_ext.patches import quiet_import

        quiet_import.apply_to_training()
        from megatron_ext.data.tracing import trace

        return {"step": args.step, "samples": trace(args.folder, args.step)}

    report(find, _describe, args.json)


def _describe(figures: Figures) -> str:
    return paragraphs(*map(_row, figures["samples"]))


def _row(row: Figures) -> str:
    documents = ", ".join(map(str, row["documents"]))
    head = printable(f"sample {row['index']:,}: {row['corpus']}, documents {documents}")
    text = " ".join(map(str, row["token_ids"])) if row["text"] is None else row["text"]
    return "\n".join([head, *(f"  {printable(line)}" for line in text.split("\n"))])
