"""Handle stock Megatron's checkpoints for `sagpt import` and `sagpt export`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from megatron_ext.cli.output import Figures, report
from megatron_ext.util.errors import UsageError

SHAPE_FLAGS: dict[str, dict[str, Any]] = {
    "--vocab-size": {"type": int, "help": "without padding (default: as stored, or every row)"},
    "--num-attention-heads": {"type": int},
    "--max-position-embeddings": {"type": int},
    "--position-embedding-type": {"choices": ("learned_absolute", "rope", "none")},
    "--rotary-base": {"type": int},
    "--rotary-percent": {"type": float},
    "--rotary-interleaved": {"action": "store_true"},
    "--rotary-seq-len-interpolation-factor": {"type": int},
    "--use-rope-scaling": {"action": "store_true"},
    "--rope-scaling-factor": {"type": float},
    "--norm-epsilon": {"type": float, "dest": "layernorm_epsilon"},
    "--squared-relu": {"action": "store_true"},
    "--openai-gelu": {"action": "store_true", "help": "the tanh form, as in Megatron's fusion"},
}


def add_flags(parser: argparse.ArgumentParser, direction: str) -> None:
    if direction == "export":
        formats = ("huggingface", "megatron")
        parser.add_argument(
            "--format", choices=formats, default=formats[0], help="default: huggingface"
        )
        return
    group = parser.add_argument_group("a Megatron checkpoint, where it does not store these")
    group.add_argument("--tokenizer", type=Path, metavar="PATH", help="a folder, file or name")
    for flag, options in SHAPE_FLAGS.items():
        number: dict[str, Any] = {"metavar": "N"} if "type" in options else {}
        group.add_argument(flag, default=None, **options, **number)


def applies(args: argparse.Namespace) -> bool:
    """Tell whether the command is for Megatron's format."""
    if args.direction == "export":
        return args.format == "megatron"
    from megatron_ext.checkpoint.folders import holds_megatron

    found = holds_megatron(Path(args.source))
    if not found and (args.tokenizer or _given(args)):
        raise UsageError(
            f"{args.source} is no folder with a Megatron checkpoint, and only those take "
            "--tokenizer and the flags of a shape"
        )
    return found


def run(args: argparse.Namespace) -> None:
    report(lambda: _convert(args), _describe, args.json)


def _convert(args: argparse.Namespace) -> Figures:
    from megatron_ext.convert.megatron import export_megatron, import_megatron

    if args.direction == "export":
        return export_megatron(Path(args.source), args.output)
    return import_megatron(Path(args.source), args.output, _given(args), args.tokenizer)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    names = (how.get("dest", flag[2:].replace("-", "_")) for flag, how in SHAPE_FLAGS.items())
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _describe(figures: Figures) -> str:
    tokenizer = "with its tokenizer" if figures["tokenizer"] else "without a tokenizer"
    text = "Wrote {output}: {parameters:,} parameters, vocabulary {vocab_size}, ".format(**figures)
    lines = [f"{text}{tokenizer}."]
    if assumed := figures.get("assumed"):
        lines.append(f"It stores no arguments, so these are assumed: {', '.join(assumed)}.")
    if flags := figures.get("megatron_flags"):
        lines.append(f"Give Megatron --pretrained-checkpoint {figures['output']} {' '.join(flags)}")
    return "\n".join(lines)
