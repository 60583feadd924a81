"""These objectives cut spans out of a row, as T5 and UL2 do. One document fills each sample:

prefix   [MODE] the <0> sat on <1> mat END
target   <0> old cat <1> the END
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megatron_ext.masks import Batch
from megatron_ext.objectives.base import sample_random, stored
from megatron_ext.objectives.documents import Documents, PrefixAndTarget
from megatron_ext.util.errors import UsageError

SENTINEL = "<extra_id_{}>"  # T5's names

Draw = Callable[[], float]


class Denoiser(NamedTuple):
    """A denoiser is one way to corrupt a row."""

    rate: float  # the share of the text that is cut out
    mean_span: float | None  # None for one span at the end, of uniform length
    mode: str | None = None  # the token that a sample starts with
    weight: float = 1.0

    def sizes(self, length: int) -> tuple[int, int]:
        """Count the tokens of text and the spans that fill `length` positions exactly."""
        room = length + 1 - 2 - bool(self.mode)  # two end tokens; a span costs two sentinels
        spans = 1
        if self.mean_span:
            spans = round(room * self.rate / (self.mean_span + 2 * self.rate))
            spans = max(1, min(spans, room // 4))  # each needs a token, and one beside it
        return room - 2 * spans, spans

    def draw_spans(self, length: int, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """Draw where each span starts in the text, and its length. No two of them touch."""
        text, spans = self.sizes(length)
        rate = self.rate
        if not self.mean_span:
            rate += (2 * draw() - 1) * min(rate, 1 - rate)
        noise = int(rate * text + draw())  # rounded at random, so that short rows keep the rate
        noise = min(max(noise, spans), text - max(1, spans - 1))
        if not self.mean_span:
            return np.array([text - noise]), np.array([noise])
        lengths = np.diff([0, *(cut + 1 for cut in _choose(spans - 1, noise - 1, draw)), noise])
        kept_before = np.array(_choose(spans, text - noise + 1, draw))
        return kept_before + lengths.cumsum() - lengths, lengths

    def check(self, flags: str) -> None:
        """Refuse values that no row could have. `flags` says how they were given."""
        if not 0 < self.rate < 1:
            raise UsageError(f"{flags}: the noise rate must lie between 0 and 1, such as 0.15")
        least = max(1, self.rate / (1 - self.rate))  # spans need a token between them
        if self.mean_span is not None and not least <= self.mean_span < math.inf:
            raise UsageError(f"{flags}: at this rate the mean span must be at least {least:.3g}")


@dataclass(frozen=True)
class Denoising(PrefixAndTarget):
    """This objective corrupts each row with one of its denoisers."""

    min_length = 8

    special_ids: Mapping[str, int] = stored("special_ids", dict)

    @property
    @abstractmethod
    def denoisers(self) -> Sequence[Denoiser]: ...

    def special_tokens(self, length: int) -> list[str]:
        spans = max(each.sizes(length)[1] for each in self.denoisers)
        modes = dict.fromkeys(each.mode for each in self.denoisers if each.mode)
        return [*modes, *map(SENTINEL.format, range(spans))]

    def row_length(self, length: int) -> int:
        return max(each.sizes(length)[0] for each in self.denoisers)

    def samples(self, rows: torch.Tensor, length: int, seed: int, indices: Sequence[int]) -> Batch:
        numbered = zip(rows.numpy(), indices, strict=True)
        corrupted = [self._corrupt(row, length, sample_random(seed, i)) for row, i in numbered]
        return self.pack(corrupted, length)

    def prompt(self, ids: list[int]) -> list[int]:
        """Frame a prompt as a corrupted text. One without a sentinel has its span at the end."""
        assert self.eod_id is not None
        modes = [each.mode for each in self.denoisers if each.mode]
        ids = ids[:-1] if ids[-1:] == [self.eod_id] else ids
        has_gaps = not set(ids).isdisjoint(self._sentinels.tolist())
        if modes and not any(ids[:1] == [self.special_ids[mode]] for mode in modes):
            fitting = (each.mode for each in self.denoisers if bool(each.mean_span) == has_gaps)
            ids = [self.special_ids[next(fitting, None) or modes[0]], *ids]
        return [*ids, *([] if has_gaps else self.answer_start), self.eod_id]

    @property
    def answer_start(self) -> list[int]:
        return self._sentinels[:1].tolist()

    @cached_property
    def _sentinels(self) -> np.ndarray:
        names = map(SENTINEL.format, range(len(self.special_ids)))
        return np.array([self.special_ids[name] for name in names if name in self.special_ids])

    def _draw_denoiser(self, draw: Draw) -> Denoiser:
        point = draw() * sum(each.weight for each in self.denoisers)
        for each in self.denoisers:
            if (point := point - each.weight) < 0:
                break
        return each

    def _corrupt(self, row: np.ndarray, length: int, draw: Draw) -> Documents:
        denoiser = self._draw_denoiser(draw)
        text = row[: denoiser.sizes(length)[0]]
        starts, lengths = denoiser.draw_spans(length, draw)
        sentinels, noise_before = self._sentinels[: len(starts)], lengths.cumsum() - lengths
        noise = np.repeat(starts - noise_before, lengths) + np.arange(lengths.sum())
        kept = np.insert(np.delete(text, noise), starts - noise_before, sentinels)
        target = np.insert(text[noise], noise_before, sentinels)
        mode = [[self.special_ids[denoiser.mode]]] if denoiser.mode else []
        tokens = np.concatenate([*mode, kept, [self.eod_id], target, [self.eod_id]])
        return Documents(tokens, np.array([len(tokens)]), np.array([len(mode) + len(kept) + 1]))


def _choose(count: int, limit: int, draw: Draw) -> list[int]:
    """Draw `count` distinct numbers below `limit`, ascending, by Floyd's algorithm."""
    chosen: set[int] = set()
    for top in range(limit - count, limit):
        pick = int(draw() * (top + 1))
        chosen.add(top if pick in chosen else pick)
    return sorted(chosen)
