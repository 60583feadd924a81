"""The engine seam: what each way of sharding and stepping a model can do. It needs no torch."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple


class EngineFacts(NamedTuple):
    title: str
    module: str  # has the `ENGINE`, a subclass of `MegatronEngine`
    # Megatron's own data parallelism: its flags, its process groups, and its gradient buffers,
    # which can be fp32 and which the matmuls and the CUDA graphs write into.
    has_megatrons_buffers: bool
    splits_rows_and_layers: bool  # in sequence, context and pipeline parallelism
    runs_dry: bool

    def load(self) -> Any:
        """Import the engine's class. A run loads only the one that it uses."""
        return importlib.import_module(f"megatron_ext.training.engines.{self.module}").ENGINE


ENGINES = {
    "megatron": EngineFacts("Megatron", "megatron", True, True, runs_dry=True),
    "deepspeed": EngineFacts("DeepSpeed", "deepspeed.steps", False, False, runs_dry=False),
}
DEFAULT_ENGINE = "megatron"
