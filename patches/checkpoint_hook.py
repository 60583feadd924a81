"""Let a callback write the checkpoint when Megatron's loop decides to save.

Stock Megatron has one format for full sharding and another for the rest, and cannot move between
them. Under full sharding it names layers by their place in a stage, so pipeline stages overwrite
each other. Without Apex its distributed optimizer cannot load. The loop has no slot for another
writer. Delete this when one stock format serves every layout.
"""

from collections.abc import Callable
from typing import Any

from . import require_tested_megatron


def apply(save: Callable[[int, Callable[[], None]], None]) -> None:
    """Have `save` called on every rank, with the step and a function to call once it is durable."""
    from megatron.training import training

    require_tested_megatron()

    def save_checkpoint(step: int, *_: Any, on_saved: Any = None, **__: Any) -> None:
        save(step, on_saved or (lambda: None))

    training.save_checkpoint = save_checkpoint
