"""Measure the loss on a corpus, with the prefix read both ways and causally on the same targets."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.data.packing import Packing, pack_pairs
from megatron_ext.data.pair_rows import PairReader
from megatron_ext.inference.acceptance import draft_figures, draft_sums, pooled_drafts
from megatron_ext.inference.stages import pipeline_forward
from megatron_ext.masks import Batch, with_causal_prefix
from megatron_ext.models.architecture import Architecture
from megatron_ext.objectives.base import Objective
from megatron_ext.util.errors import UsageError


@torch.no_grad()
def evaluate(
    model: Architecture,
    data: np.ndarray | PairReader,
    *,
    seq_length: int,
    batch_size: int,
    prefix_length: int | str | None = None,
    seed: int = 0,
    objective: Objective | None = None,
    clusters: np.ndarray | None = None,
) -> dict[str, Any]:
    """Score tokens in consecutive rows, or pairs, under `objective` or else the model's own.

    Row `i`'s sample depends on `seed` and `i` alone. Given `HeldOut.clusters`, the result also has
    `by_document`: each one's targets, and its summed losses both ways and causally, `[3, n]`.
    """
    objective = (objective or model.objective).for_evaluation(prefix_length)
    least, most = objective.min_length, model.max_sequence_length
    if batch_size < 1 or not least <= seq_length <= most:
        raise UsageError(f"the batch size must be positive, and the length from {least} to {most}")
    replicas = model.pg_collection.dp
    documents = 1 if clusters is None else len(clusters)
    sums = torch.zeros(3, documents, dtype=torch.float64, device=model.device)
    drafts = sums.new_zeros(3, model.shape.draft_tokens)
    if isinstance(data, PairReader):
        packing = pack_pairs(sizes := data.sizes(), seq_length, seed=0)
        batches = _pair_batches(data, packing, seq_length, batch_size)
        counts = {"pairs_left_out": int((sizes > seq_length).sum())}
        nothing = f"no pair fits a row of {seq_length}: raise --seq-length or --max-tokens"
    else:
        batches, counts = _batches(data, objective, seq_length, batch_size), {}
        nothing = f"the {len(data)} tokens hold nothing to score: give more text"
    for first, length, rows in itertools.islice(batches, replicas.rank(), None, replicas.size()):
        indices = range(first, first + len(rows))
        batch = objective.samples(rows, length, seed, indices)
        causal_spans = with_causal_prefix(batch.spans, objective.block_size)
        values = [
            batch.loss_mask != 0,
            *(_losses(model, batch, x) for x in (batch.spans, causal_spans)),
        ]
        owners = np.zeros(batch.tokens.shape, np.int64)
        if clusters is not None and isinstance(data, PairReader):
            for row, index in zip(owners, indices, strict=True):
                pairs = packing.order[packing.bounds[index] : packing.bounds[index + 1]]
                row[: sizes[pairs].sum()] = clusters[pairs].repeat(sizes[pairs])
        elif clusters is not None:  # a row that was rearranged counts for its first document
            places = np.array(indices)[:, None] * (objective.row_length(seq_length) - 1)
            places = places + 1 + np.arange(length) * objective.continues_text
            owners = clusters.searchsorted(places, "right")
        flat = torch.stack([each.to(sums).flatten() for each in values])
        sums.index_add_(1, torch.from_numpy(owners).flatten().to(model.device), flat)
        if drafts.numel():
            drafts += draft_sums(model, batch, seed, indices).to(drafts)
    if replicas.size() > 1:
        for each in filter(torch.numel, (sums, drafts)):
            dist.all_reduce(each, group=replicas)
    targets, both_ways, causal = sums.sum(1).tolist()
    if not targets:
        raise UsageError(nothing)
    return {
        "objective": str(objective),
        "target_tokens": int(targets),
        **counts,
        "prefix": _figures(both_ways / targets),
        "causal": _figures(causal / targets),
        **draft_figures(drafts),
        **({} if clusters is None else {"by_document": sums.cpu().numpy()}),
    }


def pooled(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join results of `evaluate` into the mean over all of their targets."""
    targets = sum(each["target_tokens"] for each in results)
    figures = {
        "objective": "; ".join(dict.fromkeys(each["objective"] for each in results)),
        "target_tokens": targets,
    }
    if left_out := [each["pairs_left_out"] for each in results if "pairs_left_out" in each]:
        figures["pairs_left_out"] = sum(left_out)
    for name in ("prefix", "causal"):
        total = sum(each[name]["loss"] * each["target_tokens"] for each in results)
        figures[name] = _figures(total / targets)
    return figures | pooled_drafts(results)


def _figures(loss: float) -> dict[str, float]:
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def _losses(model: Architecture, batch: Batch, spans: torch.Tensor) -> torch.Tensor:
    targets = {"labels": batch.labels, "loss_mask": batch.loss_mask}
    return pipeline_forward(model, batch.tokens, batch.position_ids, spans, **targets)


def _pair_batches(
    pairs: PairReader, packing: Packing, length: int, size: int
) -> Iterator[tuple[int, int, Any]]:
    rows = range(len(packing.bounds) - 1)
    for first in rows[::size]:
        yield first, length, [pairs.row(packing, index) for index in rows[first : first + size]]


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
    shorter = range(objective.min_length, length)
    if fitting := bisect.bisect(shorter, len(rest), key=objective.row_length):
        longest = shorter[fitting - 1]
        yield whole, longest, rest[None, : objective.row_length(longest)]
