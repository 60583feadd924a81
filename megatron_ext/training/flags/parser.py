"""Parsing the command line: Megatron's flags and ours."""

from __future__ import annotations

import argparse
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from megatron.training.arguments import add_megatron_arguments

from megatron_ext.config.gradients import FP32_SUMS_FROM
from megatron_ext.config.layout import SHARDINGS
from megatron_ext.config.old_flags import translate
from megatron_ext.config.presets import PRESETS
from megatron_ext.models.architecture import architectures
from megatron_ext.objectives.base import add_objective_flags
from megatron_ext.objectives.custom import Custom
from megatron_ext.ops.kernels import KERNEL_NAMES
from megatron_ext.optimizers.base import optimizer_kinds
from megatron_ext.training.tuning.fast_paths import FAST_PATHS
from megatron_ext.util.errors import UsageError, did_you_mean

DESCRIPTION = """Train a semi-autoregressive GPT. Megatron's own flags, such as --train-iters, --lr,
--fp16 and --tensor-model-parallel-size, keep their meaning and win over a preset."""


@dataclass(frozen=True)
class Flags:
    """The value of every flag, as an attribute under Megatron's name, and which ones were given."""

    values: Mapping[str, Any]
    given: Mapping[str, str]  # from the stored name to the flag as typed
    repeated: tuple[str, ...] = ()  # given twice, with different values
    notes: tuple[str, ...] = ()  # on old flags that were translated
    own_objective: Custom | None = None  # from `main`

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["values"][name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def precision(self) -> str:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    def chosen(self, *names: str) -> dict[str, Any]:
        """The values of those of `names` that the user gave."""
        return {name: self.values[name] for name in names if name in self.given}

    def typed(self) -> dict[str, str]:
        values = {flag: self.values[name] for name, flag in self.given.items()}
        words = {flag: each if isinstance(each, list) else [each] for flag, each in values.items()}
        return {flag: " ".join(map(str, each)) for flag, each in words.items()}

    def filled(self, defaults: Mapping[str, Any], decided: Mapping[str, Any]) -> Flags:
        """A copy, where `defaults` yield to the flags that were given, and `decided` do not."""
        values = {**self.values, **defaults, **self.chosen(*defaults), **decided}
        return replace(self, values=MappingProxyType(values))

    def without(self, *names: str) -> Flags:
        """A copy, as if these had not been given."""
        defaults = {name: full_parser().get_default(name) for name in names}
        given = {name: flag for name, flag in self.given.items() if name not in names}
        return replace(self.filled({}, defaults), given=given)

    def namespace(self) -> argparse.Namespace:
        """A copy for Megatron's functions, which change theirs."""
        return argparse.Namespace(**copy.deepcopy(dict(self.values)))


class _Parser(argparse.ArgumentParser):
    """Collects what is wrong with the values, where argparse stops at the first."""

    mistakes: list[str]
    seen: dict[str, list[Any]]

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
        try:
            value = super()._get_values(action, words)
        except argparse.ArgumentError as error:
            self.mistakes.append(str(error))
            return argparse.SUPPRESS
        self.seen.setdefault(action.dest, []).append(value)
        return value


def parse_flags(argv: Sequence[str]) -> tuple[Flags, list[str]]:
    """The flags that could be read, and a message for each that could not."""
    parser = full_parser()
    if {"-h", "--help", "--help-all"} & set(argv):
        (parser if "--help-all" in argv else own_parser()).print_help()
        raise SystemExit(0)
    argv, notes, parser.mistakes = translate(argv)
    parser.seen = {}
    parsed, unknown = parser.parse_known_args(argv)
    actions = parser._option_string_actions
    for word in [word for word in unknown if word.startswith("--")] or unknown[:1]:
        parser.mistakes.append(
            f"unknown flag {word}{did_you_mean(word.partition('=')[0], actions)}"
        )
    typed = [flag for word in argv if (flag := word.partition("=")[0]) in actions]
    given = {actions[flag].dest: flag for flag in typed if actions[flag].dest in parser.seen}
    repeated = tuple(name for name in given if parser.seen[name][0] != parser.seen[name][-1])
    values = MappingProxyType(vars(parsed))
    return Flags(values, MappingProxyType(given), repeated, tuple(notes)), parser.mistakes


@functools.cache
def full_parser() -> Any:
    parser = add_megatron_arguments(own_parser())
    optimizer = parser._option_string_actions["--optimizer"]
    optimizer.choices = sorted({*optimizer.choices, *optimizer_kinds()})
    return parser


def own_parser() -> argparse.ArgumentParser:
    parser = _Parser("pretrain_sagpt.py", "%(prog)s [flags]", DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--help-all", action="store_true", help="also list Megatron's flags")
    add("--preset", choices=PRESETS, metavar="NAME", help=f"{', '.join(PRESETS)} (default: tiny)")
    add(
        "--corpus",
        nargs="+",
        metavar="DIR",
        help="from `sagpt prepare`, or a mixture such as 0.7 A 0.3 B (default: built in)",
    )
    add("--reweight", action="store_true", help="let a resume change the corpora and weights")
    add("--epochs", type=float, metavar="N", help="passes over the data, in place of --train-iters")
    add("--run-dir", type=Path, metavar="DIR", help="resumed if used again (default: runs/PRESET)")
    add("--architecture", choices=architectures(), default="decoder", help="default: decoder")
    add_objective_flags(parser)
    for kind in optimizer_kinds().values():
        kind.add_flags(parser)
    add("--sharding", choices=SHARDINGS, default="optimizer", help="default: optimizer")
    add("--engine", choices=("megatron", "deepspeed"), default="megatron", help="default: megatron")
    add("--deepspeed-config", type=Path, metavar="FILE", help="the rest of DeepSpeed's settings")
    add("--attention-kernel", choices=KERNEL_NAMES, default="auto", help="default: auto")
    add(
        "--fast-paths",
        nargs="+",
        choices=("auto", "all", "none", *FAST_PATHS),
        default=["auto"],
        metavar="NAME",
        help=f"auto (all that a GPU can run), all, none, or some of: {', '.join(FAST_PATHS)}",
    )
    add(
        "--keep-checkpoints",
        type=int,
        metavar="N",
        help="delete all but the last N and the multiples of --save-retain-interval",
    )
    add(
        "--no-accumulate-allreduce-grads-in-fp32",
        dest="accumulate_allreduce_grads_in_fp32",
        action="store_false",
        default=False,
        help=f"with --fp16, sum gradients in fp16 even over {FP32_SUMS_FROM} micro-batches or more",
    )
    add("--loss-on-targets-only", action="store_true", help="always on")
    return parser
