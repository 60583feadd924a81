"""Building the datasets before the model, so that bad data is refused early."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.data.dataset import Samples, build_samples
from megatron_ext.objectives.base import Objective
from megatron_ext.training.ranks import Ranks


class Datasets(Callback):
    """Also the dataset provider that Megatron's `pretrain` calls."""

    is_distributed = True  # every rank reads its own batches

    def __init__(
        self, config: Any, objective: Objective, train_size: int, owns_index: bool, ranks: Ranks
    ) -> None:
        self._config, self._objective, self._ranks = config, objective, ranks
        self._train_size, self._owns_index = train_size, owns_index
        self.splits: list[Samples | None] = []
        self.warnings: list[str] = []

    def __call__(self, sizes: Any, vp_stage: int | None = None) -> list[Samples | None]:
        return self.splits

    def on_setup_start(self, context: CallbackContext) -> None:
        dataset, validation = self._config.data.dataset, self._config.validation
        sizes = (self._train_size, validation.eval_iters * validation.eval_global_batch_size)
        marker = Path(dataset.path_to_cache, "complete")
        if self._owns_index:
            self._ranks.first(lambda: _drop_unless_complete(marker))
        self.splits = self._ranks.together(lambda: build_samples(dataset, self._objective, *sizes))
        if self._owns_index:
            self._ranks.first(marker.touch)
        if validation.eval_iters and self.splits[1] is None:
            self.warnings.append("no validation, since its share of the data holds no sample")
            validation.eval_iters = 0  # Megatron would validate on no loader


def _drop_unless_complete(marker: Path) -> None:
    """Delete an index that a killed job left half written, which Megatron would take."""
    if marker.exists():
        marker.unlink()
    else:
        shutil.rmtree(marker.parent, ignore_errors=True)
        marker.parent.mkdir(parents=True, exist_ok=True)
