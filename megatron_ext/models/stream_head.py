"""The output layer on a decoder's stream, with its results back in the batch's places."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from megatron_ext.models.head import Head
from megatron_ext.models.streams import Stream
from megatron_ext.ops.plan import send
from megatron_ext.util.errors import UsageError


def stream_losses(
    head: Head,
    weight: Tensor | None,
    hidden: Tensor,
    stream: Stream,
    labels: Tensor,
    loss_mask: Tensor | None,
) -> Tensor:
    """Return the losses `[b, s]`. Without a `loss_mask`, all of the decoder's positions count."""
    scored = stream.take(torch.ones(labels.shape) if loss_mask is None else loss_mask.cpu())
    if loss_mask is not None and scored.count_nonzero() != loss_mask.cpu().count_nonzero():
        raise UsageError(
            "a position before the last of its prefix is scored, as with a block size above 1, but "
            "an encoder predicts nothing: use --architecture decoder"
        )
    losses = head(hidden, weight, stream.take(labels)[None], scored[None])[0][0]
    places = send(stream.places, losses.device)
    everywhere = losses.new_zeros(labels.numel()).index_copy(0, places, losses[: len(places)])
    return everywhere.view(labels.shape)


def stream_logits(
    head: Head,
    weight: Tensor | None,
    hidden: Tensor,
    stream: Stream,
    length: int,
    last_positions: int | None = None,
    unpadded: bool = False,
    runtime_gather_output: Any = None,
) -> Tensor:
    """Return the logits `[b, s, vocabulary]`, or those of the `last_positions` of each row."""
    kept = length if last_positions is None else min(length, last_positions)
    column = stream.places % length - (length - kept)
    chosen = (column >= 0).nonzero()[:, 0]
    if last_positions is not None:
        if head.sequence_parallel:
            raise ValueError("last_positions cannot be combined with sequence_parallel")
        hidden = hidden[send(chosen, hidden.device)]
    logits = head(hidden, weight, runtime_gather_output=runtime_gather_output)[0][: len(chosen), 0]
    places = send((stream.row * kept + column)[chosen], logits.device)
    blank = head.hide_padding(logits.new_zeros(logits.shape[1])).repeat(stream.rows * kept, 1)
    logits = blank.index_copy_(0, places, logits).view(stream.rows, kept, -1)
    return head.without_padding(logits) if unpadded else logits
