"""Refusing samples that are malformed, or in which a scored position can see its label."""

from __future__ import annotations

import numpy as np
import torch

from megatron_ext.masks import Batch
from megatron_ext.util.errors import UsageError

_DTYPES = (torch.int64, torch.int64, torch.int64, torch.float32, torch.int32)
_DISTINCT_BY_CHANCE = 7  # more labels than this do not all equal their tokens by accident


class SampleError(UsageError):
    """An objective gave a sample that must not be trained on."""

    def __init__(self, message: str) -> None:
        # torch raises a loader worker's error again, with the worker's traceback as its message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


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
    """Refuse a scored position that sees the place of its label, `block_size` further on."""
    scored = sample.loss_mask.numpy() != 0
    label_at, end = np.arange(len(scored)) + block_size, sample.spans.numpy()[:, 1]
    for seen, how in ((end, ""), (_reach(end), ", through a position that sees further")):
        if (leaks := scored & (label_at < seen)).any():
            raise SampleError(
                f"the {objective} objective lets position {leaks.argmax()} see its label{how}: "
                "end its span earlier, or do not score it"
            )
    tokens, labels = sample.tokens.numpy()[scored], sample.labels.numpy()[scored]
    if np.array_equal(tokens, labels) and len(set(labels.tolist())) > _DISTINCT_BY_CHANCE:
        raise SampleError(
            f"the {objective} objective lets every scored position see its label, which is its "
            "own token: shift the labels, as `build_batch` does"
        )


def _reach(end: np.ndarray) -> np.ndarray:
    """Bound what each position can learn of over any number of layers, by following the spans."""
    furthest = np.maximum.accumulate(np.concatenate([[0], end]))  # of the positions before each
    furthest = np.maximum(furthest, np.arange(len(furthest)))
    while not np.array_equal(twice := furthest[furthest], furthest):
        furthest = twice
    return furthest[end]
