"""Name the files through which a user, a Slurm job and its ranks signal to each other.

This module does not import torch.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

STOP_FILES = ("STOP", "stop")
POLL_SECONDS = 0.2


def run_folder_path(run_dir: str | Path | None, save: str | None, preset: str | None) -> Path:
    return Path(run_dir or save or Path("runs", preset or "tiny"))


def stop_file(run_dir: Path) -> Path | None:
    return next((run_dir / name for name in STOP_FILES if (run_dir / name).exists()), None)


def is_listed(path: Path) -> bool:
    """Tell whether a file exists that another host may just have made.

    NFS remembers for up to a minute that a name was missing, but asks again to list a folder.
    """
    try:
        return path.name in os.listdir(path.parent)
    except FileNotFoundError:
        return is_listed(path.parent) and path.name in os.listdir(path.parent)


def wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait until the condition holds or the time is up, and tell whether it holds."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return holds


class JobMarkers:
    """Names the marker files of this process's Slurm job. They exist only under `sagpt launch`."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "slurm" / os.environ.get("SLURM_JOB_ID", "none")
        self.pause = self.folder / "pause"  # the job asks its ranks to save and leave
        self.outcome = self.folder / "outcome"  # why they left: finished, paused, stopped, refused
        self.crashes = self.folder / "crashes"
        self.blamed = self.folder / "blamed"  # the nodes that the ranks blame, by their numbers
        self.failed_nodes = self.folder / "failed_nodes"  # a node's name for each time it failed

    def report(self, outcome: str) -> None:
        if self.folder.is_dir():
            # Several ranks may report, and one that is killed must not leave the file empty.
            self.outcome.touch()
            with self.outcome.open("r+") as file:
                file.write(outcome)
                file.truncate()

    def blame(self, nodes: Iterable[str]) -> None:
        if self.folder.is_dir():
            self.blamed.write_text(" ".join(nodes))

    def ending(self, node: str) -> Path:
        """Name the file in which the launcher of this node says how a rank has failed."""
        return self.folder / f"ending-{node}"

    def endings(self) -> list[Path]:
        return list(self.folder.glob("ending-*"))
