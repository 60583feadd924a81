"""The shipped sbatch files, unedited, on a real Slurm."""

import json
import textwrap
from pathlib import Path

import pytest
import torch
from launching import SMALL, assert_same_run, numbers, records, steps, train, wait_until, weights

from megatron_ext.checkpoint.folders import saved_steps
from megatron_ext.report.status import read_status
from megatron_ext.util.events import read_events

pytestmark = pytest.mark.cluster
EXAMPLES = Path(__file__).parents[2] / "examples" / "slurm"
FLAGS = "--sharding full --save-interval 3 --reset-attention-mask"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, f"{FLAGS} --hidden-dropout 0.1", corpus=corpus, ranks=2)
    return numbers(folder)


@pytest.fixture
def submit(slurm, tmp_path, corpus):
    """`callback` is the body of a Megatron callback in the user's own copy of the example."""

    def submit(*flags, callback=None, gpus=1, run="run"):
        if callback:
            (tmp_path / "mine.py").write_text(
                SCRIPT.format(textwrap.indent(textwrap.dedent(callback), "    "))
            )
            flags = ("--script", "mine.py", *flags)
        common = [*SMALL.split(), *FLAGS.split(), "--corpus", corpus, "--run-dir", run]
        sbatch = ["--nodes=2", f"--gres=gpu:{gpus}", EXAMPLES / "pretrain.sbatch"]
        return slurm.submit(*sbatch, *common, *flags, cwd=tmp_path)

    return submit


SCRIPT = """
import os, signal, sys, time
from pathlib import Path
from megatron_ext.pretrain import main
from megatron_ext.training import saving
from megatron.core import parallel_state
from megatron.training.callbacks import Callback

RANK, RESTARTS = int(os.environ["RANK"]), int(os.environ.get("SLURM_RESTART_COUNT", 0))

def meet(name):
    "Tell the test that we are here, and wait until it has acted."
    Path(name).touch()
    while not Path(name + ".done").exists():
        time.sleep(0.1)

class Mine(Callback):
{}

sys.exit(main(callbacks=[Mine()]))
"""


def at(folder, name, action):
    wait_until((folder / name).exists, 300)
    action()
    (folder / f"{name}.done").touch()


def output(folder, job):
    return (folder / f"slurm-{job}.out").read_text()


def test_tp_inside_each_node_and_full_sharding_between(slurm, submit, tmp_path, corpus):
    odd = """a "b" 'c' $HOME $$ ${local_rank} *"""
    callback = """
        def on_train_start(self, context):
            import socket, torch.distributed as dist
            group = dist.get_process_group_ranks(parallel_state.get_tensor_model_parallel_group())
            Path(f"place{RANK}").write_text(f"{group} {socket.gethostname()}")
    """
    job = submit("--tensor-model-parallel-size", 2, callback=callback, gpus=2, run=odd)
    assert slurm.wait(job) == "COMPLETED", output(tmp_path, job)
    assert slurm.field(job, "Restarts") == "0"
    assert {path.read_text() for path in tmp_path.glob("place?")} == {"[0, 1] n1", "[2, 3] n2"}
    assert "2 nodes, TP inside a node, DP across nodes" in output(tmp_path, job)
    train(tmp_path / "one", FLAGS, corpus=corpus)
    assert_same_run(records(tmp_path / odd), records(tmp_path / "one"))


