"""Locate the values that a rank holds within the whole, unsharded model.

Initial weights and checkpoints both address a value by that place, so neither depends on the
layout. A place is a Megatron `ShardedTensor`, and its key is Megatron's checkpoint key.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

VOCABULARY_KEYS = ("embedding.word_embeddings.weight", "output_layer.weight")


class MasterShard(NamedTuple):
    """Describes this rank's shard of one parameter's fp32 master weights."""

    blocks: list[ShardedTensor]  # the parameter's places, from `locate_parameters`
    vocab_size: int
    master: torch.Tensor  # the values that the optimizer steps
    start: int = 0  # where they begin in the flattened parameter
    window: slice = slice(None)  # this parameter's part of `master`, where several share one

    def cut(self, values: torch.Tensor, prefix: str = "") -> Iterator[ShardedTensor]:
        """Cut `values`, laid out like `master`, into shards whose keys begin with `prefix`."""
        own = local_tensor(values).detach().view(-1)[self.window]
        for shard in cut_shards(self.blocks, own, self.start, self.vocab_size):
            yield replace(shard, key=prefix + shard.key)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def unreplicated(blocks: list[ShardedTensor]) -> list[ShardedTensor]:
    """Mark places as having no copy on another data-parallel rank. Only replica 0 is saved."""
    return [replace(block, replica_id=(*block.replica_id[:-1], 0)) for block in blocks]


def locate_parameters(model: Any) -> dict[str, list[ShardedTensor]]:
    """Return the places of each parameter's blocks of rows: two for SwiGLU, and else one."""
    state = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    placements = {}
    for name, _ in model.named_parameters():
        entry = state[name]
        blocks = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        placements[name] = [block.without_data() for block in blocks]
    return placements


def cut_shards(
    blocks: list[ShardedTensor], values: torch.Tensor, start: int, vocab_size: int
) -> Iterator[ShardedTensor]:
    """Yield views of `values` as shards.

    `values` is the range of a flattened parameter that begins at its element `start`. The
    vocabulary's padding belongs to no shard, since its size depends on the layout.
    """
    values = values.detach().view(-1)
    for block in blocks:
        lead = block.prepend_axis_num  # the layer's index comes first
        size, width = math.prod(block.local_shape), math.prod(block.local_shape[1:])
        global_shape, used = block.global_shape, size
        if block.key in VOCABULARY_KEYS:
            global_shape = (vocab_size, width)
            used = min(size, (vocab_size - block.global_offset[0]) * width)
        for first, rows, columns in rectangles(
            max(0, start), min(used, start + len(values)), width
        ):
            local_shape = (rows, columns)[: len(block.local_shape)]
            corner = (0,) * lead + divmod(first, width)[: len(local_shape)]
            yield replace(
                block,
                data=values[first - start :][: rows * columns].view(local_shape),
                dtype=values.dtype,
                local_shape=local_shape,
                global_shape=global_shape,
                global_offset=tuple(map(sum, zip(block.global_offset, corner, strict=True))),
                axis_fragmentations=None,
            )
        start -= size


def rectangles(start: int, stop: int, width: int) -> Iterator[tuple[int, int, int]]:
    """Cover a flat range with a partial row, whole rows and another partial row.

    Each rectangle is given as (start, rows, columns).
    """
    while start < stop:
        if start % width or stop - start < width:
            rows, columns = 1, min(stop - start, width - start % width)
        else:
            rows, columns = (stop - start) // width, width
        yield start, rows, columns
        start += rows * columns


def model_shards(model: Any) -> list[ShardedTensor]:
    """List this rank's shards of a model whose parameters no optimizer has sharded further."""
    return [
        shard
        for name, parameter in model.named_parameters()
        for shard in cut_shards(model.placements[name], parameter, 0, model.shape.vocab_size)
    ]


def adapter_place(block: ShardedTensor, name: str, rank: int) -> ShardedTensor:
    """Return the place of what the matrix `NAME.down` or `NAME.up` adds to a block of a weight."""

    def changed(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        at = len(values) - 2 + name.endswith(".up")  # the layer's index may come first
        return (*values[:at], value, *values[at + 1 :])

    return replace(
        block,
        key=f"{block.key.removesuffix('.weight')}.{name}",
        data=None,
        local_shape=changed(block.local_shape, rank),
        global_shape=changed(block.global_shape, rank),
        global_offset=changed(block.global_offset, 0),
        axis_fragmentations=None,
    )
