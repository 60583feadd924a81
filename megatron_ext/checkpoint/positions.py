"""Read weights into a model that has more learned positions than the stored one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.stock_shape import POSITIONS


def read_repeating_positions(
    read: Callable[[list[ShardedTensor]], None], shards: list[ShardedTensor], stored_length: int
) -> None:
    """Fill `shards` through `read`, repeating the stored position embeddings.

    Position p gets the stored embedding of p mod `stored_length`, so the model computes what it did
    on rows of the old length.
    """
    longer = [shard for shard in shards if _is_longer(shard, stored_length)]
    others = [shard for shard in shards if not _is_longer(shard, stored_length)]
    if not longer:
        return read(others)
    size = (stored_length, longer[0].global_shape[1])
    stored = longer[0].data.new_empty(size)
    place = {"local_shape": size, "global_shape": size, "global_offset": (0, 0)}
    read([*others, replace(longer[0], data=stored, **place)])
    for shard in longer:
        (top, left), (rows, columns) = shard.global_offset, shard.local_shape
        positions = torch.arange(top, top + rows, device=stored.device)
        shard.data.copy_(stored[positions % stored_length, left : left + columns])


def _is_longer(shard: ShardedTensor, stored_length: int) -> bool:
    return shard.key == POSITIONS and shard.global_shape[0] > stored_length
