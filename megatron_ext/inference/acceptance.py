"""Measure how often a model's drafts agree with the model itself, on given text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from megatron_ext.inference.stages import logits_of, pipeline_hidden
from megatron_ext.masks import Batch, with_causal_prefix
from megatron_ext.models.architecture import Architecture
from megatron_ext.objectives.drafts import append_drafts, draw_anchors

POSITIONS_PER_ANCHOR = 4
ANCHORS_AT_ONCE = 64  # whose logits are in memory


def draft_sums(
    model: Architecture, batch: Batch, seed: int, indices: Sequence[int]
) -> torch.Tensor:
    """Sum, for each depth, the scored drafts, the accepted ones and their losses: `[3, depths]`.

    A draft is accepted if it and those before it are the model's own first choices. Collective.
    """
    depth, length = model.shape.draft_tokens, batch.tokens.shape[1]
    if model.objective.prompt_prefix(length) == 1:  # as it reads a prompt in generation
        batch = batch._replace(spans=with_causal_prefix(batch.spans, 1))
    anchors = draw_anchors(batch, max(1, length // POSITIONS_PER_ANCHOR), seed, indices)
    batch = append_drafts(batch, anchors, depth)
    hidden = pipeline_hidden(model, batch.tokens, batch.position_ids, batch.spans)
    sums, depths = torch.zeros(3, depth, dtype=torch.float64), torch.arange(depth)
    for some in (anchors >= 0).nonzero().split(ANCHORS_AT_ONCE):
        rows, numbers = some.T[..., None]
        drafts = length + numbers * depth + depths  # [anchors, depths]
        sources = (anchors[rows, numbers] + 1 + depths).clamp(max=length - 1)
        logits = logits_of(model, hidden[drafts, rows])
        choices = logits_of(model, hidden[sources, rows]).argmax(-1)
        labels = batch.labels[rows, drafts].to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none").cpu()
        is_scored = batch.loss_mask[rows, drafts] != 0
        is_accepted = (logits.argmax(-1) == choices).cpu().cummin(-1).values
        sums += torch.stack([is_scored, is_accepted & is_scored, losses.where(is_scored, 0)]).sum(1)
    return sums


def draft_figures(sums: torch.Tensor) -> dict[str, Any]:
    """Turn the sums into the figures of `sagpt eval`, or into none for a model without drafts."""
    drafts = [
        {"depth": depth, "positions": int(n), "acceptance": accepted / n, "loss": loss / n}
        for depth, (n, accepted, loss) in enumerate(sums.T.tolist(), 1)
        if n
    ]
    tokens = sum((each["acceptance"] for each in drafts), 1)
    return {"drafts": drafts, "tokens_per_pass": tokens} if drafts else {}


def pooled_drafts(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the figures of several corpora."""
    drafts = [each for result in results for each in result.get("drafts", ())]
    sums = torch.zeros(3, max((each["depth"] for each in drafts), default=0), dtype=torch.float64)
    for each in drafts:
        means = sums.new_tensor([1, each["acceptance"], each["loss"]])
        sums[:, each["depth"] - 1] += each["positions"] * means
    return draft_figures(sums)
