"""Translating flags of older Megatron releases and of Megatron-DeepSpeed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Flags without a value, and what stands for each here.
SWITCHES = {
    "--checkpoint-activations": "--recompute-granularity full",
    "--deepspeed": "--engine deepspeed",
    "--deepspeed-activation-checkpointing": "",
    "--no-pipeline-parallel": "",
    "--no-query-key-layer-scaling": "",
    "--no-async-tensor-model-parallel-allreduce": "",
    "--log-batch-size-to-tensorboard": "",
    "--log-learning-rate-to-tensorboard": "",
}
RENAMED = {
    "--activations-checkpoint-method": "--recompute-method",
    "--activations-checkpoint-num-layers": "--recompute-num-layers",
    "--checkpoint-num-layers": "--recompute-num-layers",
    "--batch-size": "--micro-batch-size",
    "--model-parallel-size": "--tensor-model-parallel-size",
    "--warmup": "--lr-warmup-fraction",
    "--num-key-value-heads": "--group-query-attention --num-query-groups",
    "--deepspeed_config": "--deepspeed-config",
}
BY_VALUE = {
    "--data-impl": {"mmap": "", "infer": ""},
    "--DDP-impl": {"local": "", "torch": ""},
    "--zero-stage": {
        "0": "--sharding none",
        "1": "--sharding optimizer",
        "2": "--sharding optimizer",
        "3": "--sharding full",
    },
}


class Translation(NamedTuple):
    argv: list[str]
    notes: list[str]
    mistakes: list[str]


def translate(argv: Sequence[str]) -> Translation:
    """Put the current flags in the place of old ones, with a note for each."""
    result, words = Translation([], [], []), iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if word in SWITCHES:
            old, new = word, SWITCHES[word].split()
        elif flag in RENAMED or flag in BY_VALUE:
            value = value if equals else next(words, "")
            old, new = f"{flag} {value}", _with_value(flag, value, result.mistakes)
        else:
            result.argv.append(word)
            continue
        result.argv.extend(new)
        result.notes.append(f"{old} is read as {' '.join(new)}" if new else f"{old} is not needed")
    return result


def _with_value(flag: str, value: str, mistakes: list[str]) -> list[str]:
    if flag in RENAMED:
        return [*RENAMED[flag].split(), value]
    if value not in BY_VALUE[flag]:
        mistakes.append(f"{flag} must be {' or '.join(BY_VALUE[flag])}, not {value}")
    return BY_VALUE[flag].get(value, "").split()
