"""The pairs objective reads a prompt as the prefix, and scores the answer and its end token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.masks import Batch
from megatron_ext.objectives.base import stored
from megatron_ext.objectives.documents import Documents, PrefixAndTarget


@dataclass(frozen=True)
class Pairs(PrefixAndTarget):
    name = "pairs"
    reads_pairs = True

    chat: bool = stored("chat", False)

    def samples(
        self, rows: Sequence[Documents], length: int, seed: int, indices: Sequence[int]
    ) -> Batch:
        return self.pack(rows, length)

    def __str__(self) -> str:
        kind = "pairs from chats" if self.chat else "pairs"
        return f"{kind}, the prompt {self.reading}"
