"""Continue prompts with a key-value cache: a block at a time, or several tokens with drafts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from megatron_ext.inference.decoding import PromptState, Until, cached_evaluation, training_mask
from megatron_ext.inference.drafting import Lookup, decode_with_proposals
from megatron_ext.inference.sampling import Sampler
from megatron_ext.inference.stages import broadcast_tokens, pipeline_forward
from megatron_ext.masks import visible_length
from megatron_ext.models.architecture import Architecture
from megatron_ext.util.errors import UsageError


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
    drafts: bool = True,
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

    A model with drafts writes several tokens a pass, and shows `until` each of them. Greedy text
    is that of plain decoding, which `drafts=False` asks for. Sampled text has the same
    distribution, but a seed gives another sample of it.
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
    until: Until | None = None,
    drafts: bool = True,
    lookup: Lookup | None = None,
) -> list[PromptState]:
    """Do the work of `generate`, and return each prompt's `continuation`, `passes` and `written`.

    This is the internal entry for commands and benchmarks. With a `lookup`, its proposals are
    verified in place of the model's drafts, and no draft position is computed. That works with any
    decoder of block size 1.
    """
    if lookup and (model.objective.block_size > 1 or model.any_length):
        raise UsageError("proposals can be verified only by a decoder with a block size of 1")
    if max_new_tokens < 0:
        raise UsageError(f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    rows = []
    for number, prompt in enumerate(prompts, 1):
        try:
            rows.append(_initial_state(model, _token_ids(model, prompt), max_new_tokens))
        except UsageError as error:
            raise UsageError(f"prompt {number}: {error}" if len(prompts) > 1 else error) from None
    if all(row.done for row in rows):
        return rows
    if lookup or (drafts and model.shape.draft_tokens):
        decode_with_proposals(model, rows, sampler, until, lookup)
    else:
        _decode(model, rows, sampler, until)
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


def _initial_state(model: Architecture, prompt: list[int], max_new_tokens: int) -> PromptState:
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
    further_ends = model.origin.stop_ids if model.origin else []
    return PromptState(
        tokens=prompt,
        prompt_length=len(prompt),
        prefix=prefix,
        first_read=len(prompt) - visible + boundary,
        final_length=min(len(prompt) + max_new_tokens, model.max_sequence_length + 1),
        stop_ids={model.end_token_id, *objective.stop_ids, *further_ends},
    )


def _decode(
    model: Architecture, rows: list[PromptState], sample: Sampler, until: Until | None
) -> None:
    """Extend the rows in place. Left padding puts every row's newest block in the same columns."""
    block = model.objective.block_size
    width = max(row.first_read for row in rows)
    steps = max(-(-(row.final_length - row.first_read) // block) for row in rows)
    columns = width + block * (steps - 1)
    position_ids, spans = training_mask(model, rows, width, columns)
    inputs = [[0] * (width - row.first_read) + row.tokens[: row.first_read] for row in rows]
    with cached_evaluation(model, columns):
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
                if not row.done:
                    row.passes += 1
                    # The prompt may already fill the block's first positions.
                    row.append(predicted[len(row.tokens) - start :], until)
                inputs.append((row.tokens[start : start + block] + [0] * block)[:block])
            if all(row.done for row in rows):
                return
