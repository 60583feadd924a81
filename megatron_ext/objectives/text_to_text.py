"""What an imported encoder-decoder was trained on elsewhere: an input, and an output for it."""

from __future__ import annotations

from dataclasses import dataclass

from megatron_ext.objectives.prefix import PrefixLM


@dataclass(frozen=True)
class TextToText(PrefixLM):
    """A prompt ends with the end token, as in T5. The rest is a prefix LM."""

    name = "text-to-text"
    is_selectable = False

    def prompt(self, ids: list[int]) -> list[int]:
        return ids if self.eod_id is None or ids[-1:] == [self.eod_id] else [*ids, self.eod_id]

    def __str__(self) -> str:
        return f"text to text, {super().__str__()}"
