"""Build the seeded masks and batches that the benchmarks use."""

from __future__ import annotations

import random

import torch

from megatron_ext.masks import Batch, build_batch
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

# Each mask has its documents per row and the share of keys that it leaves visible. A uniform prefix
# leaves 2/3 on average. Four documents of random length leave 27%, so 29% is a slightly hard batch
# of its kind.
MASKS = {"uniform prefix": (1, 2 / 3), "four documents": (4, 0.29)}

_DRAWS = 64
_END_OF_DOCUMENT = 1


def benchmark_spans(mask: str, batch: int, length: int) -> torch.Tensor:
    """Draw seeded spans `[batch, length, 2]` for one of `MASKS`.

    A batch of a few rows varies widely in its work, so this is the one of several draws that
    comes closest to the mask's share of visible keys.
    """
    if mask not in MASKS:
        raise UsageError(f"the benchmark masks are {list(MASKS)}, not {mask!r}")
    documents, share = MASKS[mask]
    if batch < 1 or length < documents:
        raise UsageError(f"{mask!r} needs at least one row of at least {documents} positions")
    generator = random.Random(0)
    draws = (_draw(generator, batch, length, documents) for _ in range(_DRAWS))
    return min(draws, key=lambda spans: abs(visible_share(spans, length) - share))


def training_batch(prefix_length: int | str, rows: int, length: int, vocab_size: int) -> Batch:
    """Build a batch of seeded random tokens, one document a row."""
    generator, objective = torch.Generator().manual_seed(0), PrefixLM(prefix_length)
    tokens = torch.randint(vocab_size, (rows, length + 1), generator=generator)
    if prefix_length == "uniform":
        # The prefixes are evenly spaced, so that a few rows hold the work of an average draw.
        return build_batch(tokens, [(2 * row + 1) * length // (2 * rows) for row in range(rows)])
    return objective.batch(tokens, [objective.draw_prefixes(row, 0, 0) for row in tokens])


def visible_share(spans: torch.Tensor, keys: int) -> float:
    return (spans[..., 1] - spans[..., 0]).double().mean().item() / keys


def _draw(generator: random.Random, batch: int, length: int, documents: int) -> torch.Tensor:
    """Draw spans for rows cut at uniform positions, each document with a uniform prefix."""
    tokens = torch.zeros(batch, length + 1, dtype=torch.int64)
    prefixes = []
    for row in tokens:
        cuts = sorted(generator.sample(range(1, length), documents - 1))
        row[[cut - 1 for cut in cuts]] = _END_OF_DOCUMENT
        bounds = zip([0, *cuts], [*cuts, length], strict=True)
        prefixes.append([generator.randint(1, end - start) for start, end in bounds])
    return build_batch(tokens, prefixes, eod_id=_END_OF_DOCUMENT).spans
