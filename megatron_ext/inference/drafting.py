"""Write several tokens a pass: each pass verifies the last proposals and makes the next ones.

A pass reads a row's newest token and the tokens proposed after it. The model's own logits accept
a run of them and supply one more token, so the text does not depend on what was proposed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.inference.decoding import PromptState, Until, cached_evaluation, training_mask
from megatron_ext.inference.sampling import Sampler
from megatron_ext.inference.stages import broadcast_tokens, pipeline_head
from megatron_ext.models.architecture import Architecture
from megatron_ext.models.attention import CacheSlots


class Lookup(NamedTuple):
    """A lookup proposes tokens in place of the model's drafts, such as by matching n-grams.

    `propose` is given a row's tokens so far, with the prompt, and must not change them. It returns
    the tokens that may follow, or none, and must return the same on every rank.
    """

    propose: Callable[[list[int]], Sequence[int]]
    most: int  # further tokens of a proposal are dropped

    def proposals(self, rows: list[PromptState]) -> list[list[int]]:
        """Return a proposal for each row. Short ones are filled up with 0, as one more guess."""
        found = [[] if row.done else list(self.propose(row.tokens))[: self.most] for row in rows]
        longest = max(map(len, found))
        return [tokens + [0] * (longest - len(tokens)) for tokens in found]


def decode_with_proposals(
    model: Architecture,
    rows: list[PromptState],
    sampler: Sampler,
    until: Until | None,
    lookup: Lookup | None = None,
) -> None:
    """Extend the rows in place, each at its own pace, from the model's drafts or from `lookup`."""
    most, depth = (lookup.most, 0) if lookup else (model.shape.draft_tokens,) * 2
    width = max(len(row.tokens) for row in rows)
    capacity = width + max(row.final_length - len(row.tokens) for row in rows) + most
    positions, spans = training_mask(model, rows, width, capacity)
    # Left padding puts the prompts' ends in one column. From then on a row's next pass starts at
    # its newest token, and so overwrites the keys of the proposals that were rejected.
    inputs = [[0] * (width - len(row.tokens)) + row.tokens for row in rows]
    starts = [0] * len(rows)
    proposals: list[list[int]] = [[] for _ in rows]
    proposal_odds = None
    each_row = torch.arange(len(rows))[:, None]
    with cached_evaluation(model, capacity) as caches:
        while True:
            read, verified = len(inputs[0]), len(proposals[0]) + 1
            columns = torch.tensor(starts)[:, None] + torch.arange(read)
            CacheSlots.assign(caches, columns, max(starts) + read, model.device)
            own = torch.tensor(inputs), positions[each_row, columns], spans[each_row, columns]
            logits_at = pipeline_head(model, *_with_drafts(model, *own, verified, depth))

            logits = logits_at(each_row, torch.arange(read - verified, read))
            picks = broadcast_tokens(model, sampler.verify(logits, proposals, proposal_odds))
            accepted = [
                _advance(*each, until) for each in zip(rows, picks.tolist(), proposals, strict=True)
            ]
            if all(row.done for row in rows):
                return

            if lookup:
                proposals = lookup.proposals(rows)
            else:  # only the last accepted position's drafts go through the output layer
                drafts = read + depth * torch.tensor(accepted)[:, None] + torch.arange(depth)
                drawn, proposal_odds = sampler.propose(logits_at(each_row, drafts))
                proposals = broadcast_tokens(model, drawn).tolist()
            inputs = [row.tokens[-1:] + ids for row, ids in zip(rows, proposals, strict=True)]
            starts = [width + len(row.tokens) - row.prompt_length - 1 for row in rows]


def _with_drafts(
    model: Architecture, tokens: Tensor, positions: Tensor, spans: Tensor, anchors: int, depth: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Append `depth` drafts for each of the last `anchors` positions, anchor by anchor."""
    depths = torch.arange(1, depth + 1).repeat(anchors)
    ahead = positions[:, -anchors:].repeat_interleave(depth, dim=1) + depths
    # A draft beyond the context proposes a token that is never written, so any position will do.
    ahead = ahead.clamp(max=model.max_sequence_length - 1)
    return (
        torch.cat([tokens, -depths.expand(len(tokens), -1)], dim=1),
        torch.cat([positions, ahead], dim=1),
        torch.cat([spans, spans[:, -anchors:].repeat_interleave(depth, dim=1)], dim=1),
    )


def _advance(row: PromptState, picks: list[int], proposals: list[int], until: Until | None) -> int:
    """Append the picks up to the first that is not its proposal, and count the accepted ones."""
    accepted = 0
    while accepted < len(proposals) and picks[accepted] == proposals[accepted]:
        accepted += 1
    if not row.done:
        row.passes += 1
    for token in picks[: accepted + 1]:  # one at a time, as `until` sees them in plain decoding
        row.append([token], until)
    return accepted
