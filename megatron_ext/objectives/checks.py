"""These checks refuse a sample that is malformed, or in which a scored position sees its label."""

from __future__ import annotations

import numpy as np
import torch

from megatron_ext.masks import NOWHERE, Batch
from megatron_ext.util.errors import UsageError

_DTYPES = (torch.int64, torch.int64, torch.int64, torch.float32, torch.int32)
_DISTINCT_BY_CHANCE = 7  # more labels than this do not all equal their tokens by accident


class SampleError(UsageError):
    """An objective gave a sample that must not be trained on."""

    def __init__(self, message: str) -> None:
        # torch raises a loader worker's error again, with the worker's traceback as its message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


def split_samples(batch: Batch, objective: str) -> list[Batch]:
    """Split a batch into samples to check, each with the label places that the batch declares."""
    samples = [Batch(*fields) for fields in zip(*batch, strict=True)]
    places = batch.label_places
    if places is None:
        return samples
    is_int64 = torch.is_tensor(places) and places.dtype == torch.int64
    if not is_int64 or places.shape != batch.tokens.shape:
        raise SampleError(
            f"the {objective} objective must give its label places as a torch.int64 tensor "
            f"{list(batch.tokens.shape)}, like its tokens"
        )
    return [sample.with_label_places(own) for sample, own in zip(samples, places, strict=True)]


def check_form(sample: Batch, length: int, objective: str) -> None:
    """Check the types, shapes and ranges of one sample, which has no batch dimension."""
    for name, given, dtype in zip(Batch._fields, sample, _DTYPES, strict=True):
        shape = [length, 2] if name == "spans" else [length]
        if (given.dtype, list(given.shape)) != (dtype, shape):
            raise SampleError(
                f"the {objective} objective gives a sample's {name} as {given.dtype} "
                f"{list(given.shape)}: make it {dtype} {shape}"
            )
    (start, end), weights = sample.spans.numpy().T, sample.loss_mask.numpy()
    positions = sample.position_ids.numpy()
    rules = {
        "a span [start, end) with 0 <= start <= end <= {}": (
            (start >= 0) & (start <= end) & (end <= length)
        ),
        "a finite weight of 0 or more in loss_mask": np.isfinite(weights) & (weights >= 0),
        "a position id from 0 to below {}": (positions >= 0) & (positions < length),
    }
    for rule, holds in rules.items():
        if not holds.all():
            raise SampleError(
                f"the {objective} objective must give position {holds.argmin()} "
                + rule.format(length)
            )


def check_leaks(sample: Batch, block_size: int, objective: str) -> None:
    """Refuse a scored position that sees the place of its label, over any number of layers.

    That place is the one that the sample declares, and otherwise lies `block_size` further on.
    Every position before the end of a span counts as seen.
    """
    scored = sample.loss_mask.numpy() != 0
    index, end = np.arange(len(scored)), sample.spans.numpy()[:, 1]
    places = index + block_size
    if sample.label_places is not None:
        places = _checked_places(sample, sample.label_places.numpy(), block_size, objective)
    routes = {
        "": places < end,
        ", which is its own token": places == index,
        ", through a position that sees further": places < _reach(end),
    }
    for route, is_seen in routes.items():
        if (leaks := scored & is_seen).any():
            raise SampleError(
                f"the {objective} objective lets position {leaks.argmax()} see its label{route}: "
                "end its span earlier, or do not score it"
            )
    tokens, labels = sample.tokens.numpy()[scored], sample.labels.numpy()[scored]
    if np.array_equal(tokens, labels) and len(set(labels.tolist())) > _DISTINCT_BY_CHANCE:
        raise SampleError(
            f"the {objective} objective lets every scored position see its label, which is its "
            "own token: shift the labels, as `build_batch` does"
        )


def _checked_places(
    sample: Batch, places: np.ndarray, block_size: int, objective: str
) -> np.ndarray:
    """Hold declared places against the tokens, so that a wrong one cannot hide a leak.

    In the result, a label that the sample does not hold lies past its end, where nothing sees it.
    """
    tokens, labels = sample.tokens.numpy(), sample.labels.numpy()
    scored, length = sample.loss_mask.numpy() != 0, len(tokens)
    is_inside = (places >= 0) & (places < length)
    holds_label = is_inside & (tokens[places.clip(0, length - 1)] == labels)
    if (wrong := scored & ~holds_label & (places != NOWHERE)).any():
        at = wrong.argmax()
        raise SampleError(
            f"the {objective} objective places the label of position {at} at {places[at]}, which "
            f"does not hold that token: give its true place, or {NOWHERE} if the sample lacks it"
        )
    # No token can confirm NOWHERE. Text repeats its tokens, so the only thing that refutes it is a
    # visible copy of the label that comes later in the text, as the position ids tell.
    position_ids, spans = sample.position_ids.numpy(), sample.spans.numpy()
    for at in np.flatnonzero(scored & (places == NOWHERE)).tolist():
        seen = _seen_by(at, spans)
        is_ahead = position_ids[seen] >= position_ids[at] + block_size
        if (copies := is_ahead & (tokens[seen] == labels[at])).any():
            raise SampleError(
                f"the {objective} objective lets position {at} see its label at "
                f"{seen.start + copies.argmax()}, though it places that label outside the sample: "
                "end its span earlier, or do not score it"
            )
    return np.where(is_inside, places, length)


def _seen_by(position: int, spans: np.ndarray) -> slice:
    """Return the smallest range that holds all that one position sees over any number of layers."""
    start, end = spans[position]
    while start < end:
        inside = spans[start:end]
        inside = inside[inside[:, 0] < inside[:, 1]]
        grown = (inside[:, 0].min(initial=start), inside[:, 1].max(initial=end))
        if grown == (start, end):
            break
        start, end = grown
    return slice(start, end)


def _reach(end: np.ndarray) -> np.ndarray:
    """Bound what each position can learn of over any number of layers, by following the spans."""
    furthest = np.maximum.accumulate(np.concatenate([[0], end]))  # of the positions before each
    furthest = np.maximum(furthest, np.arange(len(furthest)))
    while not np.array_equal(twice := furthest[furthest], furthest):
        furthest = twice
    return furthest[end]
