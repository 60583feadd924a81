"""Whether a resume keeps its corpora's weights or changes them, and what the checkpoint notes."""

from __future__ import annotations

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.config.flags import Flags
from megatron_ext.data.epochs import epoch_size
from megatron_ext.data.mixture import Mixture
from megatron_ext.data.tracing import Reading
from megatron_ext.objectives.base import Objective
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.resolving.source import Source
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError


def find_mixture(
    flags: Flags, source: Source, start: StartingPoint | None, objective: Objective
) -> Mixture:
    """Return the mixture of corpora: a new one, the stored one, or the stored one reweighted."""
    mixture = Mixture([fingerprint for _, fingerprint in source.training])
    if not (start and start.training):
        return _after(start.manifest, mixture, flags, source, objective) if start else mixture
    stored = start.training
    if stored.data_order["corpus"] == source.fingerprint:
        return mixture.resumed(stored.mixture)
    read = stored.mixture.get("rows_read", {})
    if not flags.reweight:
        if read.keys() & mixture.corpora:
            raise UsageError(
                f"cannot continue from {start.folder}: its corpus is another mixture, of other "
                "corpora or weights: repeat its flags, or add --reweight to go on with this one"
            )
        return mixture  # other data altogether, which is refused with the other differences
    if not read:
        raise UsageError(
            f"--reweight: {start.folder} does not say how far it has read each corpus: resume it "
            "with its own data until it has saved once more"
        )
    if len(mixture.corpora) != 1 and source.weights is None:
        raise UsageError("--reweight needs corpora with weights, as in `--corpus 0.7 A 0.3 B`")
    return mixture.reweighted(stored.mixture, stored.consumed_samples)


def _after(
    base: Manifest, mixture: Mixture, flags: Flags, source: Source, objective: Objective
) -> Mixture:
    """Go on in each corpus that the starting weights have read.

    The next row follows where the rows are the same, and otherwise an epoch in a fresh order.
    """
    if (stored := base.training) is None:
        return mixture
    order, read = stored.data_order, stored.mixture.get("rows_read", {})
    if not read and order["corpus"] == source.fingerprint and len(mixture.corpora) == 1:
        read = {mixture.corpora[0]: stored.consumed_samples}
    old = (base.final_objective, order["split"], order["seq_length"], order["seed"])
    new = (objective, flags.split, flags.seq_length, flags.seed)
    kinds = [(x.reads_pairs, x.row_length(n), split, seed) for x, split, n, seed in (old, new)]
    first_rows, offsets = {}, dict(stored.mixture.get("epoch_offsets", {}))
    for prefix, corpus in source.training:
        first_rows[corpus] = rows = read.get(corpus, 0)
        if rows and kinds[0] != kinds[1]:
            epochs = rows / max(1, epoch_size(prefix, *old))
            first_rows[corpus] = math.ceil(epochs) * epoch_size(prefix, *new)
            offsets[corpus] = offsets.get(corpus, 0) + epochs - math.ceil(epochs)
    first_rows = {corpus: rows for corpus, rows in first_rows.items() if rows}
    return replace(mixture, first_rows=first_rows, epoch_offsets=offsets)


def describe_reading(settings: Settings, index_size: int) -> Reading | None:
    """Describe how the job reads its data, for `sagpt samples`."""
    flags, source, schedule = settings.flags, settings.source, settings.schedule
    if not source.training:
        return None

    def in_the_run(path: str) -> str:
        return stored_path(Path(path), settings.folder, settings.folder.path)

    prefixes = tuple(prefix for prefix, _ in source.training)
    return Reading(
        schedule.first_step,
        schedule.last_step,
        list(schedule.course.stretches),
        list(map(in_the_run, prefixes)),
        source.fingerprint,
        settings.objective.row_length(flags.seq_length),
        settings.objective.reads_pairs,
        flags.seed,
        flags.split,
        asdict(settings.mixture),
        source.weights,
        prefixes,
        in_the_run(source.dataset_flags["data_cache_path"]),
        index_size,
        (settings.run.shape.vocab_size, source.eod_id),
    )


def validation_sets(source: Source, folder: RunFolder) -> list[dict[str, Any]]:
    """List the held-out corpora for `sagpt eval`."""
    return [
        {"prefix": stored_path(Path(prefix), folder), "fingerprint": fingerprint}
        for prefix, fingerprint in source.validation
    ]


def stored_path(path: Path, folder: RunFolder, base: Path | None = None) -> str:
    """Spell a path to store. One inside the run folder is relative, and moves with it.

    It is relative to `base`, which by default is the folder of the checkpoints.
    """
    path = path.resolve()
    if path.is_relative_to(folder.path.resolve()):
        return os.path.relpath(path, (base or folder.checkpoints).resolve())
    return str(path)
