"""Measure what an export loses: to a reader that ignores its prefix, and to 16-bit weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from megatron_ext.checkpoint.manifest import Manifest, open_checkpoint
from megatron_ext.convert.check import layer_by_layer
from megatron_ext.inference.comparison import common_objective, trained_length
from megatron_ext.inference.evaluation import evaluate
from megatron_ext.inference.held_out import HeldOut, held_out_sets
from megatron_ext.util.errors import UsageError

# A pass reads all layers from the disk and runs on the CPU, so a large model gets fewer tokens.
PARAMETERS_X_TOKENS, FEWEST_TOKENS, MOST_TOKENS = 2e11, 512, 4096


def export_losses(run: Path, dtype: torch.dtype, corpus: Path | None) -> dict[str, Any]:
    """Score the beginning of `corpus`, or else of the run's own data, as far as it is needed."""
    folder, manifest = open_checkpoint(run)
    shape, objective = manifest.shape.without_drafter(), manifest.objective
    longest = objective.prompt_prefix(shape.max_position_embeddings)
    has_prefix = longest > objective.block_size and not shape.facts.divides_rows
    figures: dict[str, Any] = {"has_prefix": has_prefix, "block_size": objective.block_size}
    if not (has_prefix or dtype != torch.float32):
        return figures
    affordable = int(PARAMETERS_X_TOKENS / shape.parameter_count())
    tokens = min(MOST_TOKENS, max(FEWEST_TOKENS, affordable))
    length = min(trained_length(manifest), tokens)
    try:
        name, data = _find_data(run, folder, manifest, corpus)
        options: dict[str, Any] = {"objective": common_objective([objective], data, length)}
        options |= {"seq_length": length, "batch_size": tokens // length + 1}
        exact = evaluate(layer_by_layer(folder, shape), data.read(tokens + 1), **options)
    except UsageError as error:
        if corpus:
            raise
        return figures | {"not_measured": str(error)}
    is_causal = longest == objective.block_size
    reading = "causal" if is_causal else "prefix"
    losses = {"data": name, "target_tokens": exact["target_tokens"], "loss": exact[reading]["loss"]}
    if has_prefix:
        losses["loss_read_causally"] = exact["causal"]["loss"]
    if dtype != torch.float32:
        rounded = evaluate(layer_by_layer(folder, shape, dtype), data.read(tokens + 1), **options)
        losses["loss_rounded"] = rounded[reading]["loss"]
    return figures | {"losses": losses}


def _find_data(
    run: Path, folder: Path, manifest: Manifest, corpus: Path | None
) -> tuple[str, HeldOut]:
    """Open the given corpus, the validation data, or the training data of a run that has none."""
    if corpus:
        return str(corpus), held_out_sets([run], [corpus])[0]
    try:
        return "the validation data", held_out_sets([run], [])[0]
    except UsageError:
        own = manifest.training and manifest.training.corpus
        if not (own and (folder.parent / own).is_dir()):
            raise
        return "the training data", held_out_sets([run], [folder.parent / own])[0]
