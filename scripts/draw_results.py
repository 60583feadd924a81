"""Time generation, and draw docs/results.png.

Run this after examples/experiments.sh, in its folder.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from megatron_ext.bench.timing import median_milliseconds
from megatron_ext.inference import generate
from megatron_ext.models import load_model
from megatron_ext.util.metrics import FILE, read_metrics

GROUPS = {
    "distilgpt2, adapted": ("prefix-uniform", "prefix-none"),
    "tiny, from scratch": ("block-1", "block-2", "block-4"),
}
NEW_TOKENS, SMOOTHING = 96, 10


def main() -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, 2), GROUPS.items(), strict=True):
        for run in runs:
            losses = [x["loss"] for x in read_metrics(Path("runs", run, FILE)) if "loss" in x]
            means = np.convolve(losses, np.ones(SMOOTHING) / SMOOTHING, "valid")
            axes.plot(range(SMOOTHING, len(losses) + 1), means, label=run)
        axes.set(title=title, xlabel="step", ylabel=f"training loss, mean of {SMOOTHING} steps")
        axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "results.png", dpi=80)

    calls = {}
    for run in GROUPS["tiny, from scratch"]:
        model = load_model(Path("runs", run))
        model.end_token_id = None  # so that every model writes as many tokens
        calls[run] = partial(generate, model, [[*range(300, 332)]], max_new_tokens=NEW_TOKENS)
    for run, time in median_milliseconds(calls, model.device, rounds=9).items():
        print(f"{run}: {NEW_TOKENS / time * 1000:.0f} tokens/s")


if __name__ == "__main__":
    main()
