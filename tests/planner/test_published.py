"""The planner against published runs."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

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


@pytest.mark.parametrize(
    ("preset", "micro", "rows", "fast_paths", "tokens_per_second", "gib"),
    [
        ("gpt3-1.3b", 1, 32, (), 13176, 27.0),
        ("gpt3-125m", 4, 128, (), 97997, 3.6),
        ("gpt3-1.3b", 8, 32, (), 52075, 32.0),
        ("gpt3-1.3b", 8, 32, None, 61452, None),
        ("gpt3-125m", 32, 128, None, 473647, None),
    ],
)
def test_steps_measured_on_an_h200(preset, micro, rows, fast_paths, tokens_per_second, gib):
    run = Run(PRESETS[preset].shape(), 1024, Layout(1, micro, rows), "bf16", fast_paths=fast_paths)
    job = Job.on(hardware.profile("h200-141gb-x8"), run)
    assert job.step_tokens / step_time(job).seconds == pytest.approx(tokens_per_second, rel=0.15)
    assert gib is None or gib <= peak_memory(job).allocated / hardware.GIB < 1.1 * gib


def test_the_h200_step_that_the_planner_misses():
    """It predicts 125M without fast paths at micro-batch 32 too fast, and too large."""
    run = Run(PRESETS["gpt3-125m"].shape(), 1024, Layout(1, 32, 128), "bf16", fast_paths=())
    job = Job.on(hardware.profile("h200-141gb-x8"), run)
    assert job.step_tokens / step_time(job).seconds / 348104 == pytest.approx(1.31, abs=0.01)
    assert peak_memory(job).allocated / hardware.GIB / 11.2 == pytest.approx(1.27, abs=0.01)


@pytest.mark.long
def test_runs_left_out_of_the_fit_keep_the_bounds_and_give_the_stated_error():
    runs = fitting.leave_one_out()
    assert_within_bounds(runs)
    assert summarize(runs)["mean_step_error"] == pytest.approx(hardware.MEAN_ERROR, abs=0.002)
    assert fitting.error_range(runs) == pytest.approx(hardware.ERROR_RANGE, abs=0.01)
