"""Rotary positions, between a shape and transformers' `rope_parameters`."""

from __future__ import annotations

from typing import Any

from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import require_settings
from megatron_ext.util.errors import UsageError

# Megatron fixes these, at the values of every Llama 3 release. Only the factor is free.
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
SUPPORTED: dict[str, list[Any]] = {
    "rope_type": ["default", "linear", "llama3"],
    "partial_rotary_factor": [None, 1.0],
}


def to_rope_parameters(shape: Shape) -> dict[str, Any]:
    scaling: dict[str, Any] = {"rope_type": "default"}
    if shape.use_rope_scaling:
        scaling = {"rope_type": "llama3", "factor": float(shape.rope_scaling_factor), **LLAMA3}
    elif factor := shape.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(factor)}
    return scaling | {"rope_theta": float(shape.rotary_base)}


def from_rope_parameters(rope: dict[str, Any]) -> dict[str, Any]:
    """Return the shape's rotary fields. Raises `UsageError` for a scaling that Megatron lacks."""
    require_settings(rope, SUPPORTED)
    base = rope["rope_theta"]
    if not isinstance(base, int | float) or base % 1 != 0:
        raise UsageError(f"rope_theta={base} has no counterpart here: it must be a whole number")
    fields: dict[str, Any] = {"position_embedding_type": "rope", "rotary_base": int(base)}
    if rope["rope_type"] == "llama3":
        require_settings(rope, {key: [value] for key, value in LLAMA3.items()})
        fields |= {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    elif rope["rope_type"] == "linear":
        fields["rotary_seq_len_interpolation_factor"] = rope["factor"]
    return fields


def older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the same settings for transformers 4, which would silently use its default base."""
    if not (scaling := dict(config.get("rope_parameters") or {})):
        return {}
    base = scaling.pop("rope_theta")
    is_scaled = scaling["rope_type"] != "default"
    return {"rope_theta": base, "rope_scaling": scaling if is_scaled else None}
