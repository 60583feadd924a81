"""Load the weights that a run does not train, and keep them for its checkpoints.

They have no fp32 master on the device, and a 16-bit model has rounded them. So that each checkpoint
holds them bit for bit, the ranks keep one fp32 copy between them in host memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica

from megatron_ext.checkpoint.shards import cut_shards, unreplicated


class FrozenWeights:
    """Holds this rank's views of the frozen parameters, and its share of their exact values."""

    def __init__(self) -> None:
        self._in_the_model: list[ShardedTensor] = []
        self._share: list[ShardedTensor] = []
        self.exact: list[ShardedTensor] = []  # on the host, once they are loaded

    def add_whole(self, blocks: list[ShardedTensor], vocab_size: int, values: torch.Tensor) -> None:
        """Add a parameter that all data-parallel ranks hold. Each saves a part of it."""
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        start, stop = (values.numel() * (group.rank() + end) // group.size() for end in (0, 1))
        share = values.detach().view(-1)[start:stop]
        self._in_the_model += cut_shards(blocks, values, 0, vocab_size)
        self._share += cut_shards(unreplicated(blocks), share, start, vocab_size)

    def add_shard(
        self, blocks: list[ShardedTensor], vocab_size: int, values: torch.Tensor, start: int
    ) -> None:
        """Add this rank's shard of a parameter, which begins at its element `start`."""
        shards = list(cut_shards(unreplicated(blocks), values, start, vocab_size))
        self._in_the_model += shards
        self._share += shards

    def load(self, read: Callable[[list[ShardedTensor]], None], for_saving: bool) -> None:
        """Fill the model through `read`, and with `for_saving` the exact copy too."""
        if for_saving:
            self.exact = [_on_host(x) for x in self._share if is_main_replica(x.replica_id)]
        for shards in filter(None, (self._in_the_model, self.exact)):
            read(shards)


def _on_host(shard: ShardedTensor) -> ShardedTensor:
    data = torch.empty(shard.local_shape, dtype=torch.float32, device="cpu")
    return replace(shard, data=data, dtype=data.dtype)
