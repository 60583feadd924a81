"""The files of a run folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.config.flags import Flags
from megatron_ext.util import metrics
from megatron_ext.util.files import locked
from megatron_ext.util.markers import run_folder_path


@dataclass(frozen=True)
class RunFolder:
    path: Path
    checkpoints: Path

    @classmethod
    def from_flags(cls, flags: Flags) -> RunFolder:
        path = run_folder_path(flags.run_dir, flags.save, flags.preset)
        return cls(path, Path(flags.save or path / "checkpoints"))

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def metrics(self) -> Path:
        return self.path / metrics.FILE

    @contextmanager
    def lock(self) -> Iterator[list[str]]:
        """Create the folders and keep other jobs out. Yield a warning for each that has no lock."""
        with ExitStack() as locks:
            yield [
                warning
                for folder in sorted({self.path.resolve(), self.checkpoints.resolve()})
                for warning in locks.enter_context(
                    locked(folder, advice="; or use another --run-dir")
                )
            ]
