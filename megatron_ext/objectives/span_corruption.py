"""This is T5's span corruption (Raffel et al. 2020), with the paper's rate and span length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.objectives.base import option
from megatron_ext.objectives.denoising import Denoiser, Denoising


@dataclass(frozen=True)
class SpanCorruption(Denoising):
    name = "span-corruption"

    rate: float = option(
        "--noise-density", 0.15, type=float, metavar="RATE", help="the share cut out (0.15)"
    )
    mean_span: float = option(
        "--mean-noise-span-length", 3.0, type=float, metavar="N", help="default: 3"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        flags = f"--noise-density {self.rate:g} --mean-noise-span-length {self.mean_span:g}"
        self.denoisers[0].check(flags)

    @property
    def denoisers(self) -> Sequence[Denoiser]:
        return [Denoiser(self.rate, self.mean_span)]

    def __str__(self) -> str:
        noise = f"{100 * self.rate:g}% in spans of {self.mean_span:g}"
        return f"span-corruption, {noise}, the corrupted text {self.reading}"
