"""Measure the steps and seconds in which each training recipe reaches the baseline's loss.

Every figure comes from a whole run with its own schedule, since a run that is cut short has not
annealed. All runs are scored on the same held-out targets, after uniform prefixes.
"""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.bench import timing
from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.data.builtin import prepare_builtin
from megatron_ext.inference.comparison import compare
from megatron_ext.models import load_model
from megatron_ext.util import metrics
from megatron_ext.util.errors import UsageError

SCHEDULE = "--lr-decay-style WSD --lr-wsd-decay-style linear"
RECIPES = {
    "baseline": "--prefix-from 0",
    "default": "",
    "muon": "--optimizer muon",
    # These two have the default's schedule, and show what the late prefix adds to it and costs.
    "schedule alone": f"--prefix-from 0 {SCHEDULE}",
    "causal": f"--prefix-length none {SCHEDULE}",
}
HOPED_SPEEDUPS = {"default": 1.5, "muon": 2.0}  # where the search for each begins
LLAMA = "--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear"
# The baseline's steps and the model, by the type of device. A user's flags win over these.
SIZES = {
    "cuda": (2400, "--num-layers 6 --hidden-size 384 --num-attention-heads 6 --seq-length 512"),
    "cpu": (160, "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 64"),
}
ROWS = {"cuda": 64, "cpu": 32}
DECIDED = (
    "--prefix-from", "--prefix-length", "--optimizer", "--train-iters", "--train-samples",
    "--epochs", "--run-dir", "--save", "--load",
)  # fmt: skip
MOST_TRIES = 7  # of rates, which are a factor of 2 apart, and of lengths
LENGTH_FACTOR = 1.25
SCORED_TOKENS = 2**19

Trial = dict[str, Any]


def run(
    corpus: Path | None, steps: int | None, rate: float, folder: Path, flags: Sequence[str]
) -> dict[str, Any]:
    """Compare the recipes, beginning at `rate`. `flags` go to the trainer."""
    if taken := sorted({word.partition("=")[0] for word in flags} & set(DECIDED)):
        raise UsageError(f"the benchmark decides {taken[0]}: see --steps and --work-dir")
    device = timing.default_device()
    usual_steps, size = SIZES[device.type]
    steps = usual_steps if steps is None else steps
    if steps < 8 or not 0 < rate < math.inf:
        raise UsageError("--steps must be at least 8, and --lr above 0")
    corpus = corpus or prepare_builtin(folder / "corpus", 2048, None).folder
    common = f"{LLAMA} {size} --global-batch-size {ROWS[device.type]} --eval-iters 0".split()
    if device.type == "cuda" and {"--fp16", "--bf16"}.isdisjoint(flags):
        common.append(f"--{timing.DTYPE_NAMES[timing.training_dtype(device)]}")
    trials = Trials([*common, "--corpus", str(corpus.resolve()), *flags], folder)
    baseline = best_rate(lambda lr: trials.train("baseline", steps, lr), rate)
    rows = {"baseline": baseline}
    for name, hoped in HOPED_SPEEDUPS.items():
        rows[name] = _reach(trials, name, round(steps / hoped), baseline)
    speedups = {name: steps / rows[name]["steps"] for name in HOPED_SPEEDUPS}
    for name in ("schedule alone", "causal"):
        trials.train(name, round(steps / HOPED_SPEEDUPS["default"]), rows["default"]["lr"])
    return {
        "device": timing.hardware_name(device),
        "corpus": str(corpus),
        "speedups": speedups,
        "recipes": list(rows.values()),
        "trials": trials.done,
    }


