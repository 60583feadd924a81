"""The run folder: its lock, and which checkpoints it keeps."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import socket
import time
from pathlib import Path

from megatron_ext.checkpoint.folders import mark_latest, saved_steps, step_folder
from megatron_ext.util.errors import UsageError

DRAFT_SUFFIX = ".partial"


class RunFolder:
    def __init__(self, path: Path, checkpoints: Path | None = None) -> None:
        self.path = path
        self.checkpoints = checkpoints or path / "checkpoints"
        self.log = path / "train.log"
        self._locks: list[int] = []

    def lock(self) -> list[str]:
        """Create the folder and keep other jobs out. Returns warnings.

        The system drops these locks when the process dies, so a killed job leaves none behind.
        """
        warnings = []
        for folder in {self.path.resolve(), self.checkpoints.resolve()}:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise UsageError(
                    f"cannot write to {folder}: {error.strerror}; choose another --run-dir"
                ) from None
            self._locks.append(descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    owner = os.read(descriptor, 100).decode(errors="replace").strip()
                    raise UsageError(
                        f"{self.path} is in use by another job ({owner}): "
                        "wait for it, or choose another --run-dir"
                    ) from None
                warnings.append(f"{folder} cannot be locked, so a second job would not be refused")
            os.write(
                descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(100).encode()
            )
        return warnings

    def unlock(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def draft(self, step: int) -> Path:
        return step_folder(self.checkpoints, step).with_suffix(DRAFT_SUFFIX)

    def remove_drafts(self) -> None:
        for draft in self.checkpoints.glob(f"iter_*{DRAFT_SUFFIX}"):
            shutil.rmtree(draft)

    def go_back_to(self, step: int) -> Path | None:
        """Move later checkpoints, and a copy of the metrics, aside. Returns where to."""
        later = [saved for saved in saved_steps(self.checkpoints) if saved > step]
        if not later:
            return None
        mark_latest(self.checkpoints, step)
        aside = self.checkpoints / time.strftime(f"after_{step}_set_aside_%Y%m%d_%H%M%S")
        aside.mkdir(exist_ok=True)
        for metrics in self.path.glob("metrics.jsonl"):
            shutil.copy(metrics, aside)
        for saved in later:
            step_folder(self.checkpoints, saved).rename(step_folder(aside, saved))
        return aside

    def prune(self, keep: int, milestone_interval: int | None) -> None:
        for step in saved_steps(self.checkpoints)[:-keep]:
            if not milestone_interval or step % milestone_interval:
                # Renamed first, so that a half-deleted checkpoint never looks complete.
                step_folder(self.checkpoints, step).rename(self.draft(step))
        self.remove_drafts()
