"""Building the datasets before the model, so that bad data is refused early."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.training.callbacks import CallbackContext

from megatron_ext.data.corpus import corpus_names
from megatron_ext.data.dataset import Samples, build_samples
from megatron_ext.data.integrity import unchecked_warning
from megatron_ext.data.mixture import Mixture, members, weights
from megatron_ext.data.rows import Rows
from megatron_ext.objectives.base import Objective
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import locked

MANY_EPOCHS = 4


class Datasets:
    """Builds the datasets, and hands them to Megatron's `pretrain` as its dataset provider."""

    is_distributed = True  # every rank reads its own batches

    def __init__(
        self,
        config: Any,
        objective: Objective,
        mixture: Mixture,
        train_size: int,
        prefix_from: int,
        owns_index: bool,
        ranks: Ranks,
    ) -> None:
        self._config, self._objective, self._ranks = config, objective, ranks
        self._mixture, self._train_size, self._owns_index = mixture, train_size, owns_index
        self._prefix_from = prefix_from
        self.splits: list[Samples | None] = []
        self.warnings: list[str] = []
        self.eval_iters = 0  # for the blend, and then again for each of its corpora

    def __call__(self, sizes: Any, vp_stage: int | None = None) -> list[Samples | None]:
        return self.splits

    def build(self, context: CallbackContext) -> None:
        dataset, validation = self._config.data.dataset, self._config.validation
        # After a rollback over a change of batch, the last step may end a little later.
        self.index_size = self._train_size + self._config.train.global_batch_size
        sizes = (self.index_size, validation.eval_iters * validation.eval_global_batch_size)

        def build() -> None:
            if not self.splits:
                order = (self._mixture, self._prefix_from)
                self.splits = build_samples(dataset, self._objective, *sizes, *order)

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
        self.eval_iters = validation.eval_iters
        validation.eval_iters *= 1 + len(self.validation_sets)
        used = filter(None, self.splits if self.eval_iters else self.splits[:1])
        corpora = (rows for samples in used for rows in members(samples.rows))
        self.warnings += [warning for rows in corpora for warning in rows.warnings()]

    @property
    def validation_sets(self) -> list[str]:
        """Name the corpora that are validated one by one, if there are several."""
        return corpus_names([r.dataset_path for r in getattr(self.splits[1], "corpora", ())])

    def progress(self, consumed: int) -> dict[str, Any]:
        """Return how far each corpus has been read, as a checkpoint stores it."""
        return self._mixture.record(self._train_rows, consumed)

    def summary(self) -> dict[str, str]:
        """Describe each corpus: its weight, its size, and its epochs by the end of the run."""
        lines = {}
        for number, (name, rows, weight, epochs) in enumerate(self._corpora(), 1):
            share = "" if weight == 1 else f"weight {weight:.3g}, "
            lines[f"corpus {number}"] = f"{name}: {share}{rows.describe()}, {epochs:.3g} epochs"
        if since := self._mixture.since:
            lines["reweighted"] = f"after {since:,} samples; each corpus goes on where it was"
        elif self._mixture.first_rows:
            lines["order"] = "goes on from the earlier run, whose epochs are counted too"
        return lines

    def repeat_warnings(self, asked_epochs: float | None) -> list[str]:
        """Warn of each corpus that is repeated often, beyond what `--epochs` has asked for."""
        step = self._config.train.global_batch_size
        return [
            f"this run repeats {name} for {epochs:,.1f} epochs, so the model may learn it by "
            "heart: add data, shorten the run with --epochs, or lower the corpus's weight"
            for name, rows, _, epochs in self._corpora()
            if epochs > max(MANY_EPOCHS, (asked_epochs or 0) + (step + 1) / rows.epoch_size)
        ]

    @property
    def _train_rows(self) -> Any:
        assert self.splits[0]
        return self.splits[0].rows

    def _corpora(self) -> Iterator[tuple[str, Rows, float, float]]:
        """Yield each training corpus's name, rows, weight and epochs. Mock data has none."""
        blend = self._train_rows
        if not self._config.data.dataset.mock:
            names = corpus_names([rows.dataset_path for rows in members(blend)])
            epochs = self._mixture.epochs(blend, self._train_size)
            yield from zip(names, members(blend), weights(blend), epochs, strict=True)


@contextlib.contextmanager
def _writing_index(folder: Path, advice: str) -> Iterator[None]:
    """Lock the index folder, and delete a killed job's partial files, which Megatron would use."""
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
