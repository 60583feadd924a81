"""Loss on a corpus, with the prefix read both ways and causally, on the same targets."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.inference.stages import pipeline_forward
from megatron_ext.masks import Batch, with_causal_prefix
from megatron_ext.models.architecture import Architecture
from megatron_ext.objectives.base import Objective
from megatron_ext.util.errors import UsageError


@torch.no_grad()
def evaluate(
    model: Architecture,
    tokens: np.ndarray,
    *,
    seq_length: int,
    batch_size: int,
    prefix_length: int | str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Score `tokens` in consecutive rows. Row `i`'s sample depends on `seed` and `i` alone."""
    objective = model.objective.for_evaluation(prefix_length)
    if batch_size < 1 or not 1 <= seq_length <= model.max_sequence_length:
        raise UsageError(
            f"the batch size must be positive, and the length from 1 to {model.max_sequence_length}"
        )
    replicas = model.pg_collection.dp
    sums = torch.zeros(3, dtype=torch.float64, device=model.device)  # targets, then the two losses
    batches = _batches(tokens, objective, seq_length, batch_size)
    for first, length, rows in itertools.islice(batches, replicas.rank(), None, replicas.size()):
        batch = objective.samples(rows, length, seed, range(first, first + len(rows)))
        sums[0] += batch.loss_mask.count_nonzero().item()
        sums[1] += _total_loss(model, batch, batch.spans)
        sums[2] += _total_loss(model, batch, with_causal_prefix(batch.spans, objective.block_size))
    if replicas.size() > 1:
        dist.all_reduce(sums, group=replicas)
    targets, both_ways, causal = sums.tolist()
    if not targets:
        raise UsageError(f"the {len(tokens)} tokens hold nothing to score: give more text")
    return {
        "objective": str(objective),
        "target_tokens": int(targets),
        "prefix": _figures(both_ways / targets),
        "causal": _figures(causal / targets),
    }


def _figures(loss: float) -> dict[str, float]:
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def _total_loss(model: Architecture, batch: Batch, spans: torch.Tensor) -> torch.Tensor:
    targets = {"labels": batch.labels, "loss_mask": batch.loss_mask}
    losses = pipeline_forward(model, batch.tokens, batch.position_ids, spans, **targets)
    return losses.sum(dtype=torch.float64)


def _batches(
    tokens: np.ndarray, objective: Objective, length: int, size: int
) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Yield (first row's index, sample length, rows). A shorter last row comes alone."""
    stride = objective.row_length(length) - 1  # rows overlap by one token, as Megatron's do
    whole = max(0, len(tokens) - 1) // stride
    for first in range(0, whole, size):
        run = tokens[first * stride : min(first + size, whole) * stride + 1]
        yield first, length, torch.from_numpy(run.astype(np.int64)).unfold(0, stride + 1, stride)
    rest = torch.from_numpy(tokens[whole * stride :].astype(np.int64))
    if longest := bisect.bisect(range(1, length), len(rest), key=objective.row_length):
        yield whole, longest, rest[None, : objective.row_length(longest)]
