"""Take a step again, on the same batches, when its gradients have overflowed.

Stock Megatron drops such a step and its samples, so a short run whose loss scale starts too high
learns nothing. Its rerun machinery repeats a step only to diagnose hardware. Delete this when
Megatron can settle a loss scale without losing steps.
"""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import require_tested_megatron


def apply(may_repeat: Callable[[], bool], prepare: Callable[[], bool]) -> None:
    """Ask `may_repeat` before each attempt at a step, and repeat it if `prepare` then agrees.

    Both must do the same on all ranks. Only an attempt that may be repeated holds on to batches.
    """
    from megatron.training import training

    require_tested_megatron()
    stock = getattr(training.train_step, "unrepeated", training.train_step)

    def train_step(forward: Any, batches: Any, *args: Any, **options: Any) -> Any:
        while may_repeat():
            attempt, batches = _fork(batches)
            result = stock(forward, attempt, *args, **options)
            _losses, overflowed, *_ = result
            if not (overflowed and prepare()):
                return result
        return stock(forward, batches, *args, **options)

    vars(train_step)["unrepeated"] = stock
    training.train_step = train_step


def _fork(batches: Any) -> tuple[Any, Any]:
    """Return two readers of the same batches. An interleaved schedule has a list of loaders."""
    if isinstance(batches, list):
        forks = [_fork(each) for each in batches]
        return [first for first, _ in forks], [second for _, second in forks]
    # Megatron's loaders have `__next__` alone.
    own = (tree_map_only(Tensor, _unshared, batch) for batch in iter(batches.__next__, None))
    first, second = itertools.tee(own)
    return first, second


def _unshared(tensor: Tensor) -> Tensor:
    """Copy a tensor out of a loader worker's memory, where each one keeps a file open."""
    return tensor.clone() if tensor.is_shared() else tensor
