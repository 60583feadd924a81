"""Hold what plain decoding and decoding with drafts share: a prompt's state, mask and cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from megatron_ext.models.architecture import Architecture
from megatron_ext.models.attention import KeyValueCache, SpanAttention

Until = Callable[[list[int]], bool]


@dataclass
class PromptState:
    """Holds one prompt's state during decoding, and its result afterwards."""

    tokens: list[int]  # the prompt, then its continuation
    prompt_length: int
    prefix: int
    first_read: int  # the first step reads the prompt up to its last block boundary
    final_length: int
    stop_ids: set[int | None]
    passes: int = 0  # the forward passes that it took part in, the prompt's among them
    written: int = 0  # the tokens that they gave it, with the end token if one stopped it

    @property
    def done(self) -> bool:
        return len(self.tokens) >= self.final_length

    @property
    def continuation(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def append(self, tokens: list[int], until: Until | None) -> None:
        """Append tokens up to the continuation's end, and then ask `until` whether to go on."""
        for token in tokens:
            if self.done:
                return
            self.written += 1
            if token in self.stop_ids:
                self.final_length = len(self.tokens)
            else:
                self.tokens.append(token)
        if until and not self.done and until(self.continuation):
            self.final_length = len(self.tokens)


def training_mask(
    model: Architecture, rows: list[PromptState], width: int, columns: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Build position ids and spans for all steps. Padding and overflow get empty spans."""
    position_ids = torch.zeros(len(rows), columns, dtype=torch.int64)
    spans = torch.zeros(len(rows), columns, 2, dtype=torch.int32)
    for index, row in enumerate(rows):
        padding = width - row.first_read
        length = min(columns - padding, model.max_sequence_length)
        # The mask depends on tokens only through the end token, and that stops a continuation.
        tokens = (row.tokens + [-1] * length)[: length + 1]
        batch = model.objective.batch(torch.tensor([tokens]), [row.prefix])
        position_ids[index, padding : padding + length] = batch.position_ids[0]
        spans[index, padding : padding + length] = batch.spans[0] + padding
    return position_ids, spans


@contextmanager
def cached_evaluation(model: Architecture, capacity: int) -> Iterator[list[KeyValueCache]]:
    """Run in evaluation mode with this stage's key-value caches, then restore the model."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), model.decoding(capacity):
            yield [each.cache for each in modes if isinstance(each, SpanAttention) and each.cache]
    finally:
        for module, training in modes.items():
            module.training = training