def test_signals_a_slow_save_and_a_killed_worker_change_nothing(
    slurm, submit, tmp_path, uninterrupted
):
    callback = """
        def on_train_step_start(self, context):
            moment = (RESTARTS, context.train_state.iteration + 1)
            if moment == (0, 2):
                meet("warning")
                write = saving.write_tensors
                slowly = lambda *given: (meet("saving"), time.sleep(35), write(*given))
                saving.write_tensors = slowly
            if moment == (1, 4):
                meet("preempt")
            while moment == (2, 8) and not Path("run/checkpoints/iter_0000006").exists():
                time.sleep(0.1)  # it is written in the background
            if moment == (2, 8) and RANK == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    job = submit("--hidden-dropout", 0.1, "--num-workers", 1, callback=callback)
    run = tmp_path / "run"

    def warn():
        slurm.run("scancel", "--batch", "--signal=USR1", job)
        wait_until((run / "slurm" / job / "pause").exists)

    def terminate_twice():
        for _ in range(2):
            slurm.run("scancel", "--signal=TERM", job)

    def preempt():
        slurm.submit("--partition=high", "--nodes=2", "--exclusive", "--wrap=true", cwd=tmp_path)
        wait_until(lambda: slurm.field(job, "PreemptTime") != "None", pause=0.5)
        terminate_twice()

    at(tmp_path, "warning", warn)
    at(tmp_path, "saving", terminate_twice)
    at(tmp_path, "preempt", preempt)
    assert slurm.wait(job) == "COMPLETED", output(tmp_path, job)
    starts = json.loads((run / "run.json").read_text())["starts"]
    assert [start["step"] for start in starts] == [0, 2, 4, 6], output(tmp_path, job)
    assert "at step 8, rank 1 on n2 died" in output(tmp_path, job)
    assert numbers(run) == uninterrupted


def test_a_signal_during_start_up_then_the_stop_file(slurm, submit, tmp_path):
    callback = """
        if RESTARTS == 0:
            meet("starting")

        def on_train_step_start(self, context):
            if context.train_state.iteration == 1:
                Path("run/STOP").touch()
    """
    job = submit(callback=callback)
    at(tmp_path, "starting", lambda: slurm.run("scancel", "--signal=TERM", job))
    assert slurm.wait(job) == "COMPLETED", output(tmp_path, job)
    assert slurm.field(job, "Restarts") == "1"
    assert saved_steps(tmp_path / "run" / "checkpoints") == [1, 2]
    assert len(steps(tmp_path / "run")) == 2


def test_the_deepspeed_engine_requeues_under_the_same_file(slurm, submit, tmp_path, corpus):
    callback = """
        def on_train_step_start(self, context):
            if (RESTARTS, context.train_state.iteration) == (0, 1):
                os.kill(os.getpid(), signal.SIGTERM)
    """
    flags = "--engine deepspeed --hidden-dropout 0.1 --train-iters 4"
    job = submit(*flags.split(), callback=callback)
    assert slurm.wait(job) == "COMPLETED", output(tmp_path, job)
    assert slurm.field(job, "Restarts") == "1"
    train(tmp_path / "whole", f"{FLAGS} {flags}", corpus=corpus, ranks=2)
    assert numbers(tmp_path / "run") == numbers(tmp_path / "whole")


def test_a_run_rolls_back_unattended_as_if_the_steps_were_skipped(slurm, submit, tmp_path, corpus):
    callback = f"""
        sys.path.append({str(Path(__file__).parents[1])!r})
        import planting
        planting.plant("noise", 38, 41)
    """
    flags = """--num-layers 2 --train-iters 60 --lr 1e-2 --lr-warmup-iters 2 --eval-interval 20
        --save-interval 5 --keep-checkpoints 2 --spike-patience 4"""
    job = submit(*flags.split(), "--notify", "cat >> told", callback=callback)
    assert (slurm.wait(job), slurm.field(job, "Restarts")) == ("COMPLETED", "0")
    assert "will skip steps 33 to 41" in output(tmp_path, job)
    skipped = " ".join(map(str, range(33, 42)))
    train(
        tmp_path / "by-hand",
        f"{FLAGS} {flags} --iterations-to-skip {skipped}",
        corpus=corpus,
        ranks=2,
    )
    assert numbers(tmp_path / "run") == numbers(tmp_path / "by-hand")
    assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "by-hand"))
    told = {json.loads(line)["event"] for line in (tmp_path / "told").read_text().splitlines()}
    assert told >= {"save", "spike", "rollback", "finish"}


def test_a_node_that_fails_twice_is_named_and_excluded(slurm, tmp_path, corpus):
    """The job takes one of the two nodes, and whichever it gets first is the bad one."""
    callback = """
        def on_train_step_start(self, context):
            import socket
            bad = Path("bad")
            if RANK == 1 and context.train_state.iteration == 4:
                bad.exists() or bad.write_text(socket.gethostname())
                if bad.read_text() == socket.gethostname():
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    (tmp_path / "mine.py").write_text(
        SCRIPT.format(textwrap.indent(textwrap.dedent(callback), "    "))
    )
    sbatch = ["--nodes=1", "--gres=gpu:2", EXAMPLES / "pretrain.sbatch", "--script=mine.py"]
    flags = [*SMALL.split(), *FLAGS.split(), "--corpus", corpus, "--run-dir", "run"]
    job = slurm.submit(*sbatch, *flags, cwd=tmp_path)
    assert slurm.wait(job) == "COMPLETED", output(tmp_path, job)
    bad = (tmp_path / "bad").read_text()
    assert (slurm.field(job, "Restarts"), slurm.field(job, "ExcNodeList")) == ("2", bad)
    assert slurm.field(job, "BatchHost") != bad
    assert output(tmp_path, job).count(f"rank 1 on {bad} died") == 2
    requeues = [each for each in read_events(tmp_path / "run") if each["event"] == "requeue"]
    assert [each["excluded"] for each in requeues] == [[], [bad]]
    assert read_status(tmp_path / "run")["state"] == "finished"


