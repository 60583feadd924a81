"""One forward pass of decoding, through the key-value caches."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.inference.stages import logits_of, pipeline_forward, pipeline_hidden
from megatron_ext.models.architecture import Architecture
from megatron_ext.models.attention import CacheSlots, SpanAttention
from megatron_ext.objectives.drafts import mask_tokens


class PassInputs(NamedTuple):
    tokens: Tensor  # [b, s]
    positions: Tensor
    spans: Tensor
    columns: Tensor  # of the caches, for each position but the drafts

    def with_drafts(self, anchors: int, depth: int, context: int) -> PassInputs:
        """Append `depth` drafts for each of the last `anchors` positions, anchor by anchor."""
        if not depth:
            return self
        tokens, positions, spans, columns = self
        depths = torch.arange(1, depth + 1, device=tokens.device).repeat(anchors)
        ahead = positions[:, -anchors:].repeat_interleave(depth, dim=1) + depths
        return PassInputs(
            torch.cat([tokens, mask_tokens(depths).expand(len(tokens), -1)], dim=1),
            # A draft beyond the context proposes a token that is never written.
            torch.cat([positions, ahead.clamp(max=context - 1)], dim=1),
            torch.cat([spans, spans[:, -anchors:].repeat_interleave(depth, dim=1)], dim=1),
            columns,
        )


class Pass:
    """Runs passes eagerly, with any model in any layout. The model is inside `decoding`."""

    is_replayed = False

    def __init__(self, model: Architecture, depth: int) -> None:
        self.model, self.depth = model, depth
        self.layers = [each for each in model.modules() if isinstance(each, SpanAttention)]

    def __call__(self, inputs: PassInputs, scored: int) -> tuple[Tensor, Tensor]:
        """Return the hidden states if there are drafts, and the last `scored` positions' logits."""
        inputs = PassInputs(*(each.cpu() for each in inputs))
        inputs = inputs.with_drafts(scored, self.depth, self.model.max_sequence_length)
        if self.depth or self.is_replayed:
            return self.through_slots(inputs, scored, int(inputs.columns.max()) + 1)
        logits = pipeline_forward(self.model, *inputs[:3], last_positions=scored)
        return logits[:0], logits

    def through_slots(self, inputs: PassInputs, scored: int, keys: int) -> tuple[Tensor, Tensor]:
        """Run a pass in which each row is at a place of its own in the caches."""
        caches, read = [each.cache for each in self.layers if each.cache], inputs.columns.shape[1]
        CacheSlots.assign(caches, inputs.columns, keys, self.model.device)
        hidden = pipeline_hidden(self.model, *inputs[:3])
        return hidden, logits_of(self.model, hidden[read - scored : read].transpose(0, 1))
