"""Make DeepSpeed's 16-bit steps correct at ZeRO stage 0.

At that stage stock DeepSpeed wraps a torch optimizer, and `engine.backward` does not scale the
loss, though the step unscales the gradients. The step also unscales by the next step's scale, and
its norm leaves out all tensor-parallel ranks but the first. Delete this when the tests of stage 0
pass without it.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import require_tested_deepspeed


def apply(engine: Any, masters: dict[Any, Any], clip: Callable[[list[Any], float], Any]) -> None:
    """Repair one engine, given each parameter's fp32 copy. `clip` returns the norm."""
    from megatron.core.tensor_parallel import copy_tensor_model_parallel_attributes

    require_tested_deepspeed()
    optimizer, scale = engine.optimizer, 1.0

    def backward(loss: torch.Tensor, **options: Any) -> None:
        nonlocal scale
        scale = optimizer.loss_scale_config.cur_scale
        # Setting the loss's own gradient stays right even if DeepSpeed comes to scale the loss too.
        loss.register_hook(lambda gradient: torch.full_like(gradient, scale))
        type(engine).backward(engine, loss, **options)

    def unscale_and_clip(_wrong_norm: float) -> None:
        for parameter, master in masters.items():
            copy_tensor_model_parallel_attributes(master, parameter)
            master.grad /= scale
        optimizer._global_grad_norm = clip([*masters.values()], optimizer.clip_grad or torch.inf)

    engine.backward, optimizer.unscale_and_clip_grads = backward, unscale_and_clip
