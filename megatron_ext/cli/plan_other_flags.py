"""Accept, name or refuse the training flags that are no part of a `Run`.

The common ones are listed here, so that they need no torch. The trainer's own parser is asked about
any other. A test holds each listed flag to that parser.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence

from megatron_ext.cli.numbers import count
from megatron_ext.config.flags import Flags
from megatron_ext.config.run import Run
from megatron_ext.util.errors import UsageError

LAUNCHER_FLAGS = ("--script", "--max-crashes")
PASSED_ON = ("--prefix-from", "--fp8-format", "--lora-rank", "--lora-alpha", "--fp32")
# These bear on neither the memory nor the time of a step.
COSTLESS = (
    *LAUNCHER_FLAGS, "--run-dir", "--seed", "--corpus", "--data-path", "--train-data-path",
    "--valid-data-path", "--test-data-path", "--data-cache-path", "--split", "--mock-data",
    "--reweight", "--num-workers", "--tokenizer-type", "--tokenizer-model", "--vocab-file",
    "--merge-file", "--train-iters", "--train-samples", "--epochs", "--exit-interval",
    "--exit-duration-in-mins", "--exit-signal-handler", "--lr", "--min-lr", "--lr-decay-style",
    "--lr-decay-iters", "--lr-decay-samples", "--lr-warmup-fraction", "--lr-warmup-iters",
    "--lr-warmup-samples", "--lr-wsd-decay-iters", "--lr-wsd-decay-style", "--weight-decay",
    "--clip-grad", "--adam-beta1", "--adam-beta2", "--adam-eps", "--sgd-momentum",
    "--init-method-std", "--loss-scale", "--initial-loss-scale", "--min-loss-scale",
    "--loss-scale-window", "--hysteresis", "--loss-on-targets-only", "--save", "--save-interval",
    "--save-retain-interval", "--keep-checkpoints", "--no-save-optim", "--no-load-optim",
    "--finetune", "--eval-iters", "--eval-interval", "--eval-global-batch-size", "--log-interval",
    "--log-throughput", "--tensorboard-dir", "--tensorboard-log-interval", "--wandb-project",
    "--wandb-exp-name", "--wandb-entity", "--wandb-save-dir", "--distributed-backend",
    "--distributed-timeout-minutes", "--async-save", "--on-divergence", "--spike-patience",
    "--notify", "--draft-weight", "--valid-corpus",
)  # fmt: skip
# These do bear on them. Each group stands under what the figures assume in its place.
NOT_MODELLED = {
    "the figures are those of the prefix objective, with a uniform prefix, blocks of one token "
    "and no packed documents": (
        "--objective", "--prefix-length", "--block-size", "--causal-fraction", "--noise-density",
        "--mean-noise-span-length", "--denoisers", "--reset-attention-mask",
        "--reset-position-ids", "--eod-mask-loss", "--draft-labels",
    ),
    "the figures are those of a step at the full batch size": ("--rampup-batch-size",),
    "the figures are those of a step that logs no layer's norms": ("--log-layers-interval",),
    "the figures are those of training, without validation": ("--eval-micro-batch-size",),
    "the figures follow --recompute-granularity, one layer at a time": (
        "--recompute-num-layers", "--recompute-activations", "--distribute-saved-activations",
    ),
    "the figures are those of the overlap that the trainer has by default": (
        "--overlap-grad-reduce", "--overlap-param-gather", "--no-overlap-p2p-communication",
    ),
    "the shape is that of the flags, and --model reads a checkpoint's": (
        "--load", "--pretrained-checkpoint",
    ),
}  # fmt: skip
# With these a figure would mislead. Each group stands under the reason and the remedy.
REFUSED = {
    "it gives every stage the same number of layers, so drop the flag": (
        "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers",
        "--pipeline-model-parallel-layout", "--account-for-embedding-in-pipeline-split",
        "--account-for-loss-in-pipeline-split",
    ),
    "give the last size as --global-batch-size": ("--step-batch-size-schedule",),
    "give the file's batch, precision and ZeRO stage as flags": ("--deepspeed-config",),
}  # fmt: skip
UNKNOWN_EFFECT = "the figures are those of a run without it"

# Every other listed flag takes one value.
WITHOUT_A_VALUE = (
    "--mock-data", "--reweight", "--exit-signal-handler", "--loss-on-targets-only",
    "--no-save-optim", "--no-load-optim", "--finetune", "--log-throughput", "--async-save",
    "--reset-attention-mask", "--reset-position-ids", "--eod-mask-loss", "--recompute-activations",
    "--distribute-saved-activations", "--overlap-grad-reduce", "--overlap-param-gather",
    "--no-overlap-p2p-communication", "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split",
)  # fmt: skip
WITH_SEVERAL_VALUES = (
    "--corpus", "--data-path", "--train-data-path", "--valid-data-path", "--test-data-path",
    "--rampup-batch-size", "--valid-corpus",
)  # fmt: skip


def _by_flag(groups: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {flag: text for text, group in groups.items() for flag in group}


LISTED = (*COSTLESS, *_by_flag(NOT_MODELLED), *_by_flag(REFUSED))


def add_listed_flags(parser: argparse.ArgumentParser) -> None:
    """Add the listed flags. Their values stay text, which the trainer checks when it starts."""
    for flag in LISTED:
        if flag in WITHOUT_A_VALUE:
            parser.add_argument(flag, action="store_const", const=[], help=argparse.SUPPRESS)
        elif flag in WITH_SEVERAL_VALUES:
            parser.add_argument(flag, nargs="+", help=argparse.SUPPRESS)
        else:
            kind = count if flag.endswith("-batch-size") else str
            parser.add_argument(flag, type=kind, help=argparse.SUPPRESS)
    parser.set_defaults(objective=Run.objective)


def listed_words(flags: Flags) -> Iterator[str]:
    """Yield the listed flags that were given, with their values, for a job file to pass on."""
    for name, flag in flags.given.items():
        if flag in (*LISTED, *PASSED_ON):
            value = flags.values[name]
            yield flag
            yield from value if isinstance(value, list) else [] if value is True else [str(value)]


def judge_listed_flags(flags: Flags) -> dict[str, str]:
    """Return each given flag that is not modelled, with what the figures assume in its place."""
    refused, not_modelled = _by_flag(REFUSED), _by_flag(NOT_MODELLED)
    for flag in flags.given.values():
        if flag in refused:
            raise UsageError(f"the planner cannot model {flag}: {refused[flag]}")
    if flags.recompute_method == "block":
        raise UsageError(
            "the planner cannot model --recompute-method block, which lies between "
            "--recompute-granularity none and full: plan those two"
        )
    return {flag: not_modelled[flag] for flag in flags.given.values() if flag in not_modelled}


def judge_rare_flags(
    words: Sequence[str], engine: str, sharding: str
) -> tuple[dict[str, str], list[str]]:
    """Ask the trainer about flags that are not listed, which imports torch.

    Return those that are not modelled, and the words that the trainer does not know either.
    """
    from megatron_ext.training.flags.parser import full_parser
    from megatron_ext.training.flags.support import classify

    flags, mistakes, unknown = full_parser().read(words)
    not_modelled = {}
    for name, flag in flags.given.items():
        verdict = classify(name, engine, sharding)
        if verdict is None or verdict.kind == "honoured":
            not_modelled[flag] = UNKNOWN_EFFECT
        elif verdict.kind == "refused" and flags.values[name] != flags.defaults[name]:
            mistakes.append(f"{flag} is not supported: {verdict.reason}")
    if mistakes:
        raise UsageError("\n".join(mistakes))
    return not_modelled, unknown
