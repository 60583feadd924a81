"""The decoding loop: each pass reads a row's newest tokens through the cache, and picks the next.

With drafts, a pass reads the newest token and the tokens proposed after it. The model's own logits
accept a run of those and supply one more, so the text does not depend on what was proposed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_ext.inference.passes import Pass, PassInputs
from megatron_ext.inference.replay import forward_passes
from megatron_ext.inference.sampling import Sampler
from megatron_ext.inference.stages import broadcast_tokens, logits_of
from megatron_ext.models.architecture import Architecture
from megatron_ext.ops.plan import send
from megatron_ext.util.errors import UsageError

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


@dataclass(frozen=True)
class Decoding:
    """Says how a batch of prompts is decoded."""

    sampler: Sampler
    until: Until | None = None
    depth: int = 0  # of the drafts
    compiles: bool = False  # the fast paths inside the layers, which takes some seconds
    # Changes one row's logits `[1, vocabulary]`, as a logits processor of transformers does.
    adjust: Callable[[PromptState, Tensor], Tensor] | None = None


def decode(model: Architecture, rows: list[PromptState], how: Decoding) -> None:
    """Extend the rows in place, each at its own pace."""
    block, width = model.objective.block_size, max(row.first_read for row in rows)
    longest = max(row.final_length - row.first_read for row in rows)
    capacity = width + longest + block + how.depth
    waiting: deque[Callable[[], list[list[int]]]] = deque()
    with forward_passes(model, len(rows), capacity, how.depth, how.compiles) as forward:
        # The host queues a pass before it waits for the one before, so the GPU never idles.
        most_waiting = int(forward.is_replayed and not how.adjust)
        for result in _picks(model, rows, forward, how, width, capacity):
            waiting.append(_fetch(result))
            may_be_last = all(len(row.tokens) + len(waiting) >= row.final_length for row in rows)
            while len(waiting) > (0 if may_be_last else most_waiting):
                for row, found in zip(rows, waiting.popleft()(), strict=True):
                    _advance(row, found, block, how.until)
            if all(row.done for row in rows):
                return


def _picks(
    model: Architecture, rows: list[PromptState], forward: Pass, how: Decoding, *sizes: int
) -> Iterator[Tensor]:
    """Run pass after pass. Yield for each row a count, or -1 for broken logits, and the picks."""
    block, depth, sampler = model.objective.block_size, how.depth, how.sampler
    (width, capacity), device = sizes, model.device
    # Left padding puts the prompts' ends in one column.
    prompts = [[0] * (width - row.first_read) + row.tokens[: row.first_read] for row in rows]
    # A prompt may already fill the first positions of the block after it.
    given = [(row.tokens[row.first_read :] + [-1] * block)[:block] for row in rows]
    tables = _training_mask(model, rows, width, capacity)
    tokens, known, positions, spans = (
        send(each, device) for each in (torch.tensor(prompts), torch.tensor(given), *tables)
    )
    each_row = torch.arange(len(rows), device=device)[:, None]
    steps = torch.arange(max(width, block + depth), device=device)
    starts, proposed, odds = torch.zeros_like(each_row), tokens[:, :0], None
    while True:
        read, scored = tokens.shape[1], block + proposed.shape[1]
        columns = starts + steps[:read]
        inputs = PassInputs(tokens, positions[each_row, columns], spans[each_row, columns], columns)
        hidden, logits = forward(inputs, scored)
        is_finite = logits[..., : sampler.vocab_size].amax(-1).isfinite().all(-1, keepdim=True)
        if how.adjust:
            logits = torch.stack([how.adjust(*each) for each in zip(rows, logits, strict=True)])
        picks = broadcast_tokens(model, sampler.verify(logits, proposed, odds))
        if depth:
            accepted = (picks[:, :-1] == proposed).cumprod(1).sum(1, keepdim=True)
            # Only the last accepted position's drafts go through the output layer.
            drafts = hidden[read + depth * accepted + steps[:depth], each_row]
            proposed, odds = sampler.pick(logits_of(model, drafts))
            proposed = broadcast_tokens(model, proposed)
            tokens, count = torch.cat([picks.gather(1, accepted), proposed], 1), accepted + 1
        else:
            tokens = picks.where(known < 0, known) if block > 1 else picks
            known, count = torch.full_like(known, -1), torch.full_like(starts, block)
        # The next pass overwrites the keys of the proposals that were rejected.
        starts = (starts + count + (read - scored)).clamp_(max=capacity - tokens.shape[1])
        yield torch.cat([count.where(is_finite, -1), picks], 1)


def _fetch(result: Tensor) -> Callable[[], list[list[int]]]:
    """Begin to copy a result to the host, and return a function that waits for just that."""
    if not result.is_cuda:
        return result.tolist
    copy, arrived = result.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def wait() -> Any:
        arrived.synchronize()
        return copy.tolist()

    return wait


def _advance(row: PromptState, found: list[int], block: int, until: Until | None) -> None:
    count, *picks = found
    if row.done:
        return
    if count < 0:
        raise UsageError("the model's logits are not finite: check its weights and its dtype")
    row.passes += 1
    if block > 1:
        row.append(picks[(len(row.tokens) - row.first_read) % block :], until)
        return
    for token in picks[:count]:  # one at a time, as `until` sees them without drafts
        row.append([token], until)


def _training_mask(
    model: Architecture, rows: list[PromptState], width: int, columns: int
) -> tuple[Tensor, Tensor]:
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
