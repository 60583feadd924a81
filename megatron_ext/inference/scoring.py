"""Compute the log-likelihood of answers, each with its context as the prefix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from megatron_ext.inference.stages import pipeline_forward
from megatron_ext.models.architecture import Architecture
from megatron_ext.objectives.base import Objective
from megatron_ext.util.errors import UsageError


class QuestionAndAnswer(NamedTuple):
    context: list[int]
    answer: list[int]


@torch.no_grad()
def score_answers(
    model: Architecture, questions: Sequence[QuestionAndAnswer], eod_id: int
) -> list[tuple[float, bool]]:
    """Return each answer's log-likelihood and whether it is greedy, from one forward pass."""
    objective = replace(model.objective, eod_id=None)  # a question is one document
    block = objective.block_size
    start = model.objective.answer_start  # it is given, and not scored
    answers = [start + answer for _, answer in questions]
    contexts = [_fit_context(model, question, eod_id) for question in questions]
    rows = [context + answer for context, answer in zip(contexts, answers, strict=True)]
    # Padding comes after the answer, where no scored position sees it.
    width = max(block + 1, *map(len, rows))
    tokens = torch.tensor([row + [eod_id] * (width - len(row)) for row in rows])
    batch = objective.batch(tokens, [objective.prompt_prefix(len(ids)) for ids in contexts])
    shortest = min(width - 1, *map(len, contexts))
    positions = width - 1 - (shortest - block)  # a token is predicted one block before it
    logits = pipeline_forward(
        model, batch.tokens, batch.position_ids, batch.spans, last_positions=positions
    )
    return [
        _score(row[len(context) + len(start) - shortest :][: len(answer)], answer)
        for row, context, (_, answer) in zip(logits, contexts, questions, strict=True)
    ]


def cut_prompt(objective: Objective, ids: list[int], room: int) -> list[int]:
    """Drop the beginning of a prompt until it fits `room` with the tokens that frame it."""
    while ids and (excess := len(objective.prompt(ids)) - room) > 0:
        ids = ids[excess:]
    return ids


def _fit_context(model: Architecture, question: QuestionAndAnswer, eod_id: int) -> list[int]:
    """Frame a context. Fill a short one up to a block, and cut off the beginning of a long one."""
    (context, answer), objective, block = question, model.objective, model.objective.block_size
    room = model.max_sequence_length + 1 - len(objective.answer_start) - len(answer)
    context = objective.prompt(cut_prompt(objective, context, room))
    if room < max(block, len(context)):
        raise UsageError(f"an answer of {len(answer)} tokens does not fit the model's context")
    return [eod_id] * (block - len(context)) + context


def _score(logits: torch.Tensor, answer: list[int]) -> tuple[float, bool]:
    wanted = torch.tensor(answer, dtype=torch.int64, device=logits.device)
    loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")
    return -float(loss), torch.equal(logits.argmax(-1), wanted)
