"""Parsing the trainer's command line: Megatron's flags and ours."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.training.arguments import add_megatron_arguments

from megatron_ext.config.flag_table import OWN_FLAGS, add_flags
from megatron_ext.config.flags import FlagParser, Flags
from megatron_ext.config.kernels import kernel_names
from megatron_ext.models.architecture import architectures
from megatron_ext.objectives.base import add_objective_flags
from megatron_ext.optimizers.base import optimizer_kinds
from megatron_ext.util.errors import did_you_mean

DESCRIPTION = """Train a semi-autoregressive GPT. Megatron's own flags, such as --train-iters, --lr,
--fp16 and --tensor-model-parallel-size, keep their meaning and win over a preset."""


def parse_flags(argv: Sequence[str]) -> tuple[Flags, list[str]]:
    """Return the flags that could be read, and a message for each that could not."""
    parser = full_parser()
    if {"-h", "--help", "--help-all"} & set(argv):
        (parser if "--help-all" in argv else own_parser()).print_help()
        raise SystemExit(0)
    flags, mistakes, unknown = parser.read(argv)
    for word in [word for word in unknown if word.startswith("--")] or unknown[:1]:
        hint = did_you_mean(word.partition("=")[0], parser._option_string_actions)
        mistakes.append(f"unknown flag {word}{hint}")
    return flags, mistakes


@functools.cache
def full_parser() -> Any:
    """Return the parser of this package's flags and all of Megatron's."""
    parser = add_megatron_arguments(own_parser())
    optimizer = parser._option_string_actions["--optimizer"]
    optimizer.choices = sorted({*optimizer.choices, *optimizer_kinds()})
    return parser


def own_parser() -> FlagParser:
    """Return the parser of this package's flags alone, which `--help` lists."""
    parser = FlagParser("pretrain_sagpt.py", "%(prog)s [flags]", DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--help-all", action="store_true", help="also list Megatron's flags")
    add(
        "--corpus",
        nargs="+",
        metavar="DIR",
        help="from `sagpt prepare`, or a mixture such as 0.7 A 0.3 B (default: built in)",
    )
    add("--valid-corpus", nargs="+", metavar="DIR", help="validate on these, and not on a --split")
    add("--run-dir", type=Path, metavar="DIR", help="resumed if used again (default: runs/PRESET)")
    members = {"--architecture": architectures(), "--attention-kernel": ("auto", *kernel_names())}
    add_flags(parser, OWN_FLAGS, members)
    for architecture in architectures().values():
        architecture.add_flags(parser)
    add_objective_flags(parser)
    for kind in optimizer_kinds().values():
        kind.add_flags(parser)
    add("--reweight", action="store_true", help="let a resume change the corpora and weights")
    add("--epochs", type=float, metavar="N", help="passes over the data, in place of --train-iters")
    add("--deepspeed-config", type=Path, metavar="FILE", help="the rest of DeepSpeed's settings")
    add(
        "--keep-checkpoints",
        type=int,
        metavar="N",
        help="delete all but the last N, the best, and the multiples of --save-retain-interval",
    )
    add(
        "--on-divergence",
        choices=("stop", "rollback", "continue"),
        default="stop",
        help="what to do when the loss blows up and does not recover (default: stop)",
    )
    add(
        "--spike-patience",
        type=int,
        default=20,
        metavar="STEPS",
        help="how long a spike may last before it counts as a divergence (default: 20)",
    )
    add(
        "--log-layers-interval",
        type=int,
        metavar="STEPS",
        help="how often to log each layer's gradient, weight and activation norms, or 0 for never "
        "(default: 100, and 10 in a run of up to 2000 steps)",
    )
    add("--notify", metavar="COMMAND", help="run on each event, with its JSON on standard input")
    add("--loss-on-targets-only", action="store_true", help="always on")
    return parser
