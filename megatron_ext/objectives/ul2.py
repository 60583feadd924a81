"""UL2 (Tay et al. 2022) trains on a mixture of regular, sequential and extreme denoisers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from megatron_ext.masks import Batch
from megatron_ext.objectives.base import option
from megatron_ext.objectives.denoising import Denoiser, Denoising
from megatron_ext.util.errors import UsageError

MODES = {"R": "[NLU]", "S": "[S2S]", "X": "[NLG]"}  # the released model's tokens
PAPER = "R:3:0.15,R:8:0.15,S:0.25,X:3:0.5,X:8:0.5,X:64:0.15,X:64:0.5"


@dataclass(frozen=True)
class UL2(Denoising):
    name = "ul2"

    mixture: str = option(
        "--denoisers",
        PAPER,
        metavar="LIST",
        help=f"R:SPAN:RATE, X:SPAN:RATE or S:RATE, each with an optional :WEIGHT ({PAPER})",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for text, denoiser in zip(self.mixture.split(","), self.denoisers, strict=True):
            denoiser.check(f"--denoisers {text}")

    @cached_property
    def denoisers(self) -> Sequence[Denoiser]:
        return [_parse(text) for text in self.mixture.split(",")]

    @property
    def loss_groups(self) -> Sequence[str]:
        used = {each.mode for each in self.denoisers}
        return [letter for letter, mode in MODES.items() if mode in used]

    def group_rows(self, batch: Batch) -> torch.Tensor:
        modes = [self.special_ids[MODES[letter]] for letter in self.loss_groups]
        return batch.tokens[:, :1] == torch.tensor(modes)

    def __str__(self) -> str:
        return f"ul2, denoisers {self.mixture}, the corrupted text {self.reading}"


def _parse(text: str) -> Denoiser:
    letter, *words = text.strip().split(":")
    try:
        numbers = [float(word) for word in words]
        if letter == "S":  # it is written without a span length
            numbers.insert(0, 0.0)
        mean_span, rate, weight = numbers if len(numbers) == 3 else (*numbers, 1.0)
        mode = MODES[letter]
    except (ValueError, KeyError):
        raise UsageError(
            f"--denoisers cannot read {text!r}: write R:SPAN:RATE, X:SPAN:RATE or S:RATE, each "
            "with an optional :WEIGHT, and commas between them, as in R:3:0.15,S:0.25:2"
        ) from None
    if not 0 < weight < math.inf:
        raise UsageError(f"--denoisers {text}: give a weight above 0, or leave the denoiser out")
    return Denoiser(rate, None if letter == "S" else mean_span, mode, weight)