# Stands before Slurm's own on PATH. Its first answer of each kind times out.
SLOW_SCONTROL = """#!/bin/bash
mkdir "asked-$1-$2" 2>/dev/null && echo "Socket timed out on send/recv operation" >&2 && exit 1
exec /usr/bin/scontrol "$@"
"""


def test_an_array_task_saves_when_its_launcher_alone_is_signalled(slurm, tmp_path, corpus):
    """As under proctrack/cgroup. Slurm also lists the nodes backwards here, and answers slowly."""
    callback = """
        def on_train_step_start(self, context):
            if (RESTARTS, RANK, context.train_state.iteration) == (0, 1, 1):
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(3)
    """
    (tmp_path / "mine.py").write_text(
        SCRIPT.format(textwrap.indent(textwrap.dedent(callback), "    "))
    )
    (tmp_path / "scontrol").write_text(SLOW_SCONTROL)
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "job.sbatch").write_text(
        "#!/bin/bash\necho $SLURM_ARRAY_TASK_ID >> started\n"
        "[[ $SLURM_ARRAY_TASK_ID = 1 ]] || exit 0\n"
        'export PATH=$PWD:$PATH SLURM_JOB_NODELIST=n2,n1\nexec sagpt launch --script mine.py "$@"'
    )
    sbatch = ["--array=0-1%1", "--nodes=2", "--gres=gpu:1", "--requeue", "job.sbatch"]
    flags = [*SMALL.split(), "--corpus", corpus, "--run-dir", "run", "--train-iters", 3]
    job = slurm.submit(*sbatch, *flags, cwd=tmp_path)
    wait_until((tmp_path / "run" / "run.json").exists, 120)
    assert slurm.wait(f"{job}_1") == "COMPLETED"
    assert saved_steps(tmp_path / "run" / "checkpoints") == [2, 3]
    assert (tmp_path / "started").read_text().split() == ["0", "1", "1"]


def test_a_bad_flag_does_not_requeue(slurm, submit, tmp_path):
    job = submit("--trian-iters", 3)
    assert (slurm.wait(job), slurm.field(job, "Restarts")) == ("FAILED", "0")
    assert output(tmp_path, job).count("did you mean --train-iters") == 1
    assert "Traceback" not in output(tmp_path, job)


def test_crashes_are_bounded_and_a_cancelled_job_stays_cancelled(slurm, tmp_path):
    (tmp_path / "crash.py").write_text("raise SystemExit(1)")
    sbatch = ["--gres=gpu:1", EXAMPLES / "pretrain.sbatch", "--max-crashes=1"]
    job = slurm.submit(*sbatch, "--script=crash.py", cwd=tmp_path)
    assert (slurm.wait(job), slurm.field(job, "Restarts")) == ("FAILED", "1")

    (tmp_path / "idle.py").write_text(
        "import signal; open('idle', 'w'); signal.sigwait({signal.SIGTERM}); raise SystemExit(1)"
    )
    job = slurm.submit(*sbatch, "--script=idle.py", cwd=tmp_path)
    at(tmp_path, "idle", lambda: slurm.run("scancel", job))
    assert (slurm.wait(job), slurm.field(job, "Restarts")) == ("CANCELLED", "0")


def test_the_rehearsal_runs_as_shipped(slurm, tmp_path):
    job = slurm.submit(
        EXAMPLES / "rehearsal.sbatch", "--train-iters=2", "--eval-iters=0", cwd=tmp_path
    )
    assert slurm.wait(job) == "COMPLETED", output(tmp_path, job)
    assert "TP 4 x PP 1 x DP 2, sharding full, sequence parallel" in output(tmp_path, job)
    assert len(steps(tmp_path / "runs" / "rehearsal")) == 2
