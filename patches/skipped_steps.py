"""Treat a step of `--iterations-to-skip` like one whose gradients overflowed.

Stock Megatron jumps to the next step, past the save, validation and exit that were due. It also
advances the loader of tensor-parallel rank 0 only, and fails on the interleaved schedule's list of
loaders. Here every rank reads its own batches, so each must advance. Delete this when Megatron
skips through the user's forward step, and goes on with the rest of its loop.
"""

from collections.abc import Container
from typing import Any

from . import require_tested_megatron


def apply(train_config: Any, steps: Container[int]) -> None:
    """Empty the list in Megatron's `TrainingConfig`, and skip `steps`, which may grow, instead."""
    from megatron.core.num_microbatches_calculator import get_num_microbatches
    from megatron.training import training

    require_tested_megatron()
    stock, train_config.iterations_to_skip = training.train_step, []

    def train_step(forward: Any, batches: Any, *args: Any, iteration: int, **options: Any) -> Any:
        if iteration + 1 not in steps:
            return stock(forward, batches, *args, iteration=iteration, **options)
        for iterator in batches if isinstance(batches, list) else [batches]:
            for _ in range(get_num_microbatches()):
                next(iterator)
        no_losses: dict[str, Any] = {}
        skipped, no_exit, no_figures = 1, (False, False, 0), (None,) * 4
        return no_losses, skipped, *no_exit, *no_figures, get_num_microbatches()

    training.train_step = train_step
