"""The planner against published runs."""

import runpy
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_ext.config.fast_paths import EAGER_PATHS
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.run import Run
from megatron_ext.planner import hardware
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import peak_memory
from megatron_ext.planner.runs import predict_row, summarize
from megatron_ext.planner.timing import step_time

fitting = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "scripts/fit_planner.py"))


def assert_within_bounds(runs):
    summary = summarize(runs)
    assert summary["mean_step_error"] < 0.10
    peaks = [abs(run["memory_error"]) for run in runs if run["memory_error"] is not None]
    assert len(peaks) == 3 and max(peaks) < 0.05
    assert summary["out_of_memory"] == 3 and summary["out_of_memory_predicted"] >= 2
    assert summary["fitted"] == 32 and summary["fitted_but_refused"] <= 2
    assert summary["out_of_memory_verdicts"]["fits"] == 0
    assert (
        summary["fitted_verdicts"]["does not fit"] == 0 and summary["fitted_verdicts"]["fits"] > 20
    )


def test_the_shipped_constants_are_the_fit():
    assert fitting.fit_all() == pytest.approx(hardware.FITTED, rel=0.01)


def test_the_shipped_constants_keep_the_bounds():
    assert_within_bounds([predict_row(row) for row in fitting.published()[0]])


def predicted_over_measured(cluster, preset, micro, rows, fast_paths, tokens_per_second, gib):
    run = Run(PRESETS[preset].shape(), 1024, Layout(1, micro, rows), "bf16", fast_paths=fast_paths)
    job = Job.on(cluster, run)
    speed = job.step_tokens / step_time(job).seconds / tokens_per_second
    return speed, gib and peak_memory(job).allocated / hardware.GIB / gib


H200 = hardware.profile("h200-141gb-x8")
H100 = replace(hardware.profile("h100-80gb-x8"), host_seconds=6e-3)  # as measured on that host
MEASURED = [
    (H200, "gpt3-1.3b", 1, 32, (), 13176, 27.0),
    (H200, "gpt3-125m", 4, 128, (), 97997, 3.6),
    (H200, "gpt3-1.3b", 8, 32, (), 52075, 32.0),
    (H200, "gpt3-125m", 32, 128, (), 348104, 11.2),
    (H200, "gpt3-1.3b", 8, 32, EAGER_PATHS, 61452, None),
    (H200, "gpt3-125m", 32, 128, EAGER_PATHS, 473647, None),
    (H100, "gpt3-1.3b", 16, 128, EAGER_PATHS, 64400, 47.6),
    (H100, "gpt3-125m", 128, 512, EAGER_PATHS, 564700, 47.6),
    (H100, "gpt3-1.3b", 1, 16, EAGER_PATHS, 6000, None),
    (H100, "gpt3-125m", 32, 128, EAGER_PATHS, 269800, 13.8),
]


def test_this_trainers_measured_steps_keep_the_stated_error():
    """The bounds are those that docs/results.md states. A better prediction passes too."""
    speeds, peaks = zip(*(predicted_over_measured(*row) for row in MEASURED), strict=True)
    errors = [abs(speed - 1) for speed in speeds]
    assert statistics.mean(errors) < 0.12 and max(errors) < 0.35
    peaks = list(filter(None, peaks))
    assert min(peaks) > 0.95 and statistics.mean(peaks) < 1.1 and max(peaks) < 1.3


@pytest.mark.long
def test_runs_left_out_of_the_fit_keep_the_bounds_and_give_the_stated_error():
    runs = fitting.leave_one_out()
    assert_within_bounds(runs)
    assert summarize(runs)["mean_step_error"] == pytest.approx(hardware.MEAN_ERROR, abs=0.002)
    assert fitting.error_range(runs) == pytest.approx(hardware.ERROR_RANGE, abs=0.01)
