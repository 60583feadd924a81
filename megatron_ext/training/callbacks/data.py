"""Building the datasets before the model, so that bad data is refused early."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.data.dataset import Samples, build_samples
from megatron_ext.data.integrity import unchecked_warning
from megatron_ext.objectives.base import Objective
from megatron_ext.training.ranks import Ranks
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import locked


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

        def build() -> None:
            self.splits = self.splits or build_samples(dataset, self._objective, *sizes)

        def write_index() -> list[str]:
            advice = "" if self._owns_index else ", or choose another --data-cache-path"
            with _writing_index(Path(dataset.path_to_cache), advice):
                build()
            blends = filter(None, dataset.blend_per_split or [dataset.blend])
            prefixes = sorted({prefix for blend in blends for prefix in blend[0]})
            return list(filter(None, map(unchecked_warning, prefixes)))

        self.warnings += self._ranks.first(write_index)
        self._ranks.together(build)
        if validation.eval_iters and self.splits[1] is None:
            self.warnings.append("no validation, since its share of the data holds no sample")
            validation.eval_iters = 0  # Megatron would validate on no loader


@contextlib.contextmanager
def _writing_index(folder: Path, advice: str) -> Iterator[None]:
    """Be the folder's only writer. What a killed job left half written, Megatron would take."""
    marker = folder / "complete"
    with locked(folder, wait=True, advice=advice):
        if not marker.exists():
            for file in folder.glob("*.npy"):
                file.unlink()
        marker.unlink(missing_ok=True)
        try:
            yield
        except UsageError:  # a refusal comes between two files, and must not cost the others
            marker.touch()
            raise
        marker.touch()
