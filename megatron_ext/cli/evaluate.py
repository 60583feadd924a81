"""`sagpt eval`: loss and perplexity, with the prefix read both ways and causally."""

from __future__ import annotations

import argparse
from pathlib import Path

from megatron_ext.cli.loading import add_model_flags, load
from megatron_ext.cli.output import Figures, add_json_flag, report, table
from megatron_ext.util.errors import UsageError


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("eval", help="measure a model's loss on a corpus")
    add_model_flags(parser)
    add = parser.add_argument
    add("--corpus", type=Path, metavar="DIR", help="all of it (default: the run's validation data)")
    add("--prefix-length", metavar="uniform|none|N", help="default: as trained, or else uniform")
    add("--seq-length", type=int, metavar="N", help="default: as trained")
    add("--batch-size", "--micro-batch-size", type=int, default=8, metavar="N", help="default: 8")
    add("--max-tokens", type=int, metavar="N", help="read only the first N tokens")
    add("--seed", type=int, default=0, help="of the prefixes (default: 0)")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    report(lambda: _evaluate(args), _describe, args.json)


def _evaluate(args: argparse.Namespace) -> Figures:
    from megatron_ext.inference.evaluation import evaluate
    from megatron_ext.inference.held_out import held_out_tokens, trained_length
    from megatron_ext.objectives.prefix import parse_prefix_length

    if args.max_tokens is not None and args.max_tokens < 2:
        raise UsageError(f"--max-tokens must be at least 2, not {args.max_tokens}")
    tokens = held_out_tokens(Path(args.folder), args.corpus, args.max_tokens)
    return evaluate(
        load(args),
        tokens,
        seq_length=trained_length(args.folder) if args.seq_length is None else args.seq_length,
        batch_size=args.batch_size,
        prefix_length=args.prefix_length and parse_prefix_length(args.prefix_length),
        seed=args.seed,
    )


def _describe(figures: Figures) -> str:
    rows = [["prefix read", "loss", "perplexity"]]
    for name, label in (("prefix", "both ways"), ("causal", "causally")):
        rows.append([label, f"{figures[name]['loss']:.4f}", f"{figures[name]['perplexity']:.2f}"])
    return f"{figures['target_tokens']:,} targets; {figures['objective']}\n\n{table(rows)}"
