"""The settings of low-rank adaptation (LoRA, Hu et al. 2021)."""

from __future__ import annotations

from typing import NamedTuple

LORA_ALPHA = 32.0


class Lora(NamedTuple):
    rank: int
    alpha: float = LORA_ALPHA
    trains_embeddings: bool = False  # where the run adds tokens or learned positions

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
