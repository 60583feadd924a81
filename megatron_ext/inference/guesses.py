"""Show which tokens of a passage a model predicts, so that a reader can judge the model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from megatron_ext.masks import build_batch
from megatron_ext.models.architecture import Architecture
from megatron_ext.tokenizers.base import Tokenizer


@torch.no_grad()
def right_guesses(model: Architecture, passages: torch.Tensor, prefix: int) -> torch.Tensor:
    """Tell whether each token after the prefix is the model's first choice: `[b, s - prefix]`."""
    batch = build_batch(passages, [prefix] * len(passages))
    choices = model(batch.tokens, batch.position_ids, batch.spans).argmax(-1).cpu()
    return (choices == batch.labels)[:, prefix - 1 :]


def marked(tokenizer: Tokenizer, ids: Sequence[int], is_right: Sequence[bool]) -> str:
    """Spell the last `len(is_right)` of `ids`, with «marks» around the right ones."""
    text, done = "", len(ids) - len(is_right)
    for right, run in itertools.groupby(is_right):
        before = tokenizer.decode(ids[:done])  # a token's spelling depends on those before it
        done += len(list(run))
        words = tokenizer.decode(ids[:done])[len(before) :]
        core = words.strip()
        text += words.replace(core, f"«{core}»") if right and core else words
    return text
