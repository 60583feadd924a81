"""Logging each layer's gradient, weight and activation norms at an interval."""

from __future__ import annotations

from collections.abc import Callable, Container

from megatron.training.callbacks import Callback

from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Settings


class LayerNorms(Callback):
    def __init__(
        self,
        settings: Settings,
        state: Callable[[], TrainingState],
        steps_to_skip: Container[int],
        recorder: Recorder,
        ranks: Ranks,
    ) -> None:
        pass
