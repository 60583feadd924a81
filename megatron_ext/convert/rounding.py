"""Measure how much of a fine-tune a 16-bit export loses."""

from __future__ import annotations

from pathlib import Path

import torch

from megatron_ext.checkpoint.folders import find_checkpoint, step_folder
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.tensors import read_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.convert.layers import OneLayerModel
from megatron_ext.util.errors import UsageError


def share_rounded_away(
    folder: Path, manifest: Manifest, shape: Shape, dtype: torch.dtype
) -> float | None:
    """Return the share of a run's update that lies in weights which round back to where they began.

    It counts the squared changes of the layers. It is None without readable starting weights.
    """
    if not (manifest.training and (lineage := manifest.training.lineage).origin):
        return None
    model, lost, whole = OneLayerModel(shape), 0.0, 0.0
    try:
        start = find_checkpoint(lineage.origin, accepts_diverged=True)
        start = step_folder(start.parent, lineage.origin_step) if lineage.origin_step else start
        for layer in model.layers:
            read_tensors(start, shards := model.shards(*layer))
            began = [shard.data.clone() for shard in shards]
            read_tensors(folder, shards)
            for old, shard in zip(began, shards, strict=True):
                squares = (shard.data - old).double().square()
                lost += float(squares[shard.data.to(dtype) == old.to(dtype)].sum())
                whole += float(squares.sum())
    except (UsageError, OSError):
        return None
    return lost / whole if whole else 0.0
