"""Train small healthy runs of the kinds that look alarming, and count what the judge reports.

    python scripts/false_alarms.py FOLDER

It takes about five minutes on one core, and downloads distilgpt2. The texts are Python's own
documentation topics and source files.
"""

from __future__ import annotations

import math
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from megatron_ext.training.health.judge import Judge
from megatron_ext.util.events import read_events
from megatron_ext.util.metrics import FILE, read_metrics

SMALL = "--num-layers 2 --hidden-size 64 --seq-length 64 --global-batch-size 8 --train-iters 500"
PROSE, TUNING = f"{SMALL} --corpus prose", "--pretrained-checkpoint gpt2 --corpus gpt2-prose"
# Each run is one job, or several that resume each other.
RUNS = {
    "a long warm-up, in fp16": [f"{PROSE} --lr 1e-2 --lr-warmup-iters 300 --fp16"],
    "no warm-up": [f"{PROSE} --lr 5e-3 --lr-warmup-iters 0"],
    "a batch ramp from one row": [f"{PROSE} --rampup-batch-size 1 1 1500"],
    "UL2, two rows a step": [f"{PROSE} --objective ul2 --global-batch-size 2 --train-iters 1000"],
    "one row of 16 tokens, two corpora": [
        f"{SMALL} --corpus 0.9 prose 0.1 code --global-batch-size 1 --seq-length 16 "
        "--train-iters 1500"
    ],
    "reweighted from prose to code": [
        f"{PROSE} --train-iters 600 --exit-interval 400",
        f"{SMALL} --corpus code --reweight --train-iters 600",
    ],
    "distilgpt2 meets a prefix and blocks of two": [
        f"{TUNING} --block-size 2 --seq-length 32 --global-batch-size 2 --train-iters 60"
    ],
}


def run(folder: Path, module: str, words: str) -> None:
    command = [sys.executable, "-m", f"megatron_ext.{module}", *words.split()]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "prose.txt").write_text("\n\n".join(topics.values()))
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    (folder / "code.txt").write_text("\n\n".join(path.read_text() for path in sources))
    run(folder, "cli", "import distilbert/distilgpt2 --output gpt2")
    run(folder, "cli", "prepare prose.txt --output prose --vocab-size 512")
    run(folder, "cli", "prepare code.txt --output code --tokenizer prose")
    run(folder, "cli", "prepare prose.txt --output gpt2-prose --tokenizer gpt2")


def highest_score(run_dir: Path, vocab_size: int, resumed_at: list[int]) -> float:
    """Replay a run's curve, to see how near it came to counting as diverged."""
    judge, highest = Judge(sys.maxsize, math.log(vocab_size)), 0.0
    for line in read_metrics(run_dir / FILE):
        if line["step"] - 1 in resumed_at:
            judge.forget_history()
        judge.judge(line["step"], line["loss"], line["grad_norm"])
        highest = max(highest, judge.spike.score if judge.spike else 0)
    return highest


def main(folder: Path) -> None:
    if not folder.exists():  # otherwise the runs there resume
        prepare(folder)
    print("| Run | Steps | Spikes | Highest score | Divergences |\n|---|---|---|---|---|")
    for number, (name, jobs) in enumerate(RUNS.items()):
        common = f"--run-dir {number} --log-interval 1 --eval-iters 0 --save-interval 10000"
        for flags in jobs:
            run(folder, "pretrain", f"{flags} {common} --on-divergence continue")
        run_dir = folder / str(number)
        events = read_events(run_dir)
        kinds = [event["event"] for event in events]
        saves = [event["step"] for event in events if event["event"] == "save"]
        score = highest_score(run_dir, 50257 if TUNING in jobs[0] else 512, saves)
        counts = (saves[-1], kinds.count("spike"), round(score), kinds.count("divergence"))
        print("", name, *counts, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
