"""Read weights into a model whose vocabulary has gained special tokens."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.shards import VOCABULARY_KEYS
from megatron_ext.checkpoint.tensors import read_tensors


def read_with_added_rows(folder: Path, shards: list[ShardedTensor], added_rows: int) -> None:
    """Fill the shards, and give each added token the mean of the stored tokens' rows.

    Its logit is then their mean, and the model predicts what it did. Random rows would not do:
    GPT-2's logits lie near -100, so a new one near 0 would take all of the probability.
    """
    stored, means = [], {}
    for shard in shards:
        if shard.key not in VOCABULARY_KEYS:
            stored.append(shard)
            continue
        (top, left), (size, width) = shard.global_offset, shard.global_shape
        old = replace(shard, global_shape=(size - added_rows, width))
        kept = shard.data[: max(0, size - added_rows - top)]
        if len(kept):
            stored.append(replace(old, data=kept, local_shape=tuple(kept.shape)))
        if len(kept) < len(shard.data):
            if shard.key not in means:
                means[shard.key] = _mean_row(folder, old)
            shard.data[len(kept) :] = means[shard.key][left : left + shard.local_shape[1]]
    read_tensors(folder, stored)


def _mean_row(folder: Path, part: ShardedTensor) -> torch.Tensor:
    """Read a whole embedding onto the host, and return its mean row.

    Only the ranks that hold added rows call this.
    """
    whole = torch.empty(part.global_shape, dtype=torch.float32, device="cpu")
    place = {"local_shape": part.global_shape, "global_offset": (0, 0)}
    read_tensors(folder, [replace(part, data=whole, dtype=whole.dtype, **place)])
    return torch.from_numpy(whole.numpy().mean(axis=0, dtype="float64")).float()
