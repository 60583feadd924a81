"""`sagpt status` on stored runs. tests/training/test_monitoring.py has the live ones."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megatron_ext import cli
from megatron_ext.report.status import read_status
from megatron_ext.util.events import Events

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def run(tmp_path):
    """A run of another host that was killed at step 14 of 100, without its checkpoints' files."""
    folder = shutil.copytree(FIXTURES / "monitoring", tmp_path / "run")
    for step in (4, 8, 12):
        (folder / "checkpoints" / f"iter_{step:07d}").mkdir(parents=True)
    change_beat(folder, age=600)
    return folder


def change_beat(run, age=0, **fields):
    path = run / "heartbeat.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    os.utime(path, (time.time() - age,) * 2)


def test_another_host_tells_a_slow_job_from_a_dead_one(run, capsys):
    status = read_status(run)
    assert (status["state"], status["step"], status["last_step"]) == ("dead", 14, 100)
    assert (status["last_healthy_checkpoint"]["step"], status["seconds_left"]) == (4, None)
    assert [each["event"] for each in status["events"]] == ["start", "save", "save", "save"]
    change_beat(run, step_time=time.time() - 7200, seconds_per_step=60)
    assert cli.main(["status", str(run)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "state running" in text and "14 of 100, 2:00:" in text and "left 1:26:00" in text
    change_beat(run, age=600)
    assert read_status(run)["state"] == "dead"
    change_beat(run, age=600, silence_seconds=3600)
    assert read_status(run)["state"] == "running"


def test_the_latest_ending_of_the_job_itself_counts(run, monkeypatch):
    change_beat(run, job="7")
    for job, kind, state in [
        ("8", "failure", "running"),
        ("7", "straggler", "running"),
        ("7", "crash", "dead"),
        ("7", "hang", "failed"),
        ("7", "requeue", "stopped"),
    ]:
        monkeypatch.setenv("SLURM_JOB_ID", job)
        Events(run).emit(kind, None, "why")
        assert read_status(run)["state"] == state
    assert "squeue -j 7" in read_status(run)["reason"]


def test_a_damaged_heartbeat_is_named_and_a_later_one_refused(run):
    change_beat(run, format_version=2)
    with pytest.raises(ValueError, match=r"heartbeat\.json has format version 2"):
        read_status(run)
    change_beat(run, format_version=1, step="14")
    assert "heartbeat.json is missing or damaged" in read_status(run)["reason"]


@pytest.mark.parametrize(("name", "step"), [("v1", 2), ("adafactor", 2), ("v3", 3)])
def test_earlier_releases_claim_no_more_than_is_known(name, step):
    status = read_status(FIXTURES / name / "run")
    assert (status["state"], status["step"]) == ("stopped", step)
    assert "recorded no state" in status["reason"] and status["events"] == []
    assert status["last_checkpoint"]["step"] == step
    assert status["last_healthy_checkpoint"] is status["seconds_left"] is None


def test_a_run_without_events_is_judged_by_its_steps(tmp_path):
    run = shutil.copytree(FIXTURES / "v1" / "run", tmp_path / "run")
    assert read_status(run)["state"] == "stopped"
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 1.5}\n{"step": 5, "valid_l')
    status = read_status(run)
    assert (status["state"], status["loss"], status["last_step"]) == ("finished", 1.5, 5)


def test_it_needs_no_torch_and_writes_nothing(run):
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    code = "import sys; from megatron_ext import cli; cli.main(); assert 'torch' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", code, "status", run, "--json"])
    assert json.loads(output)["step"] == 14
    assert before == {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}


@pytest.mark.parametrize(
    ("path", "words"),
    [("absent", "does not exist"), ("events.jsonl", "is a file"), ("checkpoints", "not a run")],
)
def test_a_bad_path_is_named(run, capsys, path, words):
    assert cli.main(["status", str(run / path)]) == 2
    assert words in capsys.readouterr().err
