"""`sagpt import` and `sagpt export` convert models from and to Hugging Face or stock Megatron."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.cli import convert_megatron
from megatron_ext.cli.output import Figures, add_json_flag, printable, report
from megatron_ext.util.errors import UsageError

HARMFUL_SHARE, HARMFUL_LOSS = 0.05, 0.02  # from which rounding gets a warning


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
            parser.add_argument(
                "--corpus",
                type=Path,
                metavar="DIR",
                help="on which to measure what the export loses (default: the run's own data)",
            )
        add_json_flag(parser)
        convert_megatron.add_flags(parser, name)
        parser.set_defaults(direction=name)


def run(args: argparse.Namespace) -> None:
    if convert_megatron.applies(args):
        if getattr(args, "dtype", "fp32") != "fp32":
            raise UsageError("--format megatron writes fp32: leave out --dtype")
        if getattr(args, "corpus", None):
            raise UsageError("--format megatron measures nothing: leave out --corpus")
        convert_megatron.run(args)
    else:
        doing = printable(f"converting {args.source} and comparing its logits with transformers'")
        report(lambda: _convert(args), _describe, args.json, doing)


def _convert(args: argparse.Namespace) -> Figures:
    from megatron_ext.convert import exporting, importing

    if args.direction == "import":
        return importing.import_model(args.source, args.output)
    from megatron_ext.inference.export_losses import export_losses

    run, dtype = Path(args.source), exporting.DTYPES[args.dtype]
    # A corpus that cannot be read is refused before anything is written.
    measured = export_losses(run, dtype, args.corpus) if args.corpus else {}
    figures = exporting.export_model(run, args.output, args.dtype)
    figures |= measured or export_losses(run, dtype, None)
    if harm := _harm_of_rounding(figures):
        fix = "export again without --dtype, and load the weights in fp32"
        print(f"sagpt: warning: rounding to {args.dtype} {harm}: {fix}", file=sys.stderr)
    return figures


def _harm_of_rounding(figures: Figures) -> str:
    harms, losses = [], figures.get("losses", {})
    if (share := figures.get("update_rounded_away", 0)) > HARMFUL_SHARE:
        harms.append(f"takes {share:.0%} of the fine-tune's update back to the starting weights")
    if "loss_rounded" in losses and losses["loss_rounded"] - losses["loss"] > HARMFUL_LOSS:
        harms.append("raises the loss from {loss:.3f} to {loss_rounded:.3f}".format(**losses))
    return " and ".join(harms)


def _describe(figures: Figures) -> str:
    return "\n".join(_sentences(figures))


def _sentences(figures: Figures) -> Iterator[str]:
    article = "with its" if figures["tokenizer"] else "without a"
    text = (
        "Wrote {output}: {parameters:,} parameters, {article} tokenizer. "
        "Its logits are within {largest_logit_difference:.1e} of the source's"
    ).format(**figures, article=article)
    if figures.get("dtype", "fp32") != "fp32":
        text += (
            ", with the weights of both rounded to {dtype}, and within "
            "{largest_unrounded_logit_difference:.1e} of the unrounded model's"
        ).format(**figures)
    yield f"{text}."
    if unused := figures.get("unused_weights"):
        names = unused[0] + (" and others" if len(unused) > 1 else "")
        yield f"Left out {len(unused)} tensors that config.json has no use for: {names}."
    if figures["draft_tokens"]:
        yield f"Its drafter, which proposes {figures['draft_tokens']} tokens, has come along."
    if figures.get("custom_generate"):
        yield "Load it with trust_remote_code=True, and transformers generates as `sagpt` does."
    if figures.get("block_size", 1) > 1:
        yield "It predicts a block at a time, so any other reader gives nonsense."
    if losses := figures.get("losses"):
        text = "On {target_tokens:,} targets of {data} its loss is {loss:.4f}"
        text += ", and {loss_rounded:.4f} once rounded." if "loss_rounded" in losses else "."
        yield text.format(**losses)
    if figures.get("has_prefix"):
        reader = "A reader that ignores the prefix and reads causally, as vLLM and llama.cpp do,"
        if losses:
            change = losses["loss_read_causally"] - losses["loss"]
            yield f"{reader} gets a loss of {losses['loss_read_causally']:.4f} ({change:+.4f})."
        else:
            yield f"{reader} may get a higher loss. It was not measured: {figures['not_measured']}."
