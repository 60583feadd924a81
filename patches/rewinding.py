"""Send Megatron's loop back to an earlier step, without leaving it.

Stock Megatron can only go back in a new process. Under Slurm that means a wait in the queue, and
plain torchrun would not start one at all. Delete this when its loop can be given a new position.
"""

from collections.abc import Callable
from typing import Any

from . import early_validation


def apply(train_samples: Any) -> Callable[[int, int, int], None]:
    """Return a function of a step, its consumed samples and the last step of the run.

    Call it in `on_train_step_end`. The next step then follows the given one, and no validation,
    save or exit comes in between.
    """
    from megatron.training import global_vars, training

    early_validation.apply()  # the loop may pass its first step again, and enable a hook twice
    stock = training.checkpoint_and_decide_exit
    stock = getattr(stock, "stock", stock)
    pending: list[tuple[int, bool]] = []

    def rewind(step: int, consumed: int, last_step: int) -> None:
        global_vars.get_run_config().train.train_iters = last_step
        state = global_vars.get_train_state()
        pending.append((consumed, state.do_valid))
        state.iteration, state.do_valid = step - 1, False  # the loop is about to count this step

    def checkpoint_and_decide_exit(model: Any, optimizer: Any, *args: Any, **options: Any) -> bool:
        if not pending:
            return bool(stock(model, optimizer, *args, **options))
        state, batches = global_vars.get_train_state(), args[-1]
        consumed, state.do_valid = pending.pop()
        state.consumed_train_samples = consumed
        for each in batches if isinstance(batches, list) else [batches]:
            each.iterable = iter(training.build_pretraining_data_loader(train_samples, consumed))
        # The loop turns on the gathering of weights only after the job's own first update.
        if training.should_disable_forward_pre_hook(global_vars.get_args(), optimizer):
            training.enable_forward_pre_hook(model)
        return False

    vars(checkpoint_and_decide_exit)["stock"] = stock
    training.checkpoint_and_decide_exit = checkpoint_and_decide_exit
    return rewind
