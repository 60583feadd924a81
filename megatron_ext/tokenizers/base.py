"""Define what every kind of tokenizer offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# Two tokenizers are compared on these. They hold what tokenizers most often treat differently.
PROBES = (
    "The quick brown fox jumps over the lazy dog, and then we stop.",
    " a space first, two  between and one last ",
    "def f(x):\n\tif x:\r\n        return 12345.678\n\n",
    "It's DON'T we'll (and) 2024-01-31",
    "caf\u00e9 \ufb01ne \uff21 \u65e5\u672c\u8a9e \u041c\u0438\u0440 \U0001f600",
    "",
)

Frame = list[list[int]]  # the tokens before a text, and those after it


class Tokenizer(ABC):
    """Turns text into token ids and back.

    It adds no special token, and text that spells one stays text.
    """

    model: bytes  # the content of its main file
    vocab_size: int
    eod_id: int
    trained_here = False  # whether `train_tokenizer` made it
    settings: Mapping[str, Any] = {}  # transformers' own, such as the chat template

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def frame(self) -> Frame:
        """Return what transformers adds to a text, as Llama's start token or T5's end token."""
        return [[], []]

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode each text to an int32 array. It releases the GIL, so threads can share it."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Turn ids back into text, leaving out special tokens."""

    @abstractmethod
    def pieces(self) -> list[str]:
        """List the vocabulary's entries by id."""

    @abstractmethod
    def special_ids(self) -> dict[str, int]:
        """Map the special tokens, which no text encodes to, to their ids."""

    @abstractmethod
    def extended(self, names: Sequence[str]) -> Tokenizer:
        """Make a copy with these special tokens at the end of its vocabulary."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files that `read_tokenizer` opens."""
