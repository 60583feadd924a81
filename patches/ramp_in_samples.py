"""Count the steps of `--train-samples` under a batch size schedule.

Stock Megatron walks its global calculator of micro-batches for that, before it has built one, and
crashes. Delete this when `update_train_iters` walks a private one, as `--train-iters` does.
"""

from typing import Any

from . import patch


@patch
def apply() -> None:
    from megatron.core import num_microbatches_calculator as shared
    from megatron.training.config import container

    resolve = container.PretrainConfigContainer._resolve_scheduler_step_fields

    def resolve_with_a_calculator(config: Any) -> None:
        before = shared._GLOBAL_NUM_MICROBATCHES_CALCULATOR
        if config.train.step_batch_size_schedule is not None:
            lent = container._build_step_batch_size_calculator(config)
            shared._GLOBAL_NUM_MICROBATCHES_CALCULATOR = lent
        try:
            resolve(config)
        finally:
            shared._GLOBAL_NUM_MICROBATCHES_CALCULATOR = before

    container.PretrainConfigContainer._resolve_scheduler_step_fields = resolve_with_a_calculator
