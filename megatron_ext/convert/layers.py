"""Reading and writing a checkpoint with one layer in memory."""

from __future__ import annotations

import gc
import pickle
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import MetadataIndex

from megatron_ext.checkpoint.checksums import read_index
from megatron_ext.checkpoint.coverage import require_coverage
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import read_tensors, write_tensors
from megatron_ext.config.shape import Shape
from megatron_ext.models.build import empty_model
from megatron_ext.util.errors import UsageError


class OneLayerModel:
    """A model's embeddings, final norm and head, and one layer a stack that stands for any."""

    def __init__(self, shape: Shape) -> None:
        gc.collect()  # an earlier model is held by cycles, and as large as this one
        self.stacks = {stack.name: stack.layers for stack in shape.stacks}
        short = shape.resized(num_layers=len(self.stacks))
        self.model = empty_model(short, "cpu").eval()
        self.outer = [shard for shard in model_shards(self.model) if not shard.prepend_axis_num]

    @property
    def layers(self) -> list[tuple[str, int]]:
        """List the whole model's layers: each one's stack, and its number there."""
        return [(stack, layer) for stack, count in self.stacks.items() for layer in range(count)]

    def shards(self, stack: str, layer: int) -> list[ShardedTensor]:
        """Return the tensors of a stack's one layer, at the places of `layer` in the model."""
        return [
            replace(
                shard,
                global_shape=(self.stacks[stack], *shard.global_shape[1:]),
                global_offset=(layer, *shard.global_offset[1:]),
            )
            for shard in model_shards(self.model)
            if shard.key.startswith(f"{stack}.layers.")
        ]


class LayerReader(OneLayerModel):
    """This reads any of a checkpoint's layers into the one, in fp32 but rounded to `dtype`."""

    def __init__(self, folder: Path, shape: Shape, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(shape)
        self.folder, self.dtype = folder, dtype
        self._fill(self.outer)

    def read(self, stack: str, layer: int) -> list[ShardedTensor]:
        return self._fill(self.shards(stack, layer))

    def _fill(self, shards: list[ShardedTensor]) -> list[ShardedTensor]:
        read_tensors(self.folder, shards)
        for shard in shards if self.dtype != torch.float32 else []:
            largest = max(abs(float(bound)) for bound in shard.data.aminmax())
            if largest > torch.finfo(self.dtype).max:
                raise UsageError(
                    f"{shard.key} holds {largest:.3g}, which {self.dtype} cannot: "
                    "choose another --dtype"
                )
            shard.data.copy_(shard.data.to(self.dtype))
        return shards


def write_in_parts(folder: Path, parts: Iterable[list[ShardedTensor]]) -> None:
    """Write one checkpoint from parts that are in memory one after the other.

    torch's writer holds every tensor until it ends. So each part is saved alone, and the files
    are then indexed together, as if each came from another rank.
    """
    scratch, whole = folder / "part", Metadata({}, storage_data={})
    for number, shards in enumerate(parts):
        scratch.mkdir()
        write_tensors(scratch, [_as_only_layer(shard) for shard in shards])
        name = f"__{number}_0.distcp"
        whole = _merged(whole, read_index(scratch), shards, name)
        (scratch / "__0_0.distcp").replace(folder / name)
        (scratch / "metadata.json").replace(folder / "metadata.json")
        shutil.rmtree(scratch)
    require_coverage(whole)
    (folder / ".metadata").write_bytes(pickle.dumps(whole))


def _as_only_layer(shard: ShardedTensor) -> ShardedTensor:
    """Move a layer's shard into a model of one layer, since a save must cover its tensors."""
    if not shard.prepend_axis_num:
        return shard
    return replace(
        shard,
        global_shape=(1, *shard.global_shape[1:]),
        global_offset=(0, *shard.global_offset[1:]),
    )


def _merged(whole: Metadata, part: Any, shards: list[ShardedTensor], file_name: str) -> Metadata:
    """Add a part's index to the whole's, with its layer back in its own place."""
    entries: dict[str, Any] = whole.state_dict_metadata
    in_layer = {shard.key: shard for shard in shards if shard.prepend_axis_num}

    def moved(key: str, offsets: torch.Size) -> torch.Size:
        return torch.Size((in_layer[key].global_offset[0], *offsets[1:]))

    for key, entry in part.state_dict_metadata.items():
        if key in in_layer:
            chunks = [replace(chunk, offsets=moved(key, chunk.offsets)) for chunk in entry.chunks]
            earlier = entries[key].chunks if key in entries else []
            size = torch.Size(in_layer[key].global_shape)
            entry = replace(entry, size=size, chunks=earlier + chunks)
        entries[key] = entry
    for index, place in part.storage_data.items():
        if index.fqn in in_layer:
            index = MetadataIndex(index.fqn, moved(index.fqn, index.offset))
        place.relative_path = file_name  # in place, which keeps its checksum
        whole.storage_data[index] = place
    return replace(part, state_dict_metadata=entries, storage_data=whole.storage_data)
