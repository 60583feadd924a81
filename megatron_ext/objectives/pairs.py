"""The pairs objective reads a prompt as the prefix, and scores the answer and its end token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_ext.masks import Batch
from megatron_ext.objectives.base import Objective, stored
from megatron_ext.objectives.documents import Documents, PrefixAndTarget
from megatron_ext.objectives.drafts import Drafting


@dataclass(frozen=True)
class Pairs(Drafting, PrefixAndTarget):
    name = "pairs"
    reads_pairs = True

    chat: bool = stored("chat", False)
    # The tokens before and after each prompt of the corpus, which its tokenizer asked for.
    prompt_frame: Sequence[list[int]] | None = stored("prompt_frame", None)

    def __post_init__(self) -> None:
        Drafting.__post_init__(self)
        PrefixAndTarget.__post_init__(self)

    def samples(
        self, rows: Sequence[Documents], length: int, seed: int, indices: Sequence[int]
    ) -> Batch:
        return self.with_drafts(self.pack(rows, length), seed, indices)

    def prompt(self, ids: list[int]) -> list[int]:
        before, after = self.prompt_frame or ([], [])
        ids = ids if ids[: len(before)] == before else [*before, *ids]
        return ids if ids[len(ids) - len(after) :] == after else [*ids, *after]

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        return PrefixAndTarget.for_evaluation(replace(self, draft_tokens=0), prefix_length)

    def __str__(self) -> str:
        kind = "pairs from chats" if self.chat else "pairs"
        return f"{kind}, the prompt {self.reading}{self.drafts_in_words}"
