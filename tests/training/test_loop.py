"""Around the steps: no success without the work, and no work dropped or killed."""

import itertools
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from launching import pretrain, records, refusal, start, steps, train, weights

from megatron_ext.checkpoint.folders import saved_steps
from megatron_ext.util.process import CUDA_QUEUES, set_cuda_queues

slow = pytest.mark.slow
ENGINES = ["megatron", pytest.param("deepspeed", marks=slow)]
SHORT = "--num-layers 2 --train-iters 4"


def with_callback(argv, **events):
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    return main(argv, callbacks=[type("Mine", (Callback,), events)()])


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--loss-scale 1e9 --save-interval 4", "no step updated .* Lower --loss-scale"),
        pytest.param("--loss-scale 1e9 --train-iters 99", "10 steps up to step 10 ", marks=slow),
        pytest.param("--loss-scale 1e9 --engine deepspeed", "Lower --loss-scale", marks=slow),
        pytest.param("--initial-loss-scale 1e12", "Lower --initial-loss-scale", marks=slow),
        pytest.param("--iterations-to-skip 1 2 3 4", "holds them all", marks=slow),
    ],
)
def test_a_run_that_cannot_update_fails_and_saves_nothing(tmp_path, corpus, flags, advice):
    output = refusal(tmp_path, f"{SHORT} --fp16 {flags}", corpus=corpus)
    assert re.search(advice, output)
    assert 1 <= output.count("  skipped: ") <= 4
    assert saved_steps(tmp_path / "checkpoints") == []


def exiting_inside_megatron(argv):
    from megatron.training import global_vars, training

    leave = eval("lambda *_, **__: sys.exit()", vars(global_vars))
    training.train_step = leave
    return pretrain(argv)


def test_an_exit_from_inside_megatron_is_a_failure(tmp_path, corpus):
    result = start(tmp_path, SHORT, corpus=corpus, main=exiting_inside_megatron).wait()
    assert result.statuses == [2] and "Megatron left before the work was done" in result.output


@pytest.mark.parametrize("engine", ENGINES)
def test_a_skipped_step_keeps_its_save_validation_and_exit(tmp_path, corpus, engine):
    flags = f"""--engine {engine} --num-layers 2 --train-iters 6 --iterations-to-skip 1 3 4 6
        --save-interval 3 --eval-interval 1 --exit-interval 4"""
    output = start(tmp_path, flags, corpus=corpus, ranks=2).wait().check().output
    assert "steps 3 to 4  skipped" in output and "step 1  skipped" in output
    assert saved_steps(tmp_path / "checkpoints") == [3, 4]
    assert [line["step"] for line in train(tmp_path, flags, corpus=corpus, ranks=2)] == [2, 5]
    assert saved_steps(tmp_path / "checkpoints") == [3, 4, 6]
    losses = [line["valid_loss"] for line in records(tmp_path) if "valid_loss" in line]
    assert len(losses) == 6
    third, fourth, sixth = map(weights, sorted(tmp_path.glob("checkpoints/iter_*")))
    assert torch.equal(third, fourth) and not torch.equal(fourth, sixth)


def test_the_default_micro_batch_divides_a_validation_step_too(tmp_path, corpus):
    flags = "--num-layers 2 --train-iters 1 --eval-global-batch-size 8"
    output = start(tmp_path, flags, corpus=corpus).wait().check().output
    assert "micro-batches of 4" in output and "validation loss" in output


def signalled_at_once(argv):
    return with_callback(argv, on_train_start=lambda *_: signal.raise_signal(signal.SIGTERM))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_signal_is_heard_among_skipped_steps(tmp_path, corpus, engine):
    flags = f"{SHORT} --engine {engine} --iterations-to-skip 1 2"
    start(tmp_path, flags, corpus=corpus, main=signalled_at_once).wait().check()
    assert saved_steps(tmp_path / "checkpoints") == [1]


def with_a_short_timeout(argv):
    """One second for the watchdog after the first step, and four for each collective."""
    from datetime import timedelta

    from megatron_ext.training.processes.ranks import Ranks

    join = Ranks.__init__

    def join_and_shorten(self, timeout):
        join(self, timeout)
        self._group.set_timeout(timedelta(seconds=4))

    Ranks.__init__ = join_and_shorten
    once = "--train-iters 1 --eval-iters 0 --distributed-timeout-seconds-after-init 1"
    return pretrain([*argv, *once.split()])


def pruning_slowly(argv):
    from megatron_ext.checkpoint import folders

    def prune(*_):
        for _file in range(60):
            time.sleep(0.1)

    folders.prune = prune
    return with_a_short_timeout(argv)


@slow
def test_slow_work_on_one_rank_outlasts_every_timeout(tmp_path, corpus):
    flags = f"{SHORT} --keep-checkpoints 1"
    start(tmp_path, flags, corpus=corpus, ranks=2, main=pruning_slowly).wait().check()
    assert saved_steps(tmp_path / "checkpoints") == [1]


