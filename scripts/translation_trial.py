"""Test the prefix on translation, against a causal model of the same cost. See docs/results.md.

Usage: python scripts/translation_trial.py NLTK_CORPORA WORK [FLAGS OF THE TRAINER]
Each side's learning rate is tuned on validation pairs, and its best is then run with three seeds.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

from megatron_ext.util.metrics import read_metrics

MOST_WORDS, HELD_OUT, FIRST_RATE, SEEDS = 20, 1000, 4e-3, (1, 2, 3)
TRAINING = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 384
    --seq-length 128 --global-batch-size 32 --epochs 6 --lr-warmup-fraction 0.1 --eval-iters 10
    --eval-interval 10000 --save-interval 10000 --no-save-optim"""


def call(module: str, *words: object) -> None:
    subprocess.run([sys.executable, "-m", f"megatron_ext.{module}", *map(str, words)], check=True)


def prepare(corpora: Path, work: Path) -> None:
    """Split the distinct short sentences of COMTRANS, from French to English."""
    lines = (corpora / "comtrans/alignment-en-fr.txt").read_text("latin-1").split("\n")
    english = dict(zip(lines[1::3], lines[::3], strict=False))
    pairs = [pair for pair in english.items() if len(pair[1].split()) <= MOST_WORDS]
    random.Random(0).shuffle(pairs)
    records = [json.dumps({"prompt": f"{x}\n", "completion": y}) + "\n" for x, y in pairs]
    parts = {"train": records[2 * HELD_OUT :], "valid": records[:HELD_OUT]}
    for name, part in (parts | {"test": records[HELD_OUT : 2 * HELD_OUT]}).items():
        (work / f"{name}.jsonl").write_text("".join(part))
        tokenizer = "--vocab-size=2048" if name == "train" else f"--tokenizer={work / 'train'}"
        call("cli", "prepare", work / f"{name}.jsonl", tokenizer, "--output", work / name)


@cache
def train(work: Path, prefix: str, rate: float, seed: int) -> Path:
    run = work / f"{prefix}-{rate:g}-{seed}"
    data = ("--corpus", work / "train", "--valid-corpus", work / "valid", "--run-dir", run)
    varied = ("--prefix-length", prefix, "--lr", rate, "--seed", seed)
    call("pretrain", *TRAINING.split(), *data, *varied, *sys.argv[3:])
    return run


def validation_loss(work: Path, prefix: str, rate: float) -> float:
    return read_metrics(train(work, prefix, rate, SEEDS[0]) / "metrics.jsonl")[-1]["valid_loss"]


def best_rate(work: Path, prefix: str) -> float:
    """Halve or double the rate until both of its neighbours are worse."""
    rate, loss = FIRST_RATE, partial(validation_loss, work, prefix)
    while (best := min(rate, rate / 2, rate * 2, key=loss)) != rate:
        rate = best
    return rate


if __name__ == "__main__":
    corpora, work = map(Path, sys.argv[1:3])
    work.mkdir(parents=True, exist_ok=True)
    prepare(corpora, work)
    rates = {prefix: best_rate(work, prefix) for prefix in ("none", "prompt")}
    for seed in SEEDS:
        runs = [train(work, prefix, rate, seed) for prefix, rate in rates.items()]
        call("cli", "eval", *runs, "--corpus", work / "test", "--generate", "--batch-size=64")
