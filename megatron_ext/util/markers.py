"""Name the files through which a user, a Slurm job and its ranks signal to each other.

This module does not import torch.
"""

from __future__ import annotations

import os
from pathlib import Path

STOP_FILES = ("STOP", "stop")


def run_folder_path(run_dir: str | Path | None, save: str | None, preset: str | None) -> Path:
    return Path(run_dir or save or Path("runs", preset or "tiny"))


def stop_file(run_dir: Path) -> Path | None:
    return next((run_dir / name for name in STOP_FILES if (run_dir / name).exists()), None)


class JobMarkers:
    """Names the marker files of this process's Slurm job. They exist only under `sagpt launch`."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "slurm" / os.environ.get("SLURM_JOB_ID", "none")
        self.pause = self.folder / "pause"  # the job asks its ranks to save and leave
        self.outcome = self.folder / "outcome"  # why they left: finished, paused, stopped, refused
        self.crashes = self.folder / "crashes"

    def report(self, outcome: str) -> None:
        if self.folder.is_dir():
            self.outcome.write_text(outcome)
