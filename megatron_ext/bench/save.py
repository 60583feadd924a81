"""Time how long a background save stops the real trainer, against a blocking save.

The two kinds take turns in one child process, since a process can train only once.
"""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import megatron_ext.training  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext import pretrain
from megatron_ext.bench import timing
from megatron_ext.checkpoint import folders
from megatron_ext.training.callbacks import checkpoints
from megatron_ext.training.saving import BackgroundWriter, CheckpointWriter, Save
from megatron_ext.util.errors import UsageError

# Short steps with a save after every second one, so that each save follows an undisturbed step.
FLAGS = """--mock-data --seq-length 64 --micro-batch-size 1 --global-batch-size 1 --eval-iters 0
    --num-workers 0 --save-interval 2 --async-save --on-divergence continue"""


def run(preset: str, layers: int, rounds: int, folder: Path) -> Any:
    """Time both kinds of save, in a temporary folder inside `folder`, and return the figures."""
    if min(rounds, layers) < 1:
        raise UsageError(f"--rounds and --num-layers must be at least 1, not {rounds} and {layers}")
    if not folder.is_dir():
        raise UsageError(f"{folder} is no folder: give --folder one on the disk to measure")
    with tempfile.TemporaryDirectory(prefix="sagpt-bench-save-", dir=folder) as scratch:
        request = json.dumps([scratch, preset, layers, rounds])
        if status := subprocess.run([sys.executable, "-m", __name__, request]).returncode:
            raise UsageError(f"the trainer ended with status {status}, as shown above")
        return json.loads(Path(scratch, "figures.json").read_text())


class _Turns(Callback):
    """Has the saves take turns, and times each step and the whole gap that holds a save."""

    def __init__(self, root: Path) -> None:
        self._root, self._device = root, timing.default_device()
        self._saves, self._latest = 0, ""  # the kind of the save that came before this step
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def make_writer(self, *arguments: Any) -> Any:
        """Build both of the trainer's writers, and return a stand-in for its own."""
        background = self._background = BackgroundWriter(*arguments)
        self._blocking = CheckpointWriter(*arguments)
        return mock.Mock(save=self._save, poll=background.poll, wait=background.wait)

    def _save(self, save: Save) -> None:
        if save.is_final:  # no step follows it
            return
        self.parameters = save.manifest.shape.parameter_count()
        self.checkpoint_bytes = sum(shard.data.nbytes for shard in save.shards)
        self._latest = "blocking" if self._saves % 2 else "background"
        self._saves += 1
        (self._blocking if self._latest == "blocking" else self._background).save(save)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._began = self._now()
        if self._latest:
            self.seconds[self._latest].append(self._began - self._ended)

    def on_train_step_end(self, context: CallbackContext) -> None:
        kind = "step while writing" if self._latest == "background" else "step"
        self.seconds[kind].append(self._now() - self._began)
        self._background.wait()
        for step in folders.saved_steps(self._root):  # here, so that no save is timed with it
            shutil.rmtree(folders.step_folder(self._root, step))
        self._latest, self._ended = "", self._now()

    def _now(self) -> float:
        timing.synchronize(self._device)
        return time.perf_counter()


def _measure(folder: str, preset: str, layers: int, rounds: int) -> int:
    device, turns = timing.default_device(), _Turns(Path(folder, "checkpoints"))
    saves = 1 + 2 * rounds  # the first one, which allocates the host's buffers, and then pairs
    flags = [*FLAGS.split(), "--preset", preset, "--num-layers", str(layers)]
    flags += ["--train-iters", str(2 * saves + 1), "--run-dir", folder]
    if (dtype := timing.training_dtype(device)) != torch.float32:
        flags.append(f"--{timing.DTYPE_NAMES[dtype]}")
    with mock.patch.object(checkpoints, "BackgroundWriter", turns.make_writer):
        if status := pretrain.main(flags, callbacks=[turns]):
            return status
    first, *later = turns.seconds["background"]
    blocking = statistics.median(turns.seconds["blocking"])
    pauses = {"blocking": blocking, "first": first, "later": statistics.median(later)}
    step = statistics.median(turns.seconds["step"][1:])
    figures = {
        "hardware": timing.hardware_name(device),
        "threads": torch.get_num_threads(),
        "parameters": turns.parameters,
        "checkpoint_bytes": turns.checkpoint_bytes,
        "rows": [
            {"save": name, "pause_seconds": seconds, "share_of_blocking": seconds / blocking}
            for name, seconds in pauses.items()
        ],
        "step_seconds": step,
        "step_slowdown": statistics.median(turns.seconds["step while writing"]) / step,
        "seconds": turns.seconds,
    }
    Path(folder, "figures.json").write_text(json.dumps(figures))
    return 0


if __name__ == "__main__":
    sys.exit(_measure(*json.loads(sys.argv[1])))
