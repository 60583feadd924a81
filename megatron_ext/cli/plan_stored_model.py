"""Read what the planner needs of a run, a checkpoint or a transformers configuration."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.folders import MANIFEST, find_checkpoint
from megatron_ext.checkpoint.manifest import TrainingRecord, read_manifest
from megatron_ext.config.presets import nearest_preset
from megatron_ext.config.shape import Shape
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require
from megatron_ext.util.files import read_text

CONFIG = "config.json"
LONGEST_DEFAULT = 8192  # of a row: open models allow far longer ones than they mostly train on


def plan_defaults(path: Path, length: int | None) -> dict[str, Any]:
    """Return the fields of a `Question` that describe a stored model, at `length` if given."""
    shape, training = read_stored_model(path)
    longest = shape.max_position_embeddings
    usual = training.data_order["seq_length"] if training else min(longest, LONGEST_DEFAULT)
    length = length or usual
    sizes = shape.as_fields() | {"max_position_embeddings": max(length, longest)}
    fields = {"preset": nearest_preset(shape), "sizes": sizes, "seq_length": length}
    if training:
        rows = max(1, round(training.global_batch_size * usual / length))
        fields |= {"preset": training.preset, "global_batch_size": rows}
    if training and training.optimizer == "adafactor":
        beta1 = float(training.settings.get("adafactor_beta1", 0))
        fields |= {"optimizer": "adafactor", "adafactor_beta1": beta1}
    return fields


def read_stored_model(path: Path) -> tuple[Shape, TrainingRecord | None]:
    """Read a model's shape and, for a run, how it trained. No weights are opened."""
    if not path.exists():
        raise UsageError(f"--model {path} does not exist: give a run folder or a {CONFIG}")
    if path.is_file() and path.name != MANIFEST:
        return _configured(path), None
    if (path / CONFIG).is_file() and not (path / MANIFEST).exists():
        return _configured(path / CONFIG), None
    folder = find_checkpoint(path.parent if path.is_file() else path, accepts_diverged=True)
    manifest = read_manifest(folder)
    return manifest.shape, manifest.training


def _configured(path: Path) -> Shape:
    """Read it as `sagpt import` does: transformers fills in each family's defaults."""
    from megatron_ext.convert.base import families

    try:
        stored = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({error}): give a model's {CONFIG}") from None
    kind = stored.get("model_type") if isinstance(stored, dict) else None
    if not isinstance(kind, str) or kind not in families():
        raise UsageError(f"{path} has the model_type {kind!r}, not one of {', '.join(families())}")
    transformers = require("transformers", "hf")
    try:
        config = transformers.AutoConfig.for_model(**stored).to_dict()
        # transformers calls every T5 tied, and unties it on finding a head among the weights.
        config["tie_word_embeddings"] &= stored.get("tie_word_embeddings", True)
        return families()[kind].to_shape(config)
    except Exception as error:  # transformers checks each field in its own way
        raise UsageError(f"cannot plan {path}: {' '.join(str(error).split())}") from None