@dataclass
class Trials:
    """Trains and scores runs. Their figures stay in `folder`, so the same command goes on."""

    flags: Sequence[str]
    folder: Path
    done: list[Trial] = field(default_factory=list)

    def train(self, recipe: str, steps: int, rate: float) -> Trial:
        flags = [*self.flags, *RECIPES[recipe].split(), f"--train-iters={steps}", f"--lr={rate}"]
        run_dir = self.folder / hashlib.sha256(repr(flags).encode()).hexdigest()[:12]
        note = run_dir.with_suffix(".json")
        if not note.exists():
            figures = {"recipe": recipe, "steps": steps, "lr": rate} | _train(run_dir, flags)
            note.write_text(json.dumps(figures))
            shutil.rmtree(run_dir)
        self.done.append(trial := json.loads(note.read_text()))
        print("{recipe}, {steps} steps at {lr:g}: loss {loss}".format(**trial), file=sys.stderr)
        return trial


def _train(run_dir: Path, flags: list[str]) -> Trial:
    """Return a run's seconds in steps and its two losses, which are None if it has diverged."""
    command = [sys.executable, "-m", "megatron_ext.pretrain", *flags, f"--run-dir={run_dir}"]
    ended = subprocess.run(command, capture_output=True, text=True)
    if "training diverged" in ended.stderr:
        return dict.fromkeys(("loss", "causal_loss", "seconds"))
    if ended.returncode:
        raise UsageError(f"the trainer failed: {ended.stderr.strip()[-2000:]}")
    (score,) = compare([str(run_dir)], load_model, max_tokens=SCORED_TOKENS, batch_size=32)
    training = json.loads((run_dir / "run.json").read_text())["starts"][-1]["summary"]
    lines = metrics.iter_metrics(run_dir / metrics.FILE)
    speed = statistics.median(line["tokens_per_second"] for line in lines if "loss" in line)
    manifest = read_manifest(find_checkpoint(run_dir))
    assert manifest.training
    tokens = manifest.training.consumed_samples * manifest.training.data_order["seq_length"]
    return {
        "loss": score["prefix"]["loss"],
        "causal_loss": score["causal"]["loss"],
        "targets": score["target_tokens"],
        "seconds": tokens / speed,  # at the median, without compiling
        "model": training["model"],
    }


def _loss(trial: Trial) -> float:
    return math.inf if trial["loss"] is None else trial["loss"]


def best_rate(train: Callable[[float], Trial], rate: float) -> Trial:
    """Halve and double the rate until the best one lies between two worse ones."""
    tried = [train(rate), train(2 * rate)]  # ascending
    while (best := min(tried, key=_loss)) is tried[0] or best is tried[-1]:
        if len(tried) == MOST_TRIES:
            raise UsageError(f"the best rate is beyond {best['lr']:g}: begin there with --lr")
        is_lowest = best is tried[0]
        trial = train(best["lr"] / 2 if is_lowest else best["lr"] * 2)
        tried.insert(0 if is_lowest else len(tried), trial)
    return best


def _reach(trials: Trials, recipe: str, steps: int, baseline: Trial) -> Trial:
    first = best_rate(lambda lr: trials.train(recipe, steps, lr), baseline["lr"])
    return steps_to_reach(lambda n: trials.train(recipe, n, first["lr"]), first, baseline["loss"])


def steps_to_reach(train: Callable[[int], Trial], first: Trial, loss: float) -> Trial:
    """Find two lengths whose losses lie on either side of `loss`, and interpolate between them."""
    one, is_enough = first, _loss(first) <= loss
    for _ in range(MOST_TRIES):
        other = train(round(one["steps"] * LENGTH_FACTOR ** (-1 if is_enough else 1)))
        if other["loss"] is not None and (other["loss"] <= loss) != is_enough:
            share = (one["loss"] - loss) / (one["loss"] - other["loss"])
            steps = one["steps"] * (other["steps"] / one["steps"]) ** share
            causal = one["causal_loss"] + share * (other["causal_loss"] - one["causal_loss"])
            seconds = steps * one["seconds"] / one["steps"]
            return one | {"steps": steps, "seconds": seconds, "loss": loss, "causal_loss": causal}
        one = one if other["loss"] is None else other
    raise UsageError(
        f"the recipe {first['recipe']} did not cross the baseline's loss within {one['steps']} "
        "steps: the corpus may be too small for --steps"
    )
