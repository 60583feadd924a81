"""Naming the rank that keeps the others waiting."""

from __future__ import annotations

from megatron.training.callbacks import Callback

from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Settings


class Stragglers(Callback):
    def __init__(self, settings: Settings, recorder: Recorder, ranks: Ranks) -> None:
        pass
