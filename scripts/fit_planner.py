"""Fit the planner's constants to published runs, and test the fit by leaving each run out.

python scripts/fit_planner.py [--chart docs/planning-check.png]

Copy what it prints into megatron_ext/planner/hardware.py.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from megatron_ext.planner.chart import COLORS, save, tidy
from megatron_ext.planner.runs import REQUIRED, RowParser, predict_row, summarize
from megatron_ext.planner.sheet import CsvRow, read_rows
from megatron_ext.planner.timing import step_time

RUNS = Path(__file__).parents[1] / "examples" / "planner" / "published-runs.csv"
NOISE = 0.05  # of a measured step; a larger error counts linearly, since the networks were shared
# Where each constant starts, and the factor by which it may well be off. The first two of
# omni-path are its all-reduce figures: 135, 85 and 55 of 400 Gbit/s on 2, 4 and 16 nodes.
PRIORS = {
    "V100.matmul_share": (0.75, 1.3),
    "A100.matmul_share": (0.75, 1.3),
    "V100.half_rate_size": (100, 2),
    "A100.half_rate_size": (100, 2),
    "memory_share": (0.7, 1.3),
    "omni-path.delivered_share": (0.31, 1.2),
    "omni-path.congestion": (0.41, 1.2),
    "omni-path.point_to_point_share": (0.5, 2),
    "omni-path.overlap": (0.4, 3),
    "infiniband.delivered_share": (0.75, 1.3),
    "infiniband.point_to_point_share": (0.5, 2),
    "infiniband.overlap": (0.6, 1.5),
    "A100.unstated_gbit": (400, 2),  # the nominal rate taken where a row has none
}
# The flagged runs lack part of their configuration, and decide nothing else.
FLAGGED_PRIORS = {"H100.matmul_share": (0.75, 1.3)}


def published() -> tuple[list[CsvRow], list[CsvRow]]:
    """Return the complete runs, and the flagged ones."""
    rows = read_rows(RUNS, REQUIRED)
    flagged = [row for row in rows if row.text("note").startswith("FLAG")]
    return [row for row in rows if row not in flagged], flagged


def fit(
    rows: Sequence[CsvRow], priors: dict[str, tuple[float, float]], fixed: dict[str, float]
) -> dict[str, float]:
    """Fit the constants by Gauss-Newton on their logarithms, with Huber's weights."""
    rows = [row for row in rows if row.number("step_seconds")]
    measured = np.log([row.number("step_seconds") or 0 for row in rows])
    centre, width = np.log(list(priors.values())).T
    ceiling = [0 if name.endswith(("share", "overlap")) else np.inf for name in priors]

    def constants(logs: np.ndarray) -> dict[str, float]:
        return fixed | dict(zip(priors, np.exp(logs).tolist(), strict=True))

    def errors(logs: np.ndarray) -> np.ndarray:
        fitted = constants(logs)
        return np.log([step_time(RowParser(row, fitted).job).seconds for row in rows]) - measured

    logs = centre
    for _ in range(30):
        now = errors(logs)
        slopes = np.array([errors(logs + nudge) - now for nudge in 1e-5 * np.eye(len(logs))]) / 1e-5
        weighted = slopes / (NOISE * np.maximum(NOISE, abs(now)))
        gradient = weighted @ now + (logs - centre) / width**2
        step = np.linalg.solve(weighted @ slopes.T + np.diag(width**-2), gradient)
        logs, before = np.minimum(logs - step, ceiling), logs
        if abs(logs - before).max() < 2e-3:
            break
    return constants(logs)


def fit_complete(rows: Sequence[CsvRow]) -> dict[str, float]:
    return fit(rows, PRIORS, {name: start for name, (start, _) in FLAGGED_PRIORS.items()})


def fit_all() -> dict[str, float]:
    complete, flagged = published()
    return fit(flagged, FLAGGED_PRIORS, fit_complete(complete))


def leave_one_out() -> list[dict[str, Any]]:
    """Predict each run by a fit, from the priors, that never saw it."""
    rows, _ = published()
    return [predict_row(row, fit_complete([r for r in rows if r is not row])) for row in rows]


def error_range(runs: Sequence[dict[str, Any]]) -> float:
    errors = [abs(run["step_error"]) for run in runs if run["step_error"] is not None]
    return float(np.quantile(errors, 0.9, method="higher"))


def draw_check(runs: Sequence[dict[str, Any]], path: Path) -> None:
    """Draw predicted against measured step time, and the error."""
    runs = [run for run in runs if run["measured_step_seconds"]]
    measured = [run["measured_step_seconds"] for run in runs]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    both, errors = figure.subplots(1, 2)
    both.plot([min(measured), max(measured)], [min(measured), max(measured)], color="#999999")
    both.loglog(measured, [run["step_seconds"] for run in runs], "o", color=COLORS[0], alpha=0.7)
    both.set(ylabel="predicted seconds a step")
    both.yaxis.set_major_formatter("{x:g}")
    errors.axhspan(-0.1, 0.1, color="#ececec")
    errors.semilogx(measured, [run["step_error"] for run in runs], "o", color=COLORS[0], alpha=0.7)
    errors.set(ylabel="error, with 10% shaded")
    errors.yaxis.set_major_formatter("{x:+.0%}")
    for axes in (both, errors):
        axes.set(xlabel="measured seconds a step")
        tidy(axes)
    save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the planner's constants, and validate them.")
    parser.add_argument("--chart", type=Path, help="draw predicted against measured")
    args = parser.parse_args()
    for name, value in fit_all().items():
        print(f'    "{name}": {value:.3g},')
    runs = leave_one_out()
    for run in runs:
        if run["step_error"] is not None:
            print(f"{run['id']:<36}{run['step_error']:+7.1%}")
    summary = summarize(runs)
    print(summary)
    print(f"MEAN_ERROR, ERROR_RANGE = {summary['mean_step_error']:.3f}, {error_range(runs):.2f}")
    if args.chart:
        draw_check(runs, args.chart)


if __name__ == "__main__":
    main()
