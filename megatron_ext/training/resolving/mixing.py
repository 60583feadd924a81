"""Whether a resume keeps its corpora's weights or changes them, and what the checkpoint notes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from megatron_ext.config.flags import Flags
from megatron_ext.data.mixture import Mixture
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.source import Source
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError


def find_mixture(flags: Flags, source: Source, start: StartingPoint | None) -> Mixture:
    """Return the mixture of corpora: a new one, the stored one, or the stored one reweighted."""
    mixture = Mixture([fingerprint for _, fingerprint in source.training])
    if not (start and start.training):
        return mixture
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
    if len(mixture.corpora) != 1 and not source.has_weights:
        raise UsageError("--reweight needs corpora with weights, as in `--corpus 0.7 A 0.3 B`")
    return mixture.reweighted(stored.mixture, stored.consumed_samples)


def validation_sets(source: Source, folder: RunFolder) -> list[dict[str, Any]]:
    """List the held-out corpora for `sagpt eval`."""
    return [
        {"prefix": stored_path(Path(prefix), folder), "fingerprint": fingerprint}
        for prefix, fingerprint in source.validation
    ]


def stored_path(path: Path, folder: RunFolder) -> str:
    """Spell a path for a checkpoint. One inside the run folder is relative, and moves with it."""
    path = path.resolve()
    if path.is_relative_to(folder.path.resolve()):
        return os.path.relpath(path, folder.checkpoints.resolve())
    return str(path)
