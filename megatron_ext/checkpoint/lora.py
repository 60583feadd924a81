"""`lora.json`, which marks a checkpoint that holds only what was learned, and names its base.

Whoever reads a weight from such a checkpoint gets the base's, with the adapter's product added.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.checksums import INDEX, checksum, read_index
from megatron_ext.checkpoint.shards import adapter_place
from megatron_ext.config.lora import Lora
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned, write_versioned

LORA_FILE, FORMAT_VERSION = "lora.json", 1

Read = Callable[[Path, list[ShardedTensor]], None]


class AdaptedBase(NamedTuple):
    lora: Lora
    folder: Path  # of the base's checkpoint
    checksum: str  # of its index, which has the hashes of all its tensors

    @classmethod
    def at(cls, folder: Path, lora: Lora) -> AdaptedBase:
        return cls(lora, folder.resolve(), checksum((folder / INDEX).read_bytes()))


def write_lora(folder: Path, base: AdaptedBase | None) -> None:
    if base:
        places = [os.path.relpath(base.folder, folder.resolve()), str(base.folder)]
        content = base.lora._asdict() | {"base": places, "base_checksum": base.checksum}
        write_versioned(folder / LORA_FILE, FORMAT_VERSION, content)


def find_base(folder: Path) -> AdaptedBase | None:
    """Find a LoRA checkpoint's base: moved along with it, or where it was."""
    if not (folder / LORA_FILE).exists():
        return None
    content = read_versioned(folder / LORA_FILE, FORMAT_VERSION)
    lora = Lora(*(content[name] for name in Lora._fields))
    places = [folder.resolve() / each for each in content["base"]]
    found = [AdaptedBase.at(each, lora) for each in places if (each / INDEX).exists()]
    for base in found:
        if base.checksum == content["base_checksum"]:
            return base
    raise UsageError(
        f"{folder} holds LoRA's matrices alone, and its base model {places[-1]} "
        f"{'now has other weights' if found else 'is missing'}: put it back, or make that path a "
        "link to it"
    )


def read_merged(
    folder: Path, base: AdaptedBase, shards: list[ShardedTensor], read_own: Read, read_base: Read
) -> None:
    """Fill each shard from the checkpoint if that has it, and otherwise from the adapted base."""
    own = read_index(folder).state_dict_metadata
    frozen = [shard for shard in shards if shard.key not in own]
    adapted = [x for x in frozen if f"{x.key.removesuffix('.weight')}.lora.up" in own]
    matrices = [[_matrix(x, part, base.lora.rank) for part in ("up", "down")] for x in adapted]
    if frozen:
        read_base(base.folder, frozen)
    if wanted := [x for x in shards if x.key in own] + [x for pair in matrices for x in pair]:
        read_own(folder, wanted)
    for shard, (up, down) in zip(adapted, matrices, strict=True):
        shard.data.copy_(torch.addmm(shard.data.float(), up.data, down.data, alpha=base.lora.scale))


def _matrix(shard: ShardedTensor, part: str, rank: int) -> ShardedTensor:
    place = adapter_place(shard, f"lora.{part}", rank)
    data = shard.data.new_empty(place.local_shape, dtype=torch.float32)
    return replace(place, data=data, dtype=data.dtype)
