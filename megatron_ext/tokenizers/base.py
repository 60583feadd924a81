"""What every kind of tokenizer offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np


class Tokenizer(ABC):
    """Text to token ids and back. It adds no special token, and text that spells one stays text."""

    model: bytes  # the content of its main file
    vocab_size: int
    eod_id: int
    trained_here = False  # whether `train_tokenizer` made it

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode each text to an int32 array. It releases the GIL, so threads can share it."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Turn ids back into text, leaving out special tokens."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files that `read_tokenizer` opens."""
