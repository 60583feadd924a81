"""16 bits at ZeRO stage 0, where DeepSpeed 0.20's wrapper of a torch optimizer takes wrong steps.

`engine.backward` does not scale the loss, though the step unscales the gradients. It does so by the
scale for the next step, and its norm leaves out all tensor-parallel ranks but the first. Delete
this when the tests of stage 0 pass without it.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_tensor_model_parallel_attributes


def is_wrapped(engine: Any) -> bool:
    return not engine.zero_optimization() and engine.optimizer is not engine.basic_optimizer


def masters(engine: Any) -> dict[torch.Tensor, torch.Tensor]:
    """Each parameter's fp32 copy. Empty where there is no wrapper."""
    if not is_wrapped(engine):
        return {}
    optimizer = engine.optimizer
    return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))


def scale_backward(engine: Any, loss: torch.Tensor) -> None:
    """Sets the loss's own gradient, which stays right should DeepSpeed come to scale it too."""
    scale = engine.optimizer.loss_scale_config.cur_scale
    loss.register_hook(lambda gradient: torch.full_like(gradient, scale))


def repair_next_step(engine: Any, clip: Callable[[list[torch.Tensor], float], Any]) -> None:
    optimizer = engine.optimizer
    scale = optimizer.loss_scale_config.cur_scale

    def unscale_and_clip(_wrong_norm: float) -> None:
        copies = masters(engine)
        for parameter, master in copies.items():
            copy_tensor_model_parallel_attributes(master, parameter)
            master.grad /= scale
        optimizer._global_grad_norm = clip([*copies.values()], optimizer.clip_grad or torch.inf)

    optimizer.unscale_and_clip_grads = unscale_and_clip
