"""`sagpt eval` measures loss and perplexity, with the prefix read both ways and causally."""

from __future__ import annotations

import argparse
from pathlib import Path

from megatron_ext.cli.loading import add_model_flags, load
from megatron_ext.cli.output import (
    Cell,
    Figures,
    add_json_flag,
    figure_table,
    paragraphs,
    printable,
    report,
    table,
)
from megatron_ext.util.errors import UsageError

_READINGS = {"prefix": "both ways", "causal": "causally"}
_COMPARED = {
    "as_trained": "loss, each read as trained",
    "prefix": "loss, both ways",
    "causal": "loss, causally",
    "exact_match": "exact match",
}
_FEWEST_DOCUMENTS = 10  # for a standard error to mean much
_COMMON = ("objective", "target_tokens", "pairs_left_out")  # to all runs


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "eval",
        help="measure a model's loss on a corpus",
        description="Score one or several models on the same targets.",
    )
    add_model_flags(parser, nargs="*")
    add = parser.add_argument
    add(
        "--corpus",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="all of each (default: the run's validation data)",
    )
    add("--prefix-length", metavar="uniform|none|N", help="default: as trained, or else uniform")
    add("--seq-length", type=int, metavar="N", help="default: as trained")
    add("--batch-size", type=int, default=8, metavar="N", help="default: 8")
    add("--max-tokens", type=int, metavar="N", help="read only the first N tokens of each corpus")
    add("--seed", type=int, default=0, help="of the prefixes (default: 0)")
    add("--generate", action="store_true", help="also answer the pairs: exact match, and chrF")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    # In `--corpus DIR RUN`, argparse takes the run for one more corpus.
    if not args.folder and len(args.corpus) > 1:
        args.folder = [str(args.corpus.pop())]
    if not args.folder:
        raise UsageError("name the RUN to evaluate: sagpt eval RUN... [--corpus DIR...]")
    doing = printable(f"reading and scoring {', '.join(args.folder)}")
    report(lambda: _evaluate(args), _describe, args.json, doing)


def _evaluate(args: argparse.Namespace) -> Figures:
    from megatron_ext.inference.comparison import compare
    from megatron_ext.objectives.prefix import parse_prefix_length

    if args.max_tokens is not None and args.max_tokens < 2:
        raise UsageError(f"--max-tokens must be at least 2, not {args.max_tokens}")
    results = compare(
        args.folder,
        lambda folder: load(args, folder),
        args.corpus,
        seq_length=args.seq_length,
        max_tokens=args.max_tokens,
        generates=args.generate,
        batch_size=args.batch_size,
        prefix_length=args.prefix_length and parse_prefix_length(args.prefix_length),
        seed=args.seed,
    )
    if len(results) == 1:
        return results[0]
    common = {key: results[0][key] for key in _COMMON if key in results[0]}
    named = zip(args.folder, results, strict=True)
    return common | {"runs": [{"run": name} | result for name, result in named]}


def _describe(figures: Figures) -> str:
    head = f"{figures['target_tokens']:,} targets; {figures['objective']}"
    if left_out := figures.get("pairs_left_out"):
        head += f"; {left_out:,} pairs are longer than a row and left out"
    runs = figures.get("runs", [figures])
    if "runs" in figures or "corpora" in figures:
        return paragraphs(
            head, _comparison(runs), _answers(runs), _differences(runs), *map(_drafts, runs)
        )
    rows = [["prefix read", "loss", "perplexity"]]
    for name, label in _READINGS.items():
        rows.append([label, f"{figures[name]['loss']:.4f}", f"{figures[name]['perplexity']:.2f}"])
    return paragraphs(head, table(rows), _answers(runs), _drafts(figures))


def _answers(runs: list[Figures]) -> str:
    rows = [each for each in runs if "answers" in each]
    columns = {"run": "{run}", "answers": "{answers:,}", "exact match": "{exact_match:.1%}"}
    return figure_table(columns | {"chrF": "{chrf:.1f}"}, rows)


def _differences(runs: list[Figures]) -> str:
    rows = []
    for each in runs[1:]:
        found = each["difference"]
        found = found | {"as_trained": found | {"mean": found["loss"]}}
        named = ((label, found[name]) for name, label in _COMPARED.items() if name in found)
        rows += [figures | {"run": each["run"], "figure": label} for label, figures in named]
    columns: dict[str, Cell] = {
        "run": "{run}",
        f"against {printable(runs[0].get('run', ''))}": "{figure}",
        "difference": "{mean:+.4f}",
        "standard error": "{standard_error:.4f}",
        "documents": "{documents:,}",
        "verdict": _verdict,
    }
    return figure_table(columns, rows, left=2)


def _verdict(row: Figures) -> str:
    if row["documents"] < _FEWEST_DOCUMENTS:
        return f"needs {_FEWEST_DOCUMENTS} documents"
    if abs(row["mean"]) <= 2 * row["standard_error"]:
        return "may be chance"
    return "better" if (row["mean"] < 0) == row["figure"].startswith("loss") else "worse"


def _drafts(run: Figures) -> str:
    if "drafts" not in run:
        return ""
    columns = {"draft": "{depth}", "loss": "{loss:.4f}", "accepted": "{acceptance:.1%}"}
    who = printable(run.get("run", "The model"))
    ending = f"{who} would write about {run['tokens_per_pass']:.2f} tokens a pass of such text."
    return paragraphs(figure_table(columns, run["drafts"]), ending)


def _comparison(runs: list[Figures]) -> str:
    rows = [["run", "corpus", "targets", *(f"loss, {label}" for label in _READINGS.values())]]
    for each in runs:
        for corpus, part in [*each.get("corpora", {}).items(), ("all", each)]:
            losses = (f"{part[name]['loss']:.4f}" for name in _READINGS)
            names = map(printable, (each.get("run", ""), corpus))
            rows.append([*names, f"{part['target_tokens']:,}", *losses])
    is_shown = [len(runs) > 1, "corpora" in runs[0], True, True, True]
    shown = [[cell for cell, keep in zip(row, is_shown, strict=True) if keep] for row in rows]
    return table(shown, left=sum(is_shown[:2]))
