"""What `sagpt status` and `--notify` say of real runs."""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from launching import SMALL, Job, pretrain, refusal, start, wait_until

from megatron_ext.report.status import read_status
from megatron_ext.util.events import read_events
from megatron_ext.util.heartbeat import read_heartbeat

TINY = "--num-layers 2 --eval-iters 0"
EXAMPLES = Path(__file__).parents[2] / "examples"


def kinds(run):
    return [event["event"] for event in read_events(run)]


def with_accident(argv):
    """The last argument is `KIND:STEP:RANKS`, and says what happens before that step."""
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    kind, step, ranks = argv.pop().split(":")

    class Accident(Callback):
        def on_train_step_start(self, context):
            if context.train_state.iteration + 1 == int(step) and os.environ["RANK"] in ranks:
                if kind == "slow":
                    time.sleep(300)
                raise MemoryError if kind == "memory" else KeyError("planted")

    return main(argv, callbacks=[Accident()])


def notifying(run, corpus, flags, command, main=pretrain, ranks=1):
    argv = f"{SMALL} {TINY} --corpus {corpus} --run-dir {run} {flags}".split()
    return Job(main, ["--notify", command, *argv], ranks=ranks).wait()


def test_a_run_stops_finishes_and_stays_finished(tmp_path, corpus):
    run, saves, got = tmp_path / "run", tmp_path / "saves", tmp_path / "got"
    flags = f"--train-iters 20 --save {saves} --save-interval 8"
    command = f"cat >> {got}; false hunter2"
    result = notifying(run, corpus, f"{flags} --exit-interval 12", command, ranks=2).check()
    assert result.output.count("warning: the --notify command failed") == 1
    status = read_status(run)
    assert (status["state"], status["step"], status["last_step"]) == ("stopped", 12, 20)
    assert status["last_healthy_checkpoint"] is None

    result = notifying(run, corpus, f"{flags} --notify hunter2-", f"{command}-twice").check()
    assert "--notify is given twice" in result.output
    assert kinds(run) == ["start", "save", "save", "stop", "start", "save", "save", "finish"]
    assert list(map(json.loads, got.read_text().splitlines())) == read_events(run)[:4]
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "notify.log"]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
    finished = read_status(run)
    assert (finished["state"], finished["step"]) == ("finished", 20)
    assert finished["last_healthy_checkpoint"]["path"] == str(saves / "iter_0000008")

    start(run, f"{TINY} {flags} --eval-iters 1 --skip-train", corpus=corpus).wait().check()
    assert read_events(run) == finished["events"]
    refusal(run, f"{TINY} {flags} --hidden-size 64", corpus=corpus)
    assert kinds(run)[8:] == ["failure"]
    varying = dict.fromkeys(["events", "seconds_since_step"])
    assert read_status(run) | varying == finished | varying


def test_a_slow_step_is_running_and_a_killed_job_dead(tmp_path, corpus):
    flags = f"{TINY} --train-iters 100 --log-interval 50 --save-interval 4"
    job = start(tmp_path, f"{flags} slow:15:0", corpus=corpus, main=with_accident)
    try:
        wait_until(lambda: (beat := read_heartbeat(tmp_path)) and beat.step == 14)
        seen = read_heartbeat(tmp_path).time
        assert "in use" in refusal(tmp_path, flags, corpus=corpus)
        wait_until(lambda: read_heartbeat(tmp_path).time > seen + 1)
        status = read_status(tmp_path)
        assert (status["state"], status["step"]) == ("running", 14)
        assert status["loss"] > 0 and status["tokens_per_second"] > 0 and status["seconds_left"] > 0
        assert status["last_healthy_checkpoint"]["step"] == 4
    finally:
        os.kill(job.processes[0].pid, signal.SIGKILL)
        job.wait()
    assert read_status(tmp_path)["state"] == "dead"
    assert kinds(tmp_path) == ["start", "save", "save", "save"]


@pytest.mark.parametrize(
    ("accident", "words"),
    [
        ("error:3:1", ("rank 1 on", "KeyError: 'planted'")),
        pytest.param("memory:3:01", ("ran out of memory",), marks=pytest.mark.slow),
    ],
)
def test_an_error_on_any_rank_is_one_failure(tmp_path, corpus, accident, words):
    run, got = tmp_path / "run", tmp_path / "got"
    result = notifying(run, corpus, accident, f"cat >> {got}", with_accident, ranks=2)
    assert 0 not in result.statuses
    assert kinds(run).count("failure") == got.read_text().count('"event": "failure"') == 1
    status = read_status(run)
    assert (status["state"], status["step"]) == ("failed", 2)
    assert all(word in status["reason"] for word in words)


@pytest.mark.slow
def test_the_example_evaluates_each_checkpoint(tmp_path, corpus):
    command = f"{sys.executable} {EXAMPLES / 'notify_evaluate.py'} --max-tokens 200"
    notifying(tmp_path, corpus, "--save-interval 4", command, ranks=2).check()
    path, log = tmp_path / "evaluations.jsonl", tmp_path / "notify.log"

    def is_done():
        assert "ended with status" not in log.read_text(), log.read_text()
        return path.exists() and path.read_text().count("\n") == 2

    wait_until(is_done, seconds=400, pause=0.2)
    lines = map(json.loads, path.read_text().splitlines())
    losses = {line["step"]: line["causal"]["loss"] for line in lines}
    assert losses[8] < losses[4] < math.inf
