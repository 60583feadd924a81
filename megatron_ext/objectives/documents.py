"""These samples pack documents side by side, each of which is a prefix and then a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from megatron_ext.masks import Batch
from megatron_ext.objectives.base import Objective, option
from megatron_ext.util.errors import UsageError


class Documents(NamedTuple):
    """These are the documents of one row.

    A document of `n` tokens takes `n - 1` positions, because its last token is only a label.
    """

    tokens: np.ndarray  # of all documents, each a prefix and then a target
    lengths: np.ndarray
    prefix_lengths: np.ndarray  # from 1 to the document's length less 1


@dataclass(frozen=True)
class PrefixAndTarget(Objective):
    """This is an objective whose data decides where each prefix ends."""

    prefix_length: int | str = option("--prefix-length", "prompt")

    def __post_init__(self) -> None:
        if self.prefix_length not in ("prompt", "none"):
            raise UsageError(
                f"--prefix-length {self.prefix_length} does not apply to the {self.name} "
                "objective, whose prefix is the whole prompt: drop it, or give none for a causal "
                "model"
            )

    def pack(self, rows: Sequence[Documents], length: int) -> Batch:
        return pack_documents(rows, length, causal=self.prefix_length == "none")

    def prompt_prefix(self, prompt_length: int) -> int:
        return 1 if self.prefix_length == "none" else max(prompt_length, 1)

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        return replace(self, prefix_length=prefix_length or "prompt")

    @property
    def reading(self) -> str:
        return "read causally" if self.prefix_length == "none" else "read both ways"


def pack_documents(rows: Sequence[Documents], length: int, causal: bool = False) -> Batch:
    """Lay out each row's documents, which cannot see each other, and score their targets.

    Each position that is left over is an unscored document of its own. With `causal`, the same
    targets are scored, and a prefix is read from left to right.
    """
    tokens, position_ids, labels = np.zeros((3, len(rows), length), np.int64)
    loss_mask = np.zeros((len(rows), length), np.float32)
    spans = np.empty((len(rows), length, 2), np.int32)
    index = np.arange(length)
    spans[..., 0], spans[..., 1] = index, index + 1
    for row, (ids, lengths, prefix_lengths) in enumerate(rows):
        sizes = lengths - 1
        document = np.repeat(np.arange(len(sizes)), sizes)
        used = len(document)
        start, prefix = (sizes.cumsum() - sizes)[document], prefix_lengths[document]
        source = index[:used] + document  # each earlier document has one token without a position
        tokens[row, :used], labels[row, :used] = ids[source], ids[source + 1]
        position_ids[row, :used] = index[:used] - start
        loss_mask[row, :used] = index[:used] + 1 >= start + prefix
        spans[row, :used, 0] = start
        if not causal:
            spans[row, :used, 1] = np.maximum(index[:used] + 1, start + prefix)
    return Batch(*map(torch.from_numpy, (tokens, position_ids, labels, loss_mask, spans)))
