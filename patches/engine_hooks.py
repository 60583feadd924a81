"""Let another engine build the model and take the steps inside Megatron's loop.

Stock `pretrain` always wraps the model in its own data parallelism and steps its own optimizer. A
second loop would have to repeat its validation, saving, logging and callbacks. Delete this when
`pretrain` has slots for the two.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import require_tested_megatron


def apply(
    set_up: Callable[[Any], tuple[list[Any], Any, Any]],
    step: Callable[[Any, Any], tuple[float, float | None]],
) -> None:
    """Make Megatron's loop call `set_up` and `step` in place of its own functions.

    `set_up` takes the process groups, and returns the model chunks, the optimizer and the
    scheduler. `step` takes the batches and the scheduler, and returns the loss and the gradient
    norm, which is None after an overflow.
    """
    from megatron.core.num_microbatches_calculator import get_num_microbatches
    from megatron.training import training

    require_tested_megatron()

    def train_step(
        _: Any, batches: Any, _model: Any, _optimizer: Any, scheduler: Any, *__: Any, **___: Any
    ) -> Any:
        loss, norm = step(batches, scheduler)
        losses = {
            "lm loss": torch.tensor(loss, device="cuda" if torch.cuda.is_available() else "cpu")
        }
        no_exit = (False, False, 0)
        return losses, int(norm is None), *no_exit, norm, None, None, None, get_num_microbatches()

    training.setup_model_and_optimizer = lambda *_, pg_collection, **__: set_up(pg_collection)
    training.train_step = train_step
