"""T5's relative position bias: a learned score for each head and bucket of distances."""

from __future__ import annotations

import functools

import torch
from megatron.core.models.common.embeddings.relative_pos_embedding import RelativePositionEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from megatron_ext.config.shape import Shape
from megatron_ext.ops.plan import send


class BiasTable(ColumnParallelLinear):
    """A stack's scores, `[heads, buckets]`, with the heads sharded as attention's are.

    Megatron's own module keeps all heads on each rank, outside its sharded checkpoints.
    """

    tensor_model_parallel, partition_dim = True, 0  # full sharding knows Megatron's by class name

    def forward(self) -> Tensor:
        """Return a copy, since sharded data parallelism may release the weight after this call."""
        return self.weight.clone()


def expand(table: Tensor, queries: int, keys: int, shape: Shape, both_ways: bool) -> Tensor:
    """Return the bias `[heads, queries, keys]`. The queries are the last of the keys' positions."""
    sizes = (shape.relative_attention_num_buckets, shape.relative_attention_max_distance)
    # One entry a diagonal. Looking up each pair would sum its gradient one pair at a time.
    diagonals = table.float()[:, _buckets(queries, keys, both_ways, *sizes, table.device)]
    return diagonals.unfold(1, keys, 1).flip(1)


@functools.lru_cache(maxsize=256)
def _buckets(
    queries: int, keys: int, both_ways: bool, count: int, far: int, device: torch.device
) -> Tensor:
    bucket = RelativePositionEmbedding._relative_position_bucket  # it reads nothing of `self`
    with torch.inference_mode(False):  # training may find it in the cache
        return send(bucket(None, torch.arange(1 - keys, queries), both_ways, count, far), device)
