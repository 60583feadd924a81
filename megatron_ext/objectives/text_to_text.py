"""This objective stands for what an imported encoder-decoder was trained on elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from megatron_ext.objectives.base import stored
from megatron_ext.objectives.denoising import SENTINEL
from megatron_ext.objectives.prefix import PrefixLM


@dataclass(frozen=True)
class TextToText(PrefixLM):
    """This is a prefix LM whose prompts end with the end token, as T5's do."""

    name = "text-to-text"
    is_selectable = False

    special_ids: Mapping[str, int] = stored("special_ids", dict)  # the sentinels

    @classmethod
    def for_vocabulary(cls, pieces: Sequence[str], eod_id: int) -> TextToText:
        ids = {piece: index for index, piece in enumerate(pieces)}
        sentinels = takewhile(ids.__contains__, map(SENTINEL.format, count()))
        return cls(eod_id=eod_id, special_ids={name: ids[name] for name in sentinels})

    def prompt(self, ids: list[int]) -> list[int]:
        return ids if self.eod_id is None or ids[-1:] == [self.eod_id] else [*ids, self.eod_id]

    def __str__(self) -> str:
        return f"text to text, {super().__str__()}"
