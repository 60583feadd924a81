"""Take the gradient's norm, and clip it, in a few launches.

Without Apex, stock Megatron waits for the device once for each parameter's norm, and scales each
gradient through a copy. Delete this when its fallbacks use torch's `foreach` operators.
"""

from typing import Any

import torch

from . import patch


@patch
def apply() -> None:
    from megatron.core import utils
    from megatron.core.optimizer import clip_grads

    def norm(_chunk: int, _flag: Any, lists: Any, _each: bool) -> tuple[torch.Tensor, None]:
        return torch.nn.utils.get_total_norm(lists[0]).float().reshape(1), None

    def scale(_chunk: int, _flag: Any, lists: Any, factor: float) -> None:
        if lists[0]:
            torch._foreach_mul_(lists[0], factor)

    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = norm, scale
