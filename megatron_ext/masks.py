"""Every mask here is expressed as spans: causal, prefix, block-wise and packed documents.

Each query attends to one interval of keys, its span `[start, end)`. docs/mask.md has pictures.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

__all__ = ["Batch", "build_batch"]

NOWHERE = -1  # the place of a label that no position of the sample holds

PrefixLengths = Sequence[int | Sequence[int] | None] | torch.Tensor | None


class Batch(NamedTuple):
    """A batch holds what a model needs for one step."""

    tokens: torch.Tensor  # int64 [b, s]
    position_ids: torch.Tensor  # int64 [b, s]
    labels: torch.Tensor  # int64 [b, s], a valid id even where unscored
    loss_mask: torch.Tensor  # float32 [b, s]
    spans: torch.Tensor  # int32 [b, s, 2]

    @property
    def label_places(self) -> torch.Tensor | None:
        """Return the declared place of each label, or None if each lies `block_size` further on."""
        return None

    def with_label_places(self, places: torch.Tensor) -> Batch:
        """Return this batch with a declaration of where each label comes from.

        `places` is int64 `[b, s]`. For each scored position it gives the position whose token is
        the label, or -1 if the sample does not hold that token. Only the leak check reads it.
        `_replace` keeps it, but a batch that is built anew from the five fields has none.
        """
        placed = _PlacedBatch(*self)
        placed._places = places
        return placed


class _PlacedBatch(Batch):
    """This batch declares its labels' places.

    They are not a sixth field, because programs unpack a batch into five.
    """

    _places: torch.Tensor | None = None

    @property
    def label_places(self) -> torch.Tensor | None:
        return self._places

    def _replace(self, **fields: Any) -> Any:
        replaced = super()._replace(**fields)
        replaced._places = self._places
        return replaced


def build_batch(
    tokens: torch.Tensor,
    prefix_lengths: PrefixLengths = None,
    block_size: int = 1,
    eod_id: int | None = None,
) -> Batch:
    """Turn rows of `s + 1` tokens into inputs, labels, a loss mask and spans.

    `prefix_lengths` has one entry per row: an int for all of the row's documents, or a list with
    one int per document that has an input position. `block_size` tokens see each other and
    predict the next `block_size`. `eod_id` splits rows into documents that cannot see each other.
    """
    tokens = _checked_tokens(tokens)
    block_size = _whole_number(block_size, "block_size", minimum=1)
    length = tokens.shape[1] - 1
    index = torch.arange(length, device=tokens.device)

    document = document_ids(tokens, eod_id)  # [b, s + 1]
    input_document = document[:, :-1].contiguous()
    start = torch.searchsorted(input_document, input_document)
    stop = torch.searchsorted(input_document, input_document, right=True)
    prefix = _prefix_at_each_position(prefix_lengths, input_document).clamp(min=block_size)
    position = index - start
    end = torch.minimum(stop, start + visible_length(position, prefix, block_size))

    target = index + block_size
    label_index = target.clamp(max=length)
    scored = (target <= length) & (document[:, label_index] == input_document) & (target >= end)
    return Batch(
        tokens=tokens[:, :-1].contiguous(),
        position_ids=position,
        labels=tokens[:, label_index],
        loss_mask=scored.float(),
        spans=torch.stack([start, end], dim=-1).int(),
    )


def visible_length(position: torch.Tensor, prefix: torch.Tensor, block_size: int) -> torch.Tensor:
    """Count the tokens of its document that a position sees. This rule defines every mask."""
    block_end = prefix + block_size * ((position - prefix) // block_size + 1)
    return torch.where(position < prefix, prefix, block_end)


def document_ids(tokens: torch.Tensor, eod_id: int | None) -> torch.Tensor:
    """Number each row's documents from 0. An end token belongs to the document that it ends."""
    if eod_id is None:
        return torch.zeros_like(tokens)
    ends = (tokens == _whole_number(eod_id, "eod_id", minimum=0)).long()
    return ends.cumsum(dim=-1) - ends


def causal_spans(batch_size: int, length: int) -> torch.Tensor:
    """Return the spans of an ordinary GPT, on the host."""
    end = torch.arange(1, length + 1, dtype=torch.int32)
    return torch.stack([torch.zeros_like(end), end], dim=-1).repeat(batch_size, 1, 1)


def with_causal_prefix(spans: torch.Tensor, block_size: int) -> torch.Tensor:
    """Narrow the spans of a prefix to causal ones, and leave those of scored positions alone."""
    position = torch.arange(spans.shape[1], dtype=torch.int32)
    start, end = spans.unbind(-1)
    sees_label = position + block_size < end  # true only inside a prefix
    return torch.stack([start, torch.where(sees_label, position + 1, end)], dim=-1)


def visible_keys(spans: torch.Tensor, keys: int) -> torch.Tensor:
    """Expand spans to a dense mask, `[b, queries, keys]`, True where visible."""
    key = torch.arange(keys, device=spans.device)
    return (key >= spans[..., :1]) & (key < spans[..., 1:])


def additive_mask(spans: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Expand spans to the `[b, 1, s, s]` float mask of transformers, which misreads a boolean."""
    hidden = ~visible_keys(spans, spans.shape[1])[:, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def _checked_tokens(tokens: torch.Tensor) -> torch.Tensor:
    tokens = torch.as_tensor(tokens)
    if tokens.dim() != 2 or tokens.shape[1] < 2:
        raise ValueError(
            f"tokens must have shape [batch, s + 1] with s >= 1, not {list(tokens.shape)}"
        )
    if tokens.is_floating_point() or tokens.is_complex() or tokens.dtype == torch.bool:
        raise ValueError(f"tokens must hold integer ids, not {tokens.dtype}")
    return tokens.long()


def _whole_number(value: object, name: str, minimum: int) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def _prefix_at_each_position(prefix_lengths: PrefixLengths, document: torch.Tensor) -> torch.Tensor:
    rows, length = document.shape
    if prefix_lengths is None:
        return torch.zeros_like(document)
    entries = _as_python(prefix_lengths)
    if not isinstance(entries, Sequence) or len(entries) != rows:
        raise ValueError(f"prefix_lengths needs one entry for each of the {rows} rows")
    lengths = torch.zeros(rows, length, dtype=torch.int64)  # [row, document]
    for row, last_document in enumerate(document[:, -1].tolist()):
        entry, count = _as_python(entries[row]), last_document + 1
        if not isinstance(entry, Sequence):
            entry = [0 if entry is None else entry] * count
        if len(entry) != count:
            raise ValueError(
                f"prefix_lengths[{row}] has {len(entry)} entries, but that row has {count} "
                "documents with an input position"
            )
        checked = (_whole_number(p, f"prefix_lengths[{row}]", minimum=0) for p in entry)
        lengths[row, :count] = torch.tensor([min(p, length) for p in checked])
    return lengths.to(document.device).gather(1, document)


def _as_python(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value
