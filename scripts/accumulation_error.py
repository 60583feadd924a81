"""Measure the error of accumulating micro-batches' gradients in fp16, with the real trainer.

python scripts/accumulation_error.py [MICRO_BATCHES ...]

One step is taken for each count, at a learning rate of 0, and its gradient is compared with that of
an fp32 run on the same weights and samples.
"""

from __future__ import annotations

import itertools
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from megatron.training.callbacks import Callback

from megatron_ext.pretrain import main as pretrain

LENGTH = 32
MODEL = (
    "--num-layers=2",
    "--hidden-size=64",
    "--num-attention-heads=2",
    f"--seq-length={LENGTH}",
    "--vocab-size=512",
    "--micro-batch-size=1",
    "--sharding=none",
    "--lr=0",
    "--clip-grad=0",
    "--eval-iters=0",
)
# At this scale no step overflows, and the smallest gradients stay far from underflow.
PRECISIONS = {
    "fp32": (),
    "summed in fp16": ("--fp16", "--loss-scale=4096", "--no-accumulate-allreduce-grads-in-fp32"),
    "summed in fp32": ("--fp16", "--loss-scale=4096", "--accumulate-allreduce-grads-in-fp32"),
}


class SaveGradients(Callback):
    def __init__(self, path: Path) -> None:
        self._path, self._gradients = path, list[torch.Tensor]()

    def on_train_step_end(self, context: Any) -> None:
        masters = (getattr(p, "main_param", p) for p in context.model[0].parameters())
        self._gradients.append(torch.cat([p.grad.flatten() for p in masters]).double())
        torch.save(torch.stack(self._gradients), self._path)


def _train(flags: list[str], path: Path) -> None:
    sys.exit(pretrain(flags, callbacks=[SaveGradients(path)]))


def gradients(counts: list[int], precision: tuple[str, ...], folder: Path) -> torch.Tensor:
    """Train, and return the unscaled gradient of each step as `[steps, parameters]`."""
    starts = itertools.accumulate(counts, initial=0)
    schedule = ",".join(f"{LENGTH * at}:{n}" for at, n in zip(starts, counts, strict=False))
    flags = [*MODEL, *precision, f"--run-dir={folder}", f"--train-iters={len(counts)}"]
    arguments = ([*flags, f"--step-batch-size-schedule={schedule}"], folder / "gradients.pt")
    process = multiprocessing.get_context("spawn").Process(target=_train, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)
    return torch.load(arguments[1], weights_only=True)


def main() -> None:
    counts = sorted(set(map(int, sys.argv[1:]))) or [1, 4, 16, 64, 256, 768]
    with tempfile.TemporaryDirectory() as folder:
        found = {
            name: gradients(counts, flags, Path(folder, str(place)))
            for place, (name, flags) in enumerate(PRECISIONS.items())
        }
    exact = found.pop("fp32")
    print(f"{'micro-batches':>16}", *(f"{count:>8}" for count in counts))
    for name, summed in found.items():
        errors = (summed - exact).norm(dim=1) / exact.norm(dim=1)
        print(f"{name:>16}", *(f"{error:8.3%}" for error in errors))


if __name__ == "__main__":
    main()
