"""These functions check spans. None of them waits for a device."""

from __future__ import annotations

import torch


def check_spans(spans: torch.Tensor, batch: int, queries: int, keys: int) -> None:
    """Raise ValueError unless these are int32 `[batch, queries, 2]` spans within `keys` keys.

    The values are checked only on the host. On a device, the kernels clamp them instead.
    """
    check_span_layout(spans, batch, queries)
    if spans.device.type != "cpu":
        return
    start, end = spans.long().unbind(-1)
    malformed = (start < 0) | (start > end) | (end > keys)
    if malformed.any():
        row, query = malformed.nonzero()[0].tolist()
        raise ValueError(
            f"spans must satisfy 0 <= start <= end <= {keys} (the number of keys), "
            f"but spans[{row}, {query}] is {spans[row, query].tolist()}"
        )


def check_span_layout(spans: torch.Tensor, batch: int, queries: int) -> None:
    """Check the type, dtype and shape of spans, reading no values."""
    if not isinstance(spans, torch.Tensor):
        raise ValueError(f"spans must be an int32 tensor, not {type(spans).__name__}")
    if spans.dtype != torch.int32:
        raise ValueError(
            f"spans must be int32 [start, end) pairs, as build_batch returns, not {spans.dtype}"
        )
    if spans.shape != (batch, queries, 2):
        raise ValueError(
            f"spans must have shape [batch, queries, 2] = [{batch}, {queries}, 2], "
            f"not {list(spans.shape)}"
        )


@torch.library.custom_op("megatron_ext::checked_spans", mutates_args=())
def checked_spans(spans: torch.Tensor, batch: int, queries: int, keys: int) -> torch.Tensor:
    """Check spans and return a copy. Compiled code keeps the check only if the copy is used."""
    check_spans(spans, batch, queries, keys)
    return spans.clone(memory_format=torch.contiguous_format)


@checked_spans.register_fake
def _checked_spans_shape(spans: torch.Tensor, batch: int, queries: int, keys: int) -> torch.Tensor:
    return spans.new_empty(spans.shape)
