"""Going on from trained weights at a greater length: what may change in the shape, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.config.shape import Shape
from megatron_ext.training.resolving.start import StartingPoint, refuse_differences

ROTARY_SCALING = (
    "rotary_base",
    "rotary_seq_len_interpolation_factor",
    "use_rope_scaling",
    "rope_scaling_factor",
)


def lengthened(start: StartingPoint, asked: Mapping[str, Any], seq_length: int | None) -> Shape:
    """Return the starting weights' shape, with room for the length and with the asked scaling."""
    shape, training = start.manifest.shape, start.manifest.training
    room = shape.max_position_embeddings
    trained = training.data_order["seq_length"] if training else room
    longest = max(room, asked.get("max_position_embeddings") or seq_length or 0)
    names = ROTARY_SCALING if shape.position_embedding_type == "rope" else ()
    scaling = {name: asked[name] for name in names if name in asked}
    if longest == room and (seq_length or room) <= trained:  # then another value is a slip
        advice = f", or go on at a --seq-length above {trained}"
        refuse_differences(start, shape.as_fields(), scaling, advice)
    return replace(shape, max_position_embeddings=longest, **scaling)


def describe_lengthening(start: StartingPoint | None, shape: Shape) -> dict[str, str]:
    """Return the summary's line on how `shape` differs from the starting weights', if it does."""
    if start is None:
        return {}
    old = start.manifest.shape
    changes = {
        name: f"{name.replace('_', '-')} {getattr(old, name)} -> {getattr(shape, name)}"
        for name in ("max_position_embeddings", *ROTARY_SCALING)
        if getattr(old, name) != getattr(shape, name)
    }
    if not changes:
        return {}
    notes = []
    if shape.position_embedding_type == "learned_absolute":
        notes = [f"position p starts from the embedding of p mod {old.max_position_embeddings}"]
    elif shape.position_embedding_type == "rope" and changes.keys().isdisjoint(ROTARY_SCALING):
        notes = ["the rotary angles stay as they were"]
    return {"positions": "; ".join([*changes.values(), *notes])}
