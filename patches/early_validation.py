"""Validate before the first update, while all-gathers of parameters overlap the forward pass.

Stock Megatron leaves the hooks for that overlap off until a step has updated the weights. A
validation turns them off and on regardless, so one that follows only skipped steps crashes. Delete
this when its loop looks at `pre_hook_enabled` there.
"""

from typing import Any

from . import patch


@patch
def apply() -> None:
    from megatron.training import training

    enable, disable = training.enable_forward_pre_hook, training.disable_forward_pre_hook

    def enable_if_off(chunks: list[Any]) -> None:
        if not chunks[0].remove_forward_pre_hook_handles:
            enable(chunks)

    def disable_if_on(chunks: list[Any], *args: Any, **options: Any) -> None:
        if chunks[0].remove_forward_pre_hook_handles:
            disable(chunks, *args, **options)

    training.enable_forward_pre_hook = enable_if_off
    training.disable_forward_pre_hook = disable_if_on
