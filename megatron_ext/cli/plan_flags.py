"""Declare and read the training flags of `sagpt plan`, from the trainer's table of flags."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from megatron_ext.cli import plan_other_flags
from megatron_ext.cli.numbers import count
from megatron_ext.config.architectures import BUILT_IN_ARCHITECTURES, find_architecture
from megatron_ext.config.describe import choose_sharding
from megatron_ext.config.flag_table import MEGATRON_FLAGS, OWN_FLAGS, SHAPE_FLAGS
from megatron_ext.config.flags import FlagParser, Flags
from megatron_ext.config.kernels import BUILT_IN_KERNELS
from megatron_ext.config.optimizers import BUILT_IN_OPTIMIZERS, find_optimizer
from megatron_ext.config.run import RECOMPUTATIONS
from megatron_ext.util.errors import UsageError, did_you_mean

TABLE = {**OWN_FLAGS, **SHAPE_FLAGS, **MEGATRON_FLAGS}
LAUNCHER_FLAGS = ("--script", "--max-crashes")
# No plan chooses these, so a job file gets them as they were given.
PASSED_ON = (*LAUNCHER_FLAGS, "--prefix-from", "--fp8-format", "--lora-rank", "--lora-alpha")
LARGEST = 10**9  # a rotary base runs into the millions


class CommandLine(NamedTuple):
    """This holds one question's flags, and what becomes of those that are no part of a `Run`."""

    flags: Flags
    passed_on: list[str]  # to a job file, as they were given
    not_modelled: dict[str, str]  # from a flag to what the figures assume in its place


class MemberNames(tuple[str, ...]):
    """These choices list a seam's built-in members, and let other names be looked up later."""

    def __contains__(self, name: object) -> bool:
        return True


def _whole(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= LARGEST):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {LARGEST}")
    return int(text)


def _above_zero(text: str) -> float:
    if not 0 < float(text) <= LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {LARGEST}")
    return float(text)


# Where the planner's options differ from the table's.
OVERRIDES: dict[str, dict[str, Any]] = {
    "--preset": {"choices": None, "help": "the model's shape, batch and token budget"},
    "--architecture": {"choices": MemberNames(BUILT_IN_ARCHITECTURES)},
    "--optimizer": {"choices": MemberNames(BUILT_IN_OPTIMIZERS), "help": "default: adam"},
    "--attention-kernel": {"choices": MemberNames(("auto", *BUILT_IN_KERNELS))},
    "--sharding": {"help": None},
    "--recompute-granularity": {"choices": RECOMPUTATIONS},
    "--rotary-base": {"type": _whole},
}


def add_training_flags(
    parser: argparse.ArgumentParser, left_out: Collection[str], several: Collection[str]
) -> None:
    """Add the table's flags, and those of the built-in members. `several` take many values."""
    group: Any = parser.add_argument_group(
        "the trainer's flags that describe a run; its other flags are accepted too"
    )
    for flag in TABLE:
        if flag not in left_out:
            options = _options(flag)
            if flag in several:
                options["nargs"] = "+"
            group.add_argument(flag, **options)
    for facts in (*BUILT_IN_OPTIMIZERS.values(), *BUILT_IN_ARCHITECTURES.values()):
        facts.add_flags(group)


def _options(flag: str) -> dict[str, Any]:
    """Return the table's options for a flag, with a type that also checks the value's range."""
    options = dict(TABLE[flag])
    if options.get("type") is int:
        options |= {"type": count, "metavar": "N"}
    elif options.get("type") is float:
        options |= {"type": _above_zero if flag in SHAPE_FLAGS else float, "metavar": "X"}
    return options | OVERRIDES.get(flag, {})


def read_question(declared: argparse.ArgumentParser, words: Sequence[str]) -> CommandLine:
    """Parse the words of a question, which may hold any flag of a training command line."""
    if {"-h", "--help"} & set(words):
        declared.print_help()
        raise SystemExit(0)
    parser = FlagParser(declared.prog, parents=[declared], add_help=False, allow_abbrev=False)
    left_out = [flag for flag in TABLE if flag not in declared._option_string_actions]
    for flag in left_out:
        parser.add_argument(flag, **_options(flag))
    for flag in LAUNCHER_FLAGS:
        parser.add_argument(flag)
    parser.set_defaults(**plan_other_flags.DEFAULTS)
    _add_members_flags(parser, words)
    flags, mistakes, unknown = parser.read(words)
    for flag in flags.given.values():
        if flag in left_out:
            mistakes.append(f"`{parser.prog}` does not take {flag}, which it chooses itself")
    if mistakes := mistakes or list(_contradictions(flags)):
        raise UsageError("\n".join(mistakes))
    if "--deepspeed" in words and flags.pipeline_model_parallel_size > 1:
        flags = flags.without("engine")  # as in the trainer, a pipeline runs under Megatron's

    typed, not_modelled = flags.typed(), dict[str, str]()
    passed_on = [x for flag in PASSED_ON if flag in typed for x in (flag, typed[flag])]
    passed_on += ["--fp32"] * bool(flags.fp32 and flags.lora_rank) + unknown
    if unknown and unknown[0].startswith("--"):
        flags, not_modelled, unknown = plan_other_flags.with_other_flags(flags, unknown)
    if unknown:
        hint = did_you_mean(unknown[0].partition("=")[0], parser._option_string_actions)
        raise UsageError(f"`{parser.prog}` does not take {unknown[0]}{hint}")
    return CommandLine(flags, passed_on, not_modelled)


def _add_members_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Add the flags of the chosen optimizer and architecture, where they are not built in."""
    first_look = FlagParser(add_help=False, allow_abbrev=False)
    for flag in ("--optimizer", "--architecture"):
        first_look.add_argument(flag, **TABLE[flag])
    chosen = first_look.read(words)[0]
    if chosen.optimizer not in BUILT_IN_OPTIMIZERS:
        find_optimizer(chosen.optimizer).add_flags(parser)
    if chosen.architecture not in BUILT_IN_ARCHITECTURES:
        find_architecture(chosen.architecture).add_flags(parser)


def _contradictions(flags: Flags) -> Iterator[str]:
    """Yield a message for each pair of flags that the trainer would not take together."""
    if flags.fp16 + flags.bf16 + flags.fp32 > 1:
        yield "choose one of --fp16, --bf16 and --fp32"
    if flags.recompute_method == "block":
        yield (
            "the planner cannot model --recompute-method block, which lies between "
            "--recompute-granularity none and full: plan those two"
        )
    sharding = choose_sharding(flags)
    if (flags.use_megatron_fsdp and sharding != "full") or (
        flags.use_distributed_optimizer and sharding == "none"
    ):
        yield f"--sharding {sharding} contradicts Megatron's sharding flag"
    for name, facts in BUILT_IN_OPTIMIZERS.items():
        defaults = facts.default_options()
        for option, value in flags.chosen(*defaults).items():
            if value != defaults[option] and flags.optimizer != name and not flags.model:
                yield f"{flags.given[option]} needs --optimizer {name}"
