"""Give an export the `generate` of its training, and carry a drafter out and back in.

The drafter lies in a subfolder, since servers load every safetensors file that they find beside
the model's.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.tensors import read_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, Weight, grouped_blocks
from megatron_ext.convert.layers import OneLayerModel
from megatron_ext.convert.weight_files import find_file, save_weights
from megatron_ext.models.drafter import MASK_EMBEDDINGS, is_drafter
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

SETTINGS_KEY, FORMAT_VERSION = "sagpt_generation", 1  # in config.json
FOLDER = "custom_generate"
DRAFTER_FILE = f"{FOLDER}/drafter.safetensors"
SCRIPT = Path(__file__).parent / FOLDER / "generate.py"
TEXT = -1  # stands for a prompt's own tokens


def generation_settings(
    manifest: Manifest, tokenizer: Tokenizer | None, is_imported: bool
) -> dict[str, Any] | None:
    """Return the settings of the export's `generate`, or None if transformers' own will do."""
    shape, objective = manifest.shape, manifest.objective
    added = tokenizer.frame() if tokenizer else [[], []]
    start = added[0] if is_imported and objective.continues_text else []
    framed = objective.prompt([*start, TEXT])
    frame = [framed[: framed.index(TEXT)], framed[framed.index(TEXT) + 1 :]]
    frame = added if objective.chat else frame  # the template has framed the prompt
    longest = objective.prompt_prefix(shape.max_position_embeddings)
    has_prefix = longest > 1 and not shape.facts.divides_rows  # an encoder reads both ways anyway
    if not (has_prefix or shape.draft_tokens or frame != added):
        return None
    return {
        "format_version": FORMAT_VERSION,
        "longest_prefix": longest,
        "block_size": objective.block_size,
        "frame": frame,
        "tokenizer_frame": added,
        "framing_ids": sorted(objective.special_ids.values()),
        "end_token_id": manifest.end_token_id or 0,
        "draft_tokens": shape.draft_tokens,
        "draft_adapter_rank": shape.draft_adapter_rank,
    }


def write_generate(
    output: Path, checkpoint: Path, shape: Shape, converter: Converter, dtype: torch.dtype
) -> None:
    """Write the `custom_generate` folder, with the checkpoint's drafter if it has one."""
    (output / FOLDER).mkdir()
    shutil.copyfile(SCRIPT, output / FOLDER / "generate.py")
    tensors: dict[str, torch.Tensor] = {}
    for shards in _drafter_parts(shape):
        read_tensors(checkpoint, shards)
        for weight, names, blocks in _entries(converter, shards):
            whole = torch.cat(blocks)
            parts = weight.split(whole, shape) if weight else [whole] * len(names)
            tensors |= {k: v.to(dtype, copy=True) for k, v in zip(names, parts, strict=True)}
    if tensors:
        save_weights(tensors, output / DRAFTER_FILE)


def with_stored_drafter(shape: Shape, source: str, config: dict[str, Any]) -> Shape:
    """Give an export's shape its drafter back."""
    settings = config.get(SETTINGS_KEY) or {}
    if settings.get("format_version", 1) > FORMAT_VERSION:
        raise UsageError(f"its {SETTINGS_KEY} is of a later release: upgrade megatron-ext")
    if not settings.get("draft_tokens"):
        return shape
    if not find_file(source, DRAFTER_FILE):
        raise UsageError(
            f"{DRAFTER_FILE} is missing: copy that folder too, or take {SETTINGS_KEY} out of "
            "config.json to import the model without its drafter"
        )
    depth, rank = settings["draft_tokens"], settings["draft_adapter_rank"]
    return replace(shape, draft_tokens=depth, draft_adapter_rank=rank)


def read_drafter(source: str, shape: Shape, converter: Converter) -> Iterator[list[ShardedTensor]]:
    """Fill and yield the shards of an export's drafter, a layer at a time."""
    for shards in _drafter_parts(shape):
        path = find_file(source, DRAFTER_FILE)
        with require("safetensors", "hf").safe_open(path, "pt") as file:
            for weight, names, blocks in _entries(converter, shards):
                parts = list(map(file.get_tensor, names))
                whole = weight.join(parts, shape) if weight else parts[0]
                for block, rows in zip(blocks, whole.chunk(len(blocks)), strict=True):
                    block.copy_(rows.view_as(block))
        yield shards


def _drafter_parts(shape: Shape) -> Iterator[list[ShardedTensor]]:
    if shape.draft_tokens:
        model = OneLayerModel(shape)
        layers = model.layers if shape.draft_adapter_rank else []
        for shards in (model.outer, *(model.shards(*layer) for layer in layers)):
            yield [shard for shard in shards if is_drafter(shard.key)]


def _entries(
    converter: Converter, shards: list[ShardedTensor]
) -> Iterator[tuple[Weight | None, list[str], list[torch.Tensor]]]:
    """Yield how each tensor splits, its names and its blocks. One that is shared does not split."""
    for key, layer, blocks in grouped_blocks(shards):
        if key == MASK_EMBEDDINGS:
            yield None, ["mask_embeddings"], blocks
            continue
        stack, _, own = key.rpartition(".layers.")
        linear, _, part = own.rpartition("adapter.")
        parent, weight = converter.in_layer(stack, layer[0], linear)
        names = [f"{parent}{module}.{part}" for module in weight.modules]
        yield Weight(*weight.modules, qkv=weight.qkv) if part == "up" else None, names, blocks
