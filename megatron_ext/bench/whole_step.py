"""Time the real trainer's step, with its optimizer and default flags, against a plain GPT's.

The two take turns in one child process, since a process can train only once.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import megatron_ext.training  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext import pretrain
from megatron_ext.bench import timing
from megatron_ext.bench.cases import training_batch
from megatron_ext.bench.plain_gpt import PlainGPT
from megatron_ext.config.presets import find_preset
from megatron_ext.masks import Batch
from megatron_ext.patches import checkpoint_hook
from megatron_ext.util.errors import UsageError

# The plain model's logits for more tokens than this would not fit beside the trainer.
MOST_PLAIN_TOKENS = 2**16


def run(preset: str, length: int, prefix: int | str, rounds: int, flags: list[str]) -> Any:
    """Time both steps in a child process.

    `flags` go to the trainer. The result is ready for JSON.
    """
    with tempfile.TemporaryDirectory() as folder:
        request = json.dumps([folder, preset, length, prefix, rounds, flags])
        if status := subprocess.run([sys.executable, "-m", __name__, request]).returncode:
            raise UsageError(f"the trainer ended with status {status}, as shown above")
        return json.loads(Path(folder, "figures.json").read_text())


class _Turns(Callback):
    """Times each of the trainer's steps, then lets the plain model take one."""

    def __init__(self, plain: PlainGPT, prefix: int | str) -> None:
        self._plain, self._prefix, self._device = plain, prefix, timing.default_device()
        self.seconds: dict[str, list[float]] = {"ours": [], "compiled": []}

    def on_train_start(self, context: CallbackContext) -> None:
        checkpoint_hook.apply(lambda step, on_saved: None)
        args, (model,) = get_args(), context.model
        sizes = range(min(args.micro_batch_size, MOST_PLAIN_TOKENS // args.seq_length), 0, -1)
        rows = next((size for size in sizes if args.global_batch_size % size == 0), 1)
        self.rows = {"ours": args.micro_batch_size, "compiled": rows}
        self.step_rows = args.global_batch_size
        batch = training_batch(self._prefix, rows, args.seq_length, args.vocab_size)
        self._batches = [Batch(*(x.to(self._device) for x in batch))] * (self.step_rows // rows)
        with torch.no_grad():
            model.eval()  # which leaves FP8 out
            losses = model(*batch[:2], batch.spans, labels=batch.labels, loss_mask=batch.loss_mask)
            model.train()
        if args.engine == "megatron":  # DeepSpeed's parameters may be partitioned
            self._plain.copy_weights(model)
            expected = losses.sum() / batch.loss_mask.sum()
            loss = self._plain.step(self._batches[:1])
            if not abs(loss - expected) < 2e-3 * expected:
                raise RuntimeError("the plain model disagrees with ours, so nothing was timed")

    def on_train_step_start(self, context: CallbackContext) -> None:
        timing.synchronize(self._device)
        self._began = time.perf_counter()

    def on_train_step_end(self, context: CallbackContext) -> None:
        timing.synchronize(self._device)
        self.seconds["ours"].append(time.perf_counter() - self._began)
        self.on_train_step_start(context)
        self._plain.step(self._batches)
        timing.synchronize(self._device)
        self.seconds["compiled"].append(time.perf_counter() - self._began)


def _measure(
    folder: str, preset: str, length: int, prefix: int | str, rounds: int, flags: list[str]
) -> int:
    device = timing.default_device()
    timing.keep_freed_memory()
    dtype = timing.training_dtype(device)
    shape = find_preset(preset).shape(max_position_embeddings=length)
    turns = _Turns(PlainGPT(shape, device, dtype), prefix)
    if dtype != torch.float32:
        flags.append(f"--{timing.DTYPE_NAMES[dtype]}")
    flags += ["--preset", preset, "--seq-length", str(length), "--prefix-length", str(prefix)]
    flags += ["--mock-data", "--train-iters", str(rounds + 1), "--eval-iters", "0"]
    if status := pretrain.main([*flags, "--run-dir", folder], callbacks=[turns]):
        return status
    tokens = turns.step_rows * length
    speeds = {name: tokens / statistics.median(each[1:]) for name, each in turns.seconds.items()}
    summary = json.loads(Path(folder, "run.json").read_text())["starts"][0]["summary"]
    figures = {
        "global_batch_size": turns.step_rows,
        "micro_batch_size": turns.rows,
        "tokens_per_second": speeds,
        "speedup": speeds["ours"] / speeds["compiled"],
        "kernel": summary["kernel"],
        "fast_paths": summary["fast paths"],
    }
    Path(folder, "figures.json").write_text(json.dumps(figures))
    return 0


if __name__ == "__main__":
    sys.exit(_measure(*json.loads(sys.argv[1])))
