"""`make gpu-check` keeps its time limits and its results, and its verdicts can be misses."""

import importlib
import math
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from launching import wait_until

SCRIPTS = Path(__file__).parents[1] / "scripts"
with mock.patch.object(sys, "path", [str(SCRIPTS), *sys.path]):
    gpu_check, check_runner = map(importlib.import_module, ("gpu_check", "check_runner"))

# As torchrun does, it starts a worker in a session of its own, and ends it on SIGTERM.
LAUNCHER = """
import os, pathlib, signal, subprocess, sys
worker = subprocess.Popen(["sleep", "100"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: worker.kill())
print("the last words", flush=True)
pathlib.Path(sys.argv[1]).write_text(f"{os.getpid()} {worker.pid}")
worker.wait()
"""
THREE_CHECKS = """
import pathlib, signal, sys, time
from check_runner import Check, Commands, Runner, exit_on_signals

def hang():
    yield True, "half of it"
    commands.python("-c", sys.argv[2], sys.argv[3])

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
exit_on_signals()
commands = Commands()
runs = {"one": lambda: [(True, "a figure")], "two": hang, "three": lambda: [(True, "too late")]}
checks = [Check(title, run, 100) for title, run in runs.items()]
Runner(checks, commands, pathlib.Path(sys.argv[1]), "GPU").run_on_schedule(checks, time.monotonic())
"""


def wait_for_the_end_of(pids_file):
    def has_ended(pid):
        try:
            return "State:\tZ" in Path("/proc", pid, "status").read_text()
        except OSError:
            return True

    launcher, worker = pids_file.read_text().split()
    wait_until(lambda: has_ended(launcher) and has_ended(worker), seconds=20)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_run_that_is_cut_off_keeps_its_results_and_leaves_no_process(tmp_path, name):
    report, pids, number = tmp_path / "report.md", tmp_path / "pids", signal.Signals[name]
    command = [sys.executable, "-c", THREE_CHECKS, report, LAUNCHER, pids]
    with subprocess.Popen(command, cwd=SCRIPTS, stderr=subprocess.PIPE) as process:
        wait_until(lambda: pids.exists() and pids.read_text())
        process.send_signal(number)
        assert process.stderr.read() == b""
    assert process.returncode == (-number if name == "SIGKILL" else 128 + number)
    text = report.read_text()
    assert "- ok: a figure\n\n## two (did not finish)\n\n- ok: half of it\n" in text
    assert text.endswith("## three\n\n- not run\n")
    wait_for_the_end_of(pids)


def run_on_schedule(tmp_path, commands, *checks):
    runner = check_runner.Runner(checks, commands, tmp_path / "report.md", "GPU")
    return runner, runner.run_on_schedule(checks, time.monotonic())


def command_check(commands, title, seconds, *arguments):
    def run():
        yield True, commands.python("-c", *arguments)[0].strip()

    return check_runner.Check(title, run, seconds)


def test_a_hung_check_is_ended_at_its_deadline_and_the_next_one_runs(tmp_path):
    commands, pids, began = check_runner.Commands(), tmp_path / "pids", time.monotonic()
    hung = command_check(commands, "hung", 3, LAUNCHER, pids)
    after = command_check(commands, "after", 20, "print('a figure')")
    runner, late = run_on_schedule(tmp_path, commands, hung, after)
    assert time.monotonic() - began < 23 and late == [hung] and not runner.passed
    text = (tmp_path / "report.md").read_text()
    assert "**MISSED**: out of time\n\n```\nthe last words" in text and "- ok: a figure" in text
    wait_for_the_end_of(pids)


def test_a_check_gets_the_time_that_earlier_ones_left(tmp_path):
    commands = check_runner.Commands()
    checks = [command_check(commands, str(seconds), seconds, "print(1)") for seconds in (60, 0)]
    runner, late = run_on_schedule(tmp_path, commands, *checks)
    assert runner.passed and not late


def test_a_late_check_passes_when_it_is_run_again(tmp_path):
    commands = check_runner.Commands()
    runner, (late,) = run_on_schedule(tmp_path, commands, command_check(commands, "a", 0, "pass"))
    assert not runner.passed
    assert runner.run(late, time.monotonic() + 60) and runner.passed
    assert "MISSED" not in (tmp_path / "report.md").read_text()


def test_a_failed_command_and_a_broken_check_are_reported(tmp_path):
    commands = check_runner.Commands()
    failing = command_check(commands, "failing", 60, "raise SystemExit('no memory')")
    broken = check_runner.Check("broken", lambda: {}["speedup"], 60)
    runner, late = run_on_schedule(tmp_path, commands, failing, broken)
    text = (tmp_path / "report.md").read_text()
    assert "CommandError: no memory" in text and "KeyError: 'speedup'" in text
    assert not runner.passed and not late


def test_the_first_part_has_less_than_five_minutes(tmp_path):
    checks = gpu_check.GpuSuite(check_runner.Commands(), tmp_path, "fp16", small=False)
    assert sum(check.seconds for check in checks.first()) < 300


@pytest.mark.parametrize(
    ("paths", "warning", "passes"),
    [
        (gpu_check.FAST_PATHS, "warning: no validation", True),
        (gpu_check.FAST_PATHS[:2], "warning: no validation", False),
        (gpu_check.FAST_PATHS, "warning: the triton kernel failed its check on rank 0", False),
    ],
)
def test_a_run_off_its_tuned_path_is_a_miss(tmp_path, paths, warning, passes):
    summary = {"fast paths": ", ".join(paths), "kernel": "tiled", "batch": "16 x 1024"}
    verdicts = gpu_check.judge_start_up(gpu_check.FinishedRun(tmp_path, summary, [warning], []))
    assert all(met for met, _ in verdicts) == passes


@pytest.mark.parametrize(
    ("actual", "error"),
    [
        ([{"step": 1, "loss": 8.0, "grad_norm": 2.0}], 0),
        ([{"step": 1, "loss": 8.0, "grad_norm": 4.0}], 1),
        ([{"step": 1, "loss": 8.0, "grad_norm": None}], math.inf),  # it overflowed
        ([], math.inf),
    ],
)
def test_a_wrong_or_missing_figure_is_an_error(actual, error):
    assert gpu_check.largest_error(actual, [{"step": 1, "loss": 8.0, "grad_norm": 2.0}]) == error


@pytest.mark.long
def test_a_rehearsal_runs_every_check(tmp_path):
    path = tmp_path / "report.md"
    subprocess.run([sys.executable, SCRIPTS / "gpu_check.py", "--rehearse", f"--output={path}"])
    report = path.read_text()
    assert report.count(" s)\n") == 12 and "```" not in report, report
    assert "MISSED" not in report.partition("## The step against")[0], report
    assert "x compiled" in report and "- ok: tiled: loss and gradient norm" in report
