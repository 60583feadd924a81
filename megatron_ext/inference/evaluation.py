"""Loss on a corpus, with the prefix read both ways and causally, on the same targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.inference.stages import forward_everywhere
from megatron_ext.models.decoder import SemiAutoregressiveGPT
from megatron_ext.util.errors import UsageError


@torch.no_grad()
def evaluate(
    model: SemiAutoregressiveGPT,
    tokens: np.ndarray,
    *,
    seq_length: int,
    batch_size: int,
    prefix_length: int | str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """`tokens` is cut into consecutive rows. Row `i`'s prefixes depend on `seed` and `i` alone.

    By default they are drawn as in training, and uniformly for a model that was trained without.
    """
    trained = model.objective.prefix_length
    prefix_length = prefix_length or ("uniform" if trained == "none" else trained)
    objective = replace(model.objective, prefix_length=prefix_length, causal_fraction=0.0)
    if batch_size < 1 or not 1 <= seq_length <= model.max_sequence_length:
        raise UsageError(
            f"the batch size must be positive, and the length from 1 to {model.max_sequence_length}"
        )
    replicas = model.pg_collection.dp
    sums = torch.zeros(3, dtype=torch.float64, device=model.device)  # targets, then the two losses
    for turn, (first, rows) in enumerate(_batches(tokens, seq_length, batch_size)):
        if turn % replicas.size() != replicas.rank():
            continue
        prefixes = [objective.draw_prefixes(row, seed, first + n) for n, row in enumerate(rows)]
        batch = objective.batch(rows, prefixes)
        sums[0] += batch.loss_mask.count_nonzero().item()
        for place, spans in enumerate([batch.spans, _causal(batch.spans, objective.block_size)], 1):
            losses = forward_everywhere(
                model,
                batch.tokens,
                batch.position_ids,
                spans,
                labels=batch.labels,
                loss_mask=batch.loss_mask,
            )
            sums[place] += losses.sum(dtype=torch.float64)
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


def _causal(spans: torch.Tensor, block_size: int) -> torch.Tensor:
    """The positions that can see their own label are exactly those that read the prefix."""
    position = torch.arange(spans.shape[1], dtype=torch.int32)
    start, end = spans.unbind(-1)
    return torch.stack([start, torch.where(position + block_size < end, position + 1, end)], dim=-1)


def _batches(tokens: np.ndarray, length: int, size: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each with the number of its first row. A shorter last row comes alone."""
    whole = (len(tokens) - 1) // length
    for first in range(0, whole, size):
        run = tokens[first * length : min(first + size, whole) * length + 1]
        yield first, torch.from_numpy(run.astype(np.int64)).unfold(0, length + 1, length)
    if len(rest := tokens[max(0, whole) * length :]) > 1:
        yield whole, torch.from_numpy(rest.astype(np.int64))[None]
