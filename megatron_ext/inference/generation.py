"""Continue prompts with a key-value cache: a block at a time, or several tokens with drafts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from megatron_ext.inference.decoding import Decoding, PromptState, decode
from megatron_ext.inference.sampling import Sampler
from megatron_ext.masks import visible_length
from megatron_ext.models.architecture import Architecture
from megatron_ext.util.errors import UsageError

# Up to this many positions, a pass takes a GPU the time of reading the weights, and no more.
FREE_POSITIONS = 128
COMPILED_FROM = 100  # new tokens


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
    drafts: bool | None = None,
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

    With drafts a model writes several tokens a pass, and shows `until` each of them. They are used
    where they pay, in small batches on a GPU, unless `drafts` says otherwise. Greedy text is that
    of plain decoding. Sampled text has the same distribution, but a seed gives another sample.
    """
    sampler = Sampler(temperature, top_k, top_p, seed, vocab_size)
    rows = continue_prompts(model, prompts, max_new_tokens, sampler, until=until, drafts=drafts)
    return [row.continuation for row in rows]


def continue_prompts(
    model: Architecture,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler,
    *,
    drafts: bool | None = None,
    **options: Any,
) -> list[PromptState]:
    """Do the work of `generate`, and return each prompt's `continuation`, `passes` and `written`.

    This is the internal entry for commands and benchmarks. `options` are those of `Decoding`.
    """
    if max_new_tokens < 0:
        raise UsageError(f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    rows = []
    for number, prompt in enumerate(prompts, 1):
        try:
            rows.append(initial_state(model, prompt, max_new_tokens))
        except UsageError as error:
            raise UsageError(f"prompt {number}: {error}" if len(prompts) > 1 else error) from None
    depth = model.shape.draft_tokens
    if drafts is None:
        drafts = model.device.type == "cuda" and len(rows) * (depth + 1) ** 2 <= FREE_POSITIONS
    options = {"compiles": max_new_tokens >= COMPILED_FROM} | options
    if not all(row.done for row in rows):
        decode(model, rows, Decoding(sampler, depth=depth if drafts else 0, **options))
    return rows


def tokens_per_pass(rows: Sequence[PromptState]) -> float:
    """Return the mean of the tokens that a pass gave one prompt, or 0 if there was no pass."""
    return sum(row.written for row in rows) / max(1, sum(row.passes for row in rows))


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


def initial_state(model: Architecture, ids: Sequence[int], max_new_tokens: int) -> PromptState:
    """Prepare a prompt for decoding: frame it, fill it up to a block, and find its prefix."""
    prompt = _token_ids(model, ids)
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
    further_ends = model.origin.stop_ids if model.origin else []
    return PromptState(
        tokens=prompt,
        prompt_length=len(prompt),
        prefix=prefix,
        first_read=len(prompt) - visible + boundary,
        final_length=min(len(prompt) + max_new_tokens, model.max_sequence_length + 1),
        stop_ids={model.end_token_id, *objective.stop_ids, *further_ends},
    )
