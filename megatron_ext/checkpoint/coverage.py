"""Check that a checkpoint's shards cover each tensor exactly once, in linear time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

Box = tuple[Sequence[int], Sequence[int]]  # offsets and sizes


def covers_once(shape: Sequence[int], boxes: Iterable[Box]) -> bool:
    """Tell whether `boxes` hold each element of a tensor once, and nothing outside it.

    Differencing the count of boxes over an element, along every axis, leaves +1 or -1 at each
    box's corners. Cumulative sums undo that. So the count is the whole tensor's exactly if the
    signed corners are, and no two boxes need comparing.
    """
    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(shape))]
    corners: dict[tuple[int, ...], int] = defaultdict(int)
    for corner, sign in zip(itertools.product(*((0, size) for size in shape)), signs, strict=True):
        corners[corner] -= sign
    for offsets, sizes in boxes:
        if min(sizes, default=0) < 0:
            return False
        edges = [(start, start + size) for start, size in zip(offsets, sizes, strict=True)]
        for corner, sign in zip(itertools.product(*edges), signs, strict=True):
            corners[corner] += sign
    return not any(corners.values())


def require_coverage(metadata: Any) -> None:
    """Raise unless the shards that torch's `Metadata` lists hold every value exactly once."""
    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):  # the others are pickled objects
            boxes = ((chunk.offsets, chunk.sizes) for chunk in entry.chunks)
            if not covers_once(entry.size, boxes):
                raise ValueError(f"the shards of {key} overlap or leave a gap")
