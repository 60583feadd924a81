"""Context parallelism: each rank holds a contiguous shard of every row, for all heads.

Around attention, an all-to-all trades that for the whole row and a shard of the heads, and another
trades back. So the kernels and the spans stay as they are, and any mask is balanced over the ranks.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_ext.config.layout import BAND
from megatron_ext.masks import Batch
from megatron_ext.models.attention import SpanAttention
from megatron_ext.ops.kernels import KERNELS, Workload, rank_kernels


def context_shard(batch: Batch) -> Batch:
    """Return this rank's positions of each row. The model takes them with all the spans."""
    return Batch(*map(own_positions, batch))


def own_positions(values: Tensor) -> Tensor:
    """Return this rank's share of `values`, which are `[b, s, ...]`."""
    size = parallel_state.get_context_parallel_world_size()
    if size == 1:
        return values
    return values.chunk(size, dim=1)[parallel_state.get_context_parallel_rank()].contiguous()


def exchanged_heads(heads: int, groups: int, size: int) -> list[int]:
    """Count the heads of q, k and v that each of `size` ranks attends with.

    Where the query groups do not divide among the ranks, their keys and values go to several.
    """
    return [heads // size, *[math.lcm(groups, size) // size] * 2]


class ContextParallelAttention(SpanAttention):
    """This attention takes and gives this rank's `s / CP` positions, under the spans of all `s`."""

    def forward(  # type: ignore[override]
        self, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, **options: Any
    ) -> Tensor:
        group = parallel_state.get_context_parallel_group()
        qkv = _to_head_shards(group, query, key, value)
        attend: Any = self._in_bands if self._keeps_scores(qkv[0]) else super().forward
        return _to_sequence_shards(group, attend(*qkv, spans, **options))

    def _keeps_scores(self, q: Tensor) -> bool:
        dropout = self.training and self.config.attention_dropout > 0
        work = Workload(q.device, q.dtype, q.shape[-1], dropout, len(q), q.requires_grad)
        return len(q) > BAND and KERNELS[rank_kernels(self.kernel, work)[0][0]].keeps_scores

    def _in_bands(self, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, **options: Any) -> Tensor:
        """Attend with a band of queries at a time, and again in the backward pass."""

        def attend(q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> Tensor:
            return SpanAttention.forward(self, q, k.to(q.dtype), v.to(q.dtype), spans, **options)

        k, v = k.float(), v.float()  # so that the bands' gradients are summed in fp32
        bands = zip(q.split(BAND), spans.split(BAND, dim=1), strict=True)
        return torch.cat([tensor_parallel.checkpoint(attend, False, x, k, v, y) for x, y in bands])


def _to_head_shards(group: Any, *qkv: Tensor) -> tuple[Tensor, ...]:
    """Trade `[s / CP, b, heads, head_dim]` for `[s, b, heads / CP, head_dim]` in one all-to-all."""
    size, parts = group.size(), []
    shares = exchanged_heads(qkv[0].shape[2], qkv[1].shape[2], size)
    for x, share in zip(qkv, shares, strict=True):
        if (copies := share * size // x.shape[2]) > 1:
            x = x.repeat_interleave(copies, dim=2)
        parts.append(x.unflatten(2, (size, share)).movedim(2, 0))
    received = tensor_parallel.all_to_all(group, torch.cat(parts, dim=3))
    return received.flatten(0, 1).split(shares, dim=2)


def _to_sequence_shards(group: Any, x: Tensor) -> Tensor:
    """Trade `[s, b, channels / CP]` for `[s / CP, b, channels]`."""
    received = tensor_parallel.all_to_all(group, x.unflatten(0, (group.size(), -1)))
    return received.movedim(0, 2).flatten(2)
