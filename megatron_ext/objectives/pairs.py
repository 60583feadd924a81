"""The pairs objective reads a prompt as the prefix, and scores the answer and its end token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_ext.masks import Batch, with_causal_prefix
from megatron_ext.objectives.base import Objective, option, sample_random, stored
from megatron_ext.objectives.documents import Documents, PrefixAndTarget
from megatron_ext.objectives.drafts import Drafting
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class Pairs(Drafting, PrefixAndTarget):
    name = "pairs"
    reads_pairs = True

    causal_fraction: float = option("--causal-fraction", 0.0)
    chat: bool = stored("chat", False)
    # The tokens before and after each prompt of the corpus, which its tokenizer asked for.
    prompt_frame: Sequence[list[int]] | None = stored("prompt_frame", None)

    def __post_init__(self) -> None:
        Drafting.__post_init__(self)
        PrefixAndTarget.__post_init__(self)
        if not 0 <= self.causal_fraction <= 1:
            raise UsageError(f"--causal-fraction must lie in [0, 1], not {self.causal_fraction}")

    def samples(
        self, rows: Sequence[Documents], length: int, seed: int, indices: Sequence[int]
    ) -> Batch:
        batch = self.pack(rows, length)
        if self.causal_fraction:
            causal = [sample_random(seed, index)() < self.causal_fraction for index in indices]
            batch.spans[causal] = with_causal_prefix(batch.spans[causal], 1)
        return self.with_drafts(batch, seed, indices)

    def prompt_prefix(self, prompt_length: int) -> int:
        return 1 if self.causal_fraction == 1 else super().prompt_prefix(prompt_length)

    def prompt(self, ids: list[int]) -> list[int]:
        before, after = self.prompt_frame or ([], [])
        ids = ids if ids[: len(before)] == before else [*before, *ids]
        return ids if ids[len(ids) - len(after) :] == after else [*ids, *after]

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        plain = replace(self, draft_tokens=0, causal_fraction=0.0)
        return PrefixAndTarget.for_evaluation(plain, prefix_length)

    def __str__(self) -> str:
        kind = "pairs from chats" if self.chat else "pairs"
        share = (
            f", but causally in {self.causal_fraction:.0%} of rows" if self.causal_fraction else ""
        )
        return f"{kind}, the prompt {self.reading}{share}{self.drafts_in_words}"