def hanging_in_a_save(argv):
    from megatron_ext.checkpoint import folders

    def mark_latest(*_):
        for _ in itertools.repeat(None):
            time.sleep(1)

    folders.mark_latest = mark_latest
    return with_a_short_timeout(argv)


@slow
def test_a_save_that_hangs_is_ended_with_its_stack(tmp_path, corpus):
    result = start(tmp_path, SHORT, corpus=corpus, ranks=2, main=hanging_in_a_save).wait(120)
    assert result.statuses == [1, 1]
    assert "in mark_latest" in (tmp_path / "train.log").read_text()


def running_out_of_memory(argv):
    victims = argv.pop()

    def allocate(self, context):
        if os.environ["RANK"] in victims and context.train_state.iteration == 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    return with_callback(argv, on_train_step_start=allocate)


@pytest.mark.parametrize("victims", ["1", pytest.param("0,1", marks=slow)])
def test_running_out_of_memory_gets_one_message(tmp_path, corpus, victims):
    from megatron_ext.bench.cluster import trials

    flags = f"{SHORT} --seed 1 {victims}"
    output = refusal(tmp_path, flags, corpus=corpus, ranks=2, main=running_out_of_memory)
    assert "2.00 GiB" in output and "--recompute-granularity full" in output
    assert "in allocate" in (tmp_path / "train.log").read_text()
    (tmp_path / "output.log").write_text(output)
    assert trials._ending(tmp_path, 2)[0] == trials.OUT_OF_MEMORY


def as_a_task_of_srun(argv):
    env = os.environ
    env.update(SLURM_PROCID=env.pop("RANK"), SLURM_STEP_NUM_TASKS=env.pop("WORLD_SIZE"))
    env.update(SLURM_LOCALID=env.pop("LOCAL_RANK"), SLURM_NODEID=env.pop("GROUP_RANK"))
    env.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    status = pretrain(argv)
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 128
    return status


def test_tasks_of_srun_train_together_with_enough_open_files(tmp_path, corpus):
    job = start(tmp_path, SHORT, corpus=corpus, ranks=2, main=as_a_task_of_srun)
    assert "DP 2" in job.wait().check().output
    assert len(steps(tmp_path)) == 4


def in_a_fresh_process(code, **variables):
    command = [sys.executable, "-c", f"from megatron_ext.pretrain import main\n{code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


RENDEZVOUS = {"RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "one of 4 MPI processes"),
        ({"PMI_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2"}, "one of 8 MPI processes"),
        ({"WORLD_SIZE": "2"}, "but not RANK, MASTER_ADDR, MASTER_PORT"),
        ({"WORLD_SIZE": "512"} | RENDEZVOUS, "512 ranks need at least 1280 open files"),
    ],
)
def test_a_process_that_cannot_join_the_others_is_refused(variables, message):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    result = in_a_fresh_process(f"{limit}; exit(main(['--help']))", **variables)
    assert result.returncode == 2 and message in result.stderr, result.stderr


AT_THE_IMPORT_OF_MEGATRON = f"""
import os, sys
def look(event, args):
    if event == "import" and args[0].partition(".")[0] == "megatron":
        print("queues:", os.environ.get("{CUDA_QUEUES}"), file=sys.stderr, flush=True)
        os._exit(0)
sys.addaudithook(look)
from megatron_ext import cli
RUN = {str(Path(__file__).parents[1] / "fixtures" / "v1" / "run")!r}
"""


@pytest.mark.parametrize(
    "call",
    [
        "main([{}])",
        pytest.param("cli.main(['eval', RUN, {}])", marks=slow),
        pytest.param("cli.main(['generate', RUN, '--prompt=a', {}])", marks=slow),
    ],
)
def test_cudas_queues_are_set_before_megatron_is_imported(call):
    code = AT_THE_IMPORT_OF_MEGATRON + call.format("'--tensor-model-parallel-size=2'")
    assert in_a_fresh_process(code).stderr.endswith("queues: 1\n")


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        ("--tensor-model-parallel-size 2 --sharding full", "1", None),
        ("--tensor-model-parallel-size 2 --sharding full --engine deepspeed", "8", "1"),
        ("--use-megatron-fsdp", "8", "8"),
        ("--tensor-model-parallel-size two", "8", "8"),
    ],
)
def test_cudas_queues_follow_the_layout(flags, before, after):
    environment = {CUDA_QUEUES: before}
    set_cuda_queues(flags.split(), environment)
    assert environment.get(CUDA_QUEUES) == after


def test_a_script_that_started_cuda_first_is_warned(monkeypatch):
    from megatron_ext.pretrain import _prepare_cuda

    monkeypatch.setenv(CUDA_QUEUES, "8")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    (warning,) = _prepare_cuda(["--tensor-model-parallel-size=2"])
    assert f"export {CUDA_QUEUES}=1" in warning
    assert _prepare_cuda(["--tensor-model-parallel-size=2"]) == []
