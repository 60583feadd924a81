"""Draw docs/adafactor.png from the run folders that are given, each named after its optimizer."""

from __future__ import annotations

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from megatron_ext.util.metrics import FILE, read_metrics


def main(runs: list[Path]) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        if not (records := read_metrics(run / FILE)):
            raise SystemExit(f"{run} has no metrics, so the chart was left as it is")
        styles: dict[str, dict] = {
            "loss": {"alpha": 0.35},
            "valid_loss": {"marker": "o", "label": run.name},
        }
        for name, style in styles.items():
            points = [(x["step"], x[name]) for x in records if name in x]
            axes.plot(*zip(*points, strict=True), color=f"C{number}", **style)
    axes.set(xlabel="step", ylabel="loss: training (faint) and validation")
    axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "adafactor.png", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    main(parser.parse_args().runs)
