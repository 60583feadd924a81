"""Continue prompts a block at a time, with a key-value cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from megatron_ext.inference.sampling import Sampler
from megatron_ext.inference.stages import broadcast_tokens, pipeline_forward
from megatron_ext.masks import visible_length
from megatron_ext.models.architecture import Architecture
from megatron_ext.util.errors import UsageError


@dataclass
class _PromptState:
    """Holds one prompt's state during decoding."""

    tokens: list[int]  # the prompt, then its continuation
    prompt_length: int
    prefix: int
    first_read: int  # the first step reads the prompt up to its last block boundary
    final_length: int

    @property
    def done(self) -> bool:
        return len(self.tokens) >= self.final_length

    def accept(self, block: list[int], start: int, stop_ids: set[int | None]) -> None:
        """Append the block that was predicted for the positions from `start` on.

        Positions that the prompt already fills are skipped.
        """
        for token in block[len(self.tokens) - start :]:
            if token in stop_ids:
                self.final_length = len(self.tokens)
            if self.done:
                return
            self.tokens.append(token)


def generate(
    model: Architecture,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    vocab_size: int | None = None,
    until: Callable[[list[int]], bool] | None = None,
) -> list[list[int]]:
    """Return the continuation of each prompt. Greedy, unless a sampling option is given.

    The prompt is the prefix, as far as `model.objective` has one: all of it, its first N tokens
    after training with a fixed length N, or none of it after causal training. After
    span corruption or UL2 it is framed as a corrupted text, and its spans are the continuation.

    A continuation ends after `max_new_tokens`, before `model.end_token_id`, or when it and the
    prompt fill a training row, the model's context plus one token. A prompt longer than the
    context is refused. One shorter than a block, such as an empty one, is read as if end tokens
    came before it, and is refused if the model never learned to go on after them.

    Only ids below `vocab_size` are drawn: give the tokenizer's, where the model's is larger.
    `until` is shown a continuation after each step, and ends it by returning true.
    """
    sample = Sampler(temperature, top_k, top_p, seed)
    if max_new_tokens < 0:
        raise UsageError(f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    rows = []
    for number, prompt in enumerate(prompts, 1):
        try:
            rows.append(_initial_state(model, _token_ids(model, prompt), max_new_tokens))
        except UsageError as error:
            raise UsageError(f"prompt {number}: {error}" if len(prompts) > 1 else error) from None
    if not all(row.done for row in rows):
        _decode(model, rows, lambda logits: sample(logits[..., :vocab_size]), until)
    return [row.tokens[row.prompt_length :] for row in rows]


def _token_ids(model: Architecture, prompt: Sequence[int]) -> list[int]:
    try:
        ids = [operator.index(token) for token in prompt]
    except TypeError:
        raise UsageError("prompts must be a list of lists of token ids") from None
    if outside := [token for token in ids if not 0 <= token < model.shape.vocab_size]:
        raise UsageError(f"token ids must lie in [0, {model.shape.vocab_size}), not {outside[0]}")
    ids = model.objective.prompt(ids)
    if len(ids) > model.max_sequence_length:
        raise UsageError(
            f"the prompt has {len(ids)} tokens, but the model reads at most "
            f"{model.max_sequence_length}: shorten it"
        )
    return ids


def _initial_state(model: Architecture, prompt: list[int], max_new_tokens: int) -> _PromptState:
    """Prepare a prompt for decoding: fill it up to a block, and find its prefix."""
    objective, block = model.objective, model.objective.block_size
    visible = len(prompt)
    if objective.splitting_id in prompt:
        visible = prompt[::-1].index(objective.splitting_id)
    if visible < block:
        if model.end_token_id is None or not objective.predicts_after_end:
            raise UsageError(
                f"this model needs a prompt of at least {block} token(s) to start a document, "
                f"not {visible}: lengthen it"
            )
        prompt, visible = [model.end_token_id] * (block - visible) + prompt, block
    prefix = objective.prompt_prefix(visible)
    # The last whole block ends where the span of the position one block from the end does.
    boundary = int(visible_length(torch.tensor(visible - block), torch.tensor(prefix), block))
    return _PromptState(
        tokens=prompt,
        prompt_length=len(prompt),
        prefix=prefix,
        first_read=len(prompt) - visible + boundary,
        final_length=min(len(prompt) + max_new_tokens, model.max_sequence_length + 1),
    )


def _decode(
    model: Architecture,
    rows: list[_PromptState],
    sample: Callable[[torch.Tensor], torch.Tensor],
    until: Callable[[list[int]], bool] | None,
) -> None:
    """Extend the rows in place. Left padding puts every row's newest block in the same columns."""
    block, stop_ids = model.objective.block_size, {model.end_token_id, *model.objective.stop_ids}
    width = max(row.first_read for row in rows)
    steps = max(-(-(row.final_length - row.first_read) // block) for row in rows)
    columns = width + block * (steps - 1)
    position_ids, spans = _training_mask(model, rows, width, columns)
    inputs = [[0] * (width - row.first_read) + row.tokens[: row.first_read] for row in rows]
    with _decoding(model, columns):
        for step in range(steps):
            stop = width + block * step
            new = slice(stop - len(inputs[0]), stop)
            step_inputs = torch.tensor(inputs), position_ids[:, new], spans[:, new]
            logits = pipeline_forward(model, *step_inputs, last_positions=block)
            inputs = []
            for row, predicted in zip(
                rows, broadcast_tokens(model, sample(logits)).tolist(), strict=True
            ):
                start = row.first_read + block * step
                row.accept(predicted, start, stop_ids)
                if until and not row.done and until(row.tokens[row.prompt_length :]):
                    row.final_length = len(row.tokens)
                inputs.append((row.tokens[start : start + block] + [0] * block)[:block])
            if all(row.done for row in rows):
                return


def _training_mask(
    model: Architecture, rows: list[_PromptState], width: int, columns: int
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
def _decoding(model: Architecture, capacity: int) -> Iterator[None]:
    """Run in evaluation mode with a key-value cache, then restore the model."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), model.decoding(capacity):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
