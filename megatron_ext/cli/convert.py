"""`sagpt import` and `sagpt export` convert models from and to Hugging Face or stock Megatron."""

from __future__ import annotations

import argparse
from pathlib import Path

from megatron_ext.cli import convert_megatron
from megatron_ext.cli.output import Figures, add_json_flag, report
from megatron_ext.util.errors import UsageError


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    for name, source, summary in (
        ("import", "NAME_OR_DIR", "bring in a model from Hugging Face or stock Megatron"),
        ("export", "RUN", "write a model that transformers or stock Megatron loads"),
    ):
        parser = subparsers.add_parser(name, help=summary)
        parser.add_argument("source", metavar=source)
        parser.add_argument(
            "--output", type=Path, required=True, metavar="DIR", help="a new folder"
        )
        if name == "export":
            parser.add_argument(
                "--dtype",
                choices=("fp32", "bf16", "fp16"),
                default="fp32",
                help="of the weights written (default: fp32)",
            )
        add_json_flag(parser)
        convert_megatron.add_flags(parser, name)
        parser.set_defaults(direction=name)


def run(args: argparse.Namespace) -> None:
    if convert_megatron.applies(args):
        if getattr(args, "dtype", "fp32") != "fp32":
            raise UsageError("--format megatron writes fp32: leave out --dtype")
        convert_megatron.run(args)
    else:
        report(lambda: _convert(args), _describe, args.json)


def _convert(args: argparse.Namespace) -> Figures:
    from megatron_ext.convert import exporting, importing

    if args.direction == "import":
        return importing.import_model(args.source, args.output)
    return exporting.export_model(Path(args.source), args.output, args.dtype)


def _describe(figures: Figures) -> str:
    article = "with its" if figures["tokenizer"] else "without a"
    text = (
        "Wrote {output}: {parameters:,} parameters, {article} tokenizer. "
        "Its logits are within {largest_logit_difference:.1e} of the source's"
    ).format(**figures, article=article)
    if figures.get("dtype", "fp32") != "fp32":
        text += f", with the weights of both rounded to {figures['dtype']}"
    if unused := figures.get("unused_weights"):
        text += f".\nLeft out {len(unused)} tensors that config.json has no use for: {unused[0]}"
        if len(unused) > 1:
            text += " and others"
    return text + "."
