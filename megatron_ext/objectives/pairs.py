"""Prompts and answers: the prompt is the prefix, and the answer and its end token are scored."""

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
        return f"pairs{' from chats' * self.chat}, the prompt {self.reading}"
