"""Spell a shape as the trainer's flags."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any

from megatron_ext.config.presets import PRESETS
from megatron_ext.config.shape import Shape
from megatron_ext.util.errors import UsageError

# The fields of `Shape` that a flag sets, by what the flag takes.
COUNTS = """num_layers hidden_size num_attention_heads vocab_size max_position_embeddings
    ffn_hidden_size kv_channels num_query_groups rotary_base rotary_seq_len_interpolation_factor
    encoder_num_layers relative_attention_num_buckets relative_attention_max_distance"""
NUMBERS = "rotary_percent rope_scaling_factor layernorm_epsilon"
SWITCHES = """rotary_interleaved use_rope_scaling add_qkv_bias qk_layernorm swiglu squared_relu
    openai_gelu untie_embeddings_and_output_weights add_bias_linear"""
CHOICES = {
    "architecture": ("decoder", "encoder-decoder"),
    "position_embedding_type": ("learned_absolute", "rope", "relative", "none"),
    "normalization": ("LayerNorm", "RMSNorm"),
}
FIELDS = (*CHOICES, *COUNTS.split(), *NUMBERS.split(), *SWITCHES.split())
_OTHER_NAMES = {"layernorm_epsilon": "--norm-epsilon", "add_bias_linear": "--disable-bias-linear"}


def flag_name(field: str) -> str:
    return _OTHER_NAMES.get(field, f"--{field.replace('_', '-')}")


def switched_value(field: str) -> bool:
    """The value that a switch gives its field. Megatron has no flag for the other one."""
    return field != "add_bias_linear"


def shape_flags(shape: Shape, preset: str, length: int) -> list[str]:
    """List the flags that turn a preset into `shape`, but for its `flagless_fields`."""
    flags = []
    for name, value in _differences(shape, preset, length).items():
        if _has_flag(name, value):
            flags += ["--group-query-attention"] * (name == "num_query_groups")
            value = int(value) if name in COUNTS.split() else value
            flags += [flag_name(name)] + [str(value)] * (name not in SWITCHES.split())
    return flags


def flagless_fields(shape: Shape, preset: str, length: int) -> list[str]:
    """List the settings of `shape` that the trainer takes from a checkpoint alone."""
    differences = _differences(shape, preset, length).items()
    return [f"{name}={value}" for name, value in differences if not _has_flag(name, value)]


def _has_flag(name: str, value: Any) -> bool:
    if name in SWITCHES.split():
        return value == switched_value(name)
    is_whole = name not in COUNTS.split() or (value is not None and value == int(value))
    return name in FIELDS and is_whole


@functools.lru_cache(maxsize=64)
def _differences(shape: Shape, preset: str, length: int) -> dict[str, Any]:
    """Keep the fields of `shape` that neither the preset nor the other fields imply."""
    needed = asdict(shape)
    for name in reversed(list(needed)):
        others = {key: value for key, value in needed.items() if key != name}
        try:
            if PRESETS[preset].shape(**{"max_position_embeddings": length} | others) == shape:
                needed = others
        except UsageError:
            continue
    return needed
