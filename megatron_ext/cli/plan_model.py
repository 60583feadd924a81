"""The trainer's shape flags, as `sagpt plan` takes them."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from megatron_ext.cli.numbers import count
from megatron_ext.config.presets import PRESETS, nearest_preset
from megatron_ext.planner import shape_flags
from megatron_ext.planner.shape_flags import flag_name, switched_value

PRESET = "gpt3-175b"
LARGEST = 10**9  # a rotary base runs into the millions


def add_shape_flags(add: Callable[..., object]) -> None:
    for name, choices in shape_flags.CHOICES.items():
        add(flag_name(name), choices=choices)
    for name in (*shape_flags.COUNTS.split(), "decoder_num_layers"):
        add(flag_name(name), type=_whole if name == "rotary_base" else count, metavar="N")
    for name in shape_flags.NUMBERS.split():
        add(flag_name(name), dest=name, type=_above_zero, metavar="X")
    for name in shape_flags.SWITCHES.split():
        add(flag_name(name), dest=name, action="store_const", const=switched_value(name))
    add("--group-query-attention", action="store_true")


def model_fields(
    args: argparse.Namespace, preset: str | None, length: int | None
) -> dict[str, Any]:
    """Gather the fields of a `Question` that describe the model. A flag wins over `--model`."""
    sizes = _given_sizes(args)
    if not args.model:
        if not preset and sizes.keys() >= {"num_layers", "hidden_size", "num_attention_heads"}:
            preset = nearest_preset(PRESETS[PRESET].shape(**sizes))
        return {"preset": preset or PRESET, "seq_length": length, "sizes": sizes}
    from megatron_ext.convert.stored_model import plan_defaults

    fields = plan_defaults(args.model, length)
    if {"num_layers", "decoder_num_layers", "architecture"} & sizes.keys():
        fields["sizes"]["encoder_num_layers"] = 0  # so that it is derived anew
    return fields | {"preset": preset or fields["preset"], "sizes": fields["sizes"] | sizes}


def _given_sizes(args: argparse.Namespace) -> dict[str, Any]:
    """Gather the fields of `Shape` that the flags set."""
    values = {name: vars(args).get(name) for name in (*shape_flags.FIELDS, "decoder_num_layers")}
    given = {name: value for name, value in values.items() if value is not None}
    if vars(args).get("group_query_attention"):
        given.setdefault("num_query_groups", 1)  # Megatron's default
    return given


def _whole(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= LARGEST):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {LARGEST}")
    return int(text)


def _above_zero(text: str) -> float:
    if not 0 < float(text) <= LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {LARGEST}")
    return float(text)
