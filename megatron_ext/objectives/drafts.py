"""Drafts are extra positions after a row, which ask what later positions will predict.

Draft `k` of the anchor `i` holds the mask token `-k`, has the span of `i` and its position id plus
`k`, and is labelled as position `i + k` is. No position sees a draft. docs/drafts.md has a picture.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megatron_ext.config.shape import anchor_count
from megatron_ext.masks import Batch
from megatron_ext.objectives.base import Objective, option
from megatron_ext.util.errors import UsageError

SPARE = -1  # in place of an anchor, where a row has too few scored positions


@dataclass(frozen=True, kw_only=True)
class Drafting(Objective):
    """This is an objective that can add drafts to its samples."""

    draft_tokens: int = option("--draft-tokens", 0)
    draft_anchors: int | None = option("--draft-anchors", None)
    draft_weight: float = option(
        "--draft-weight", 0.25, type=float, help="of a draft, against a token's 1 (default: 0.25)"
    )
    draft_labels: str = option(
        "--draft-labels",
        "text",
        choices=("text", "model"),
        help="whether a draft learns the text's token or the model's own first choice "
        "(default: text, and model with --draft-adapter-rank)",
    )

    def __post_init__(self) -> None:
        if not 0 < self.draft_weight < math.inf:
            raise UsageError(f"--draft-weight must be finite and above 0, not {self.draft_weight}")
        if self.draft_tokens and self.block_size > 1:
            raise UsageError("--draft-tokens needs --block-size 1: drop one of them")

    def anchors(self, length: int) -> int:
        """Count the anchors in a row of `length` positions."""
        return anchor_count(self.draft_anchors, length) if self.draft_tokens else 0

    def positions(self, length: int) -> int:
        return length + self.anchors(length) * self.draft_tokens

    def with_drafts(self, batch: Batch, seed: int, indices: Sequence[int]) -> Batch:
        """Add this objective's drafts, if it has any, to the samples at `indices`."""
        if not self.draft_tokens:
            return batch
        anchors = draw_anchors(batch, self.anchors(batch.tokens.shape[1]), seed, indices)
        return append_drafts(batch, anchors, self.draft_tokens, self.draft_weight)

    @property
    def loss_groups(self) -> Sequence[str]:
        depths = [f"draft_{depth}" for depth in range(1, self.draft_tokens + 1)]
        return ["next_token", *depths] if depths else ()

    def group_positions(self, batch: Batch) -> torch.Tensor:
        return draft_depths(batch.tokens)[..., None] == torch.arange(len(self.loss_groups))

    def label_sources(self, batch: Batch) -> torch.Tensor | None:
        if not self.draft_tokens or self.draft_labels == "text":
            return None
        depths = draft_depths(batch.tokens)
        anchors = batch.spans[..., 1] - 1  # a scored position is the last that it sees
        return torch.where((depths > 0) & (batch.loss_mask != 0), anchors + depths, -1)

    def record(self) -> dict[str, Any]:
        settings = super().record().items()
        return {k: v for k, v in settings if self.draft_tokens or not k.startswith("draft_")}

    @property
    def drafts_in_words(self) -> str:
        """Describe the drafts, as the end of the objective's own description."""
        if not self.draft_tokens:
            return ""
        anchors = f"{self.draft_anchors} anchors a row" if self.draft_anchors else "each anchor"
        labels = "the text" if self.draft_labels == "text" else "the model's own choices"
        return (
            f"; {self.draft_tokens} drafts on {anchors}, of weight {self.draft_weight:g}, "
            f"labelled by {labels}"
        )


def mask_tokens(depths: torch.Tensor) -> torch.Tensor:
    """Return the ids that stand for drafts at these depths. Only this module knows their form."""
    return -depths


def draft_depths(tokens: torch.Tensor) -> torch.Tensor:
    """Return each position's depth as a draft, which is 0 for the row's own positions."""
    return tokens.neg().clamp(min=0)


def draw_anchors(batch: Batch, count: int, seed: int, indices: Sequence[int]) -> torch.Tensor:
    """Draw `[b, count]` different anchors in rising order, among those with a draft to score."""
    anchors = torch.full((len(indices), count), SPARE)
    for row, (is_useful, index) in enumerate(zip(_goes_on(batch), indices, strict=True)):
        # A stream of its own, so that a sample's prefixes are those of a run without drafts.
        draw = random.Random(f"{seed}/{index}/anchors").random
        candidates = is_useful.nonzero()[:, 0].tolist()
        chosen = sorted(sorted(candidates, key=lambda _: draw())[:count])
        anchors[row, : len(chosen)] = torch.tensor(chosen, dtype=torch.int64)
    return anchors


def append_drafts(batch: Batch, anchors: torch.Tensor, depth: int, weight: float = 1.0) -> Batch:
    """Append drafts 1 to `depth` for each of the `anchors`, `[b, count]`.

    A draft is scored if every position from its anchor to its own is scored, in one document.
    """
    rows, length = batch.tokens.shape
    is_spare = anchors == SPARE
    # A spare repeats the row's last anchor, so that the kernels meet no span of a new kind.
    anchors = torch.where(is_spare, anchors.amax(1, keepdim=True).clamp(min=0), anchors)
    row, anchors = torch.arange(rows)[:, None, None], anchors[..., None]
    depths = torch.arange(1, depth + 1).expand(*is_spare.shape, depth)  # [b, count, depth]
    places = (anchors + depths).clamp(max=length - 1)
    links = _goes_on(batch)[row, (anchors + depths - 1).clamp(max=length - 1)]
    is_scored = links.cummin(-1).values & ~is_spare[..., None]
    drafts = Batch(
        tokens=mask_tokens(depths),
        position_ids=batch.position_ids[row, torch.where(is_scored, places, anchors)],
        labels=batch.labels[row, places],
        loss_mask=batch.loss_mask[row, places] * is_scored * weight,
        spans=batch.spans[row, anchors.expand_as(depths)],
    )
    joined = (torch.cat([x, y.flatten(1, 2)], 1) for x, y in zip(batch, drafts, strict=True))
    return Batch(*joined)


def _goes_on(batch: Batch) -> torch.Tensor:
    """Tell for each position whether it and the next are scored positions of one document."""
    scored, start, ids = batch.loss_mask != 0, batch.spans[..., 0], batch.position_ids
    goes_on = scored[:, :-1] & scored[:, 1:] & (start.diff() == 0) & (ids.diff() == 1)
    return torch.nn.functional.pad(goes_on, (0, 1))
