"""Dividing a micro-batch between an encoder and a decoder, from its spans alone.

A document's prefix is the span of its first position. The encoder reads it. The decoder has the
prefix's last position, which predicts the first target, and all later ones. Each stack packs its
own positions of all rows into one stream, `[size, 1, h]`, so that its matmuls do no other work.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops.plan import freeze, send
from megatron_ext.util.errors import UsageError

ROUND = 8  # tensor cores want rows of scores that start on a 16-byte boundary


class Division(NamedTuple):
    """The stacks that have each position, and its document's bounds. All are `[b, s]`."""

    in_encoder: Tensor
    in_decoder: Tensor
    start: Tensor
    prefix_end: Tensor
    end: Tensor


def divide(spans: Tensor) -> Division:
    """Divide host spans. A position with an empty span is padding, which neither stack has."""
    start, end = spans.long().unbind(-1)
    length, is_read = start.shape[1], end > start
    column = torch.arange(length)
    prefix_end = end.gather(1, start.clamp(0, length - 1))
    document = start.masked_fill(~is_read, -1)
    fits = (start == column) | (F.pad(document, (1, -1), value=-1) == start)
    fits &= (start >= 0) & (column < end) & (end <= length)
    fits &= document.gather(1, (end - 1).clamp(0, length - 1)) == start
    fits &= (column >= prefix_end) | (end == prefix_end)
    if (is_read & ~fits).any():
        row, position = (is_read & ~fits).nonzero()[0].tolist()
        raise UsageError(
            "an encoder-decoder needs documents whose spans all begin at their first position, "
            f"with a prefix that sees itself whole, but spans[{row}, {position}] is "
            f"{spans[row, position].tolist()}: use --architecture decoder"
        )
    stacks = (is_read & (column < prefix_end), is_read & (column >= prefix_end - 1))
    return Division(*stacks, start.clamp(0, length), prefix_end, end.clamp(0, length))


def scored_documents(spans: Tensor, loss_mask: Tensor) -> Tensor:
    """Empty the spans of documents that have no scored position, such as a row's padding."""
    start = spans[..., 0].long().clamp(0, spans.shape[1] - 1)
    is_scored = (loss_mask.cpu() != 0).long()
    counts = torch.zeros_like(start).scatter_add_(1, start, is_scored)
    return spans * (counts.gather(1, start) > 0)[..., None]


class Stream:
    """One stack's positions: those that `has [b, s]` marks, row after row, then padding.

    A kernel that cannot skip other rows' keys takes them as `[width, b]` instead. There each row's
    positions stand at its end, so that generation can append to all rows at once.
    """

    def __init__(self, has: Tensor, multiple: int, device: torch.device) -> None:
        self.device, (self.rows, length) = device, has.shape
        self.places = has.flatten().nonzero()[:, 0]  # in the flattened `[b, s]`
        self.size = max(1, -(-len(self.places) // multiple)) * multiple
        counts = has.sum(1)
        self.width = min(length, max(1, -(-int(counts.max()) // ROUND)) * ROUND)
        self.shift = self.width - counts.cumsum(0)  # from an index here to a column of its row
        self.row = self.places // length
        # How many of its positions come before each column, `[b, s + 1]`.
        self.before = F.pad(has.cumsum(1), (1, 0)) + (counts.cumsum(0) - counts)[:, None]
        self.slots = (torch.arange(len(self.places)) + self.shift[self.row]) * self.rows + self.row

    def take(self, values: Tensor) -> Tensor:
        """Return its entries of `values [b, s]`, with zeros for the padding."""
        own = values.flatten()[send(self.places, values.device)]
        return F.pad(own, (0, self.size - len(own)))

    def to_rows(self, x: Tensor) -> Tensor:
        """Rearrange `[size, 1, ...]` as `[width, b, ...]`."""
        return x.flatten(0, 1).index_select(0, self._indices[0]).unflatten(0, (self.width, -1))

    def from_rows(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._indices[1])[:, None]

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        """Return the indices for `to_rows` and for `from_rows`.

        Gaps repeat other positions. Nothing sees them, so their gradient is 0. Since they repeat
        different ones, a GPU's backward pass does not queue up to add to one.
        """
        count, area = len(self.places), self.width * self.rows
        sources = (torch.arange(area) % self.size).index_copy(0, self.slots, torch.arange(count))
        slots = torch.cat([self.slots, torch.arange(self.size - count) % area])
        return send(sources, self.device), send(slots, self.device)


@dataclass(frozen=True)
class AttentionSpans:
    """One attention's spans: over its streams, `[1, size, 2]`, and by row, `[b, width, 2]`."""

    queries: Stream
    keys: Stream
    by_row: Tensor
    packed: Tensor | None = None  # none where earlier keys lie in a cache

    @classmethod
    def between(cls, queries: Stream, keys: Stream, start: Tensor, end: Tensor) -> AttentionSpans:
        """Let each query see the positions of `keys` in the columns `[start, end)` of its row."""
        bounds = [keys.before.gather(1, each).flatten()[queries.places] for each in (start, end)]
        spans = torch.stack(bounds, dim=-1).int()
        # The padding's empty spans keep all spans moving forward, which lets kernels skip tiles.
        packed = F.pad(spans, (0, 0, 0, queries.size - len(spans)), value=len(keys.places))
        by_row = spans.new_zeros(queries.width * queries.rows, 2)
        by_row[queries.slots] = spans + keys.shift[queries.row, None].int()
        by_row = by_row.unflatten(0, (queries.width, -1)).transpose(0, 1)
        return cls(queries, keys, freeze(by_row), freeze(packed[None]))


@dataclass(frozen=True)
class LayerMasks:
    """What a stack's layers get as Megatron's `packed_seq_params`."""

    own: AttentionSpans
    cross: AttentionSpans | None = None


@dataclass(frozen=True)
class DividedBatch:
    """A micro-batch as the two stacks see it. After the first step, generation has no encoder."""

    encoder: LayerMasks | None
    decoder: LayerMasks
    is_first: Tensor  # `[b, s]`: whether the decoder starts a document here

    @classmethod
    def from_spans(cls, spans: Tensor, shards: int, device: torch.device) -> DividedBatch:
        """Divide a micro-batch. Sequence parallelism will cut each stream into `shards`."""
        parts = divide(spans)
        encoder, decoder = (Stream(has, ROUND * shards, device) for has in parts[:2])
        return cls(
            LayerMasks(AttentionSpans.between(encoder, encoder, parts.start, parts.end)),
            LayerMasks(
                AttentionSpans.between(decoder, decoder, parts.start, parts.end),
                AttentionSpans.between(
                    decoder, encoder, parts.start, parts.end.minimum(parts.prefix_end)
                ),
            ),
            parts.in_encoder & parts.in_decoder,
        )

    def following(self) -> DividedBatch:
        """Return one more position in each row, which sees itself and what the last one saw."""
        own, cross = self.decoder.own, self.decoder.cross
        assert cross
        has = torch.ones(own.queries.rows, 1, dtype=torch.bool)
        stream = Stream(has, 1, own.queries.device)
        grown = own.by_row[:, -1:] + torch.tensor([0, 1], dtype=torch.int32)
        masks = LayerMasks(
            AttentionSpans(stream, stream, freeze(grown)),
            AttentionSpans(stream, cross.keys, freeze(cross.by_row[:, -1:].clone())),
        )
        return DividedBatch(None, masks, ~has)

    @property
    def each(self) -> list[Stream]:
        """List the encoder's stream, if it runs, and the decoder's."""
        return [masks.own.queries for masks in (self.encoder, self.decoder) if masks]
