"""Recognize a checkpoint of stock Megatron, and address its tensors by our shards."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.checksums import INDEX, read_index
from megatron_ext.checkpoint.folders import MANIFEST
from megatron_ext.checkpoint.shards import VOCABULARY_KEYS
from megatron_ext.checkpoint.stock_settings import (
    COMMON_FILE,
    RUN_CONFIG,
    read_common_state,
    read_settings,
)
from megatron_ext.util.errors import UsageError

LAYERS = "decoder.layers."
EMBEDDING = VOCABULARY_KEYS[0]
# Megatron saves a layer's norms under Transformer Engine's names, unless a spec lacks that map.
LOCAL_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
# Each of Megatron's other formats is recognized by one of these files.
OTHER_FORMATS = {
    "mp_rank_*": "older `torch` format (mp_rank_*/model_optim_rng.pt), which is a pickle",
    "*/.zarray": "older `zarr` format",
}
CONVERT = "convert it with Megatron's `--ckpt-convert-format torch_dist`"


def is_stock(folder: Path) -> bool:
    """Tell whether Megatron wrote this step's folder. One of ours may have lost its manifest."""
    if (folder / MANIFEST).exists():
        return False
    signs = (COMMON_FILE, RUN_CONFIG, *OTHER_FORMATS)
    if any(any(folder.glob(pattern)) for pattern in signs):
        return True
    keys = read_index(folder).state_dict_metadata if (folder / INDEX).exists() else ()
    return any("_extra_state" in key or key.startswith("model.") for key in keys)


class StockCheckpoint:
    """Reads one step's folder in the `torch_dist` format, whatever its TP and PP sizes."""

    def __init__(self, folder: Path) -> None:
        for pattern, name in OTHER_FORMATS.items():
            if any(folder.glob(pattern)):
                raise UsageError(f"{folder} is in Megatron's {name}: {CONVERT}")
        if not (folder / INDEX).exists():
            raise UsageError(f"{folder / INDEX} is missing: copy the folder with its hidden files")
        self.folder, self._index = folder, read_index(folder)
        if not (folder / "metadata.json").exists():
            raise UsageError(
                f"{folder} has no metadata.json, so it is unfinished, or in Megatron's "
                f"`torch_dcp` or `fsdp_dtensor` format: for those, {CONVERT}"
            )
        self._prefix, self._sizes = self._model_tensors()

    @cached_property
    def common(self) -> dict[str, Any]:
        return read_common_state(self.folder, self._index)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_settings(self.folder, self.common)

    @cached_property
    def num_layers(self) -> int:
        numbered = [re.match(rf"{LAYERS}(\d+)\.", key) for key in self._sizes]
        stacked = [size[0] for key, size in self._sizes.items() if key.startswith(LAYERS)]
        return max([int(match[1]) + 1 for match in numbered if match] or stacked or [0])

    @cached_property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        """Return the size of each weight by our key, without the axis of the layers."""
        sizes = {}
        for stored, size in self._sizes.items():
            key, is_numbered = re.subn(rf"^{LAYERS}\d+\.", LAYERS, stored)
            if key.startswith(LAYERS) and not is_numbered:
                size = size[1:]
            if key.endswith(("_w", "_v")):
                key, size = key[:-2], (2 * size[0], *size[1:])
            for local, fused in LOCAL_NAMES.items():
                key = key.replace(local, fused)
            sizes[key] = size
        return sizes

    def as_stored(self, shard: ShardedTensor) -> ShardedTensor:
        """Return one of our shards with the key and place that this checkpoint stores it under."""
        if shard.key in VOCABULARY_KEYS:  # ours leaves out the padding
            shard = replace(shard, global_shape=self._sizes[shard.key])
        elif shard.prepend_axis_num and not self._stored_key(shard.key):
            shard = self._in_own_layer(shard)
        key = self._stored_key(shard.key)
        if key is None:
            raise UsageError(f"{self.folder} lacks the tensor {shard.key}")
        return replace(shard, key=self._prefix + key)

    def restore_gains(self, shards: list[ShardedTensor]) -> None:
        """Add the 1 that zero-centred norms leave out of the weights that were just read."""
        if self.settings.get("layernorm_zero_centered_gamma"):
            for shard in shards:
                if shard.key.endswith(("norm.weight", "norm_weight")):
                    shard.data.add_(1)

    def _in_own_layer(self, shard: ShardedTensor) -> ShardedTensor:
        """Address a checkpoint that has a tensor for each layer, and perhaps each SwiGLU half."""
        (layer, top, *left), (_, rows, *columns) = shard.global_offset, shard.global_shape
        key = shard.key.replace(LAYERS, f"{LAYERS}{layer}.")
        if f"{key}_w" in self._sizes:
            rows //= 2
            key, top = key + ("_w", "_v")[top // rows], top % rows
        place = {"global_offset": (top, *left), "global_shape": (rows, *columns)}
        return replace(shard, key=key, prepend_axis_num=0, **place)

    def _stored_key(self, key: str) -> str | None:
        names = [key, *(key.replace(fused, local) for local, fused in LOCAL_NAMES.items())]
        return next((name for name in names if name in self._sizes), None)

    def _model_tensors(self) -> tuple[str, dict[str, tuple[int, ...]]]:
        """Return the prefix of the model's keys, such as NeMo's `module.`, and its tensor sizes."""
        tensors = {
            key: tuple(entry.size)
            for key, entry in self._index.state_dict_metadata.items()
            if hasattr(entry, "size") and not re.search("optimizer|_extra_state|rng_state", key)
        }
        prefixes = [key.removesuffix(EMBEDDING) for key in tensors if key.endswith(EMBEDDING)]
        if not prefixes:
            raise UsageError(f"{self.folder} holds no GPTModel: it lacks {EMBEDDING}")
        return prefixes[0], {key.removeprefix(prefixes[0]): size for key, size in tensors.items()}
