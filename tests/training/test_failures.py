"""Kills, full disks, damaged files and rivals: the last good checkpoint survives them all."""

import os
import pickle
import re
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from launching import numbers, pretrain, refusal, start, steps, train, wait_until

from megatron_ext.bench.memory import peak_bytes
from megatron_ext.checkpoint.folders import find_checkpoint, saved_steps
from megatron_ext.checkpoint.manifest import read_manifest, write_manifest
from megatron_ext.models import load_model
from megatron_ext.util.errors import UsageError

EVERY_TWO = "--save-interval 2 --train-iters 6"
PRUNING = f"{EVERY_TWO} --keep-checkpoints 1"


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, EVERY_TWO, corpus=corpus)
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def killed_in_the_save_of_step_4(argv):
    """KILL just before the n-th call that changes or flushes the disk. n is the last argument."""
    from megatron_ext.training.callbacks.checkpoints import Checkpoints

    calls_left, save = int(argv.pop()), Checkpoints.save

    def fatal(call):
        def counted(*args, **kwargs):
            nonlocal calls_left
            if (calls_left := calls_left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)

        return counted

    def doomed(self, step, on_saved):
        if step == 4:
            self.writer.wait()
            for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
                setattr(os, name, fatal(getattr(os, name)))
        # In the background, training goes on meanwhile.
        save(self, step, partial(os._exit, 0) if step == 4 else on_saved)

    Checkpoints.save = doomed
    return pretrain(argv)


@pytest.mark.parametrize("how", ["", pytest.param("--async-save", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
def test_a_kill_at_any_moment_of_a_save_loses_nothing(whole, tmp_path, corpus, stride, how):
    survivors = set()
    for moment in range(0, 100, stride):
        folder = tmp_path / str(moment)
        flags = f"{PRUNING} --save-interval 1 {how} {moment}"  # so that step 3 is pruned
        job = start(folder, flags, corpus=corpus, main=killed_in_the_save_of_step_4)
        if job.wait().statuses != [-signal.SIGKILL]:
            break
        survivors.add(find_checkpoint(folder).name)
        train(folder, PRUNING, corpus=corpus)
        assert numbers(folder) == numbers(whole)
        assert saved_steps(folder / "checkpoints") == [4, 6]  # 4 has the best validation loss
        assert not list(folder.glob("checkpoints/*.partial"))
    assert survivors == {"iter_0000003", "iter_0000004"}


def with_a_full_disk_on_rank_one(argv):
    if os.environ["RANK"] == "1":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
    return pretrain(argv)


def test_a_full_disk_is_named_and_prunes_nothing(copy, corpus):
    (copy / "train.log").unlink()
    flags = f"{PRUNING} --train-iters 8"
    message = refusal(copy, flags, corpus=corpus, ranks=2, main=with_a_full_disk_on_rank_one)
    assert "saving step 8 failed" in message and "a quota full?" in message
    assert [path.name for path in sorted(copy.glob("checkpoints/iter_*"))] == [
        f"iter_000000{step}" for step in (2, 4, 6)
    ]
    assert load_model(copy).shape.num_layers == 6


@pytest.mark.parametrize("damage", ["is missing", "truncated"])
def test_a_damaged_shard_is_named_with_the_way_back(whole, copy, corpus, damage):
    shard = next(copy.glob("checkpoints/iter_0000006/*.distcp"))
    shard.unlink() if damage == "is missing" else os.truncate(shard, 1000)
    with pytest.raises(UsageError, match=f"{shard.name}.*{damage}"):
        load_model(copy)
    message = refusal(copy, EVERY_TWO, corpus=corpus)
    assert shard.name in message and "--ckpt-step 4" in message
    train(copy, f"{EVERY_TWO} --ckpt-step 4", corpus=corpus)
    assert numbers(copy) == numbers(whole)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_cannot_run_code(copy, tmp_path):
    index = copy / "checkpoints/iter_0000006/.metadata"
    index.write_bytes(pickle.dumps(Payload(tmp_path / "ran")).ljust(index.stat().st_size))
    write_manifest(index.parent, read_manifest(index.parent))  # with checksums to match
    with pytest.raises(UsageError, match="cannot read"):
        load_model(copy)
    assert not (tmp_path / "ran").exists()


def test_pruning_keeps_the_last_and_the_milestones(tmp_path, corpus):
    train(
        tmp_path, "--save-interval 1 --keep-checkpoints 2 --save-retain-interval 3", corpus=corpus
    )
    assert saved_steps(tmp_path / "checkpoints") == [3, 6, 7, 8]


def running(folder):
    metrics = folder / "metrics.jsonl"
    return lambda: metrics.exists() and metrics.stat().st_size > 0


def test_a_second_job_is_refused_and_a_signal_saves(tmp_path, corpus):
    job = start(tmp_path, "--train-iters 100000", corpus=corpus, ranks=2)
    try:
        wait_until(running(tmp_path))
        assert "in use by another job" in refusal(tmp_path, corpus=corpus)
    finally:
        for _ in range(2):
            os.kill(job.processes[1].pid, signal.SIGTERM)
    assert "the same command resumes" in job.wait().check().output
    assert saved_steps(tmp_path / "checkpoints") == [steps(tmp_path)[-1]["step"]]


def test_when_a_rank_dies_the_others_exit(tmp_path, corpus):
    job = start(tmp_path, "--train-iters 100000 PP 3", corpus=corpus, ranks=3)
    wait_until(running(tmp_path))
    job.processes[1].kill()
    assert 0 not in job.wait(60).statuses


def watching_memory(argv):
    """Through start-up, loading, a step and saving."""
    print(f"peak {peak_bytes(lambda: pretrain(argv), torch.device('cpu'))}")


@pytest.mark.long
def test_under_full_sharding_no_rank_ever_holds_the_whole_model(tmp_path, corpus):
    """Weights, gradients and two moments are four models, so 8 ranks hold half of one each."""
    flags = "--num-layers 16 --hidden-size 128 --global-batch-size 8 --seq-length 4 --eval-iters 0"
    whole_model = 16 * 12 * 128**2 * 4
    for last_step in (1, 2):
        job = start(
            tmp_path,
            f"{flags} --sharding full --train-iters {last_step}",
            corpus=corpus,
            ranks=8,
            main=watching_memory,
            on_gpu=False,
        )
        peaks = [int(peak) for peak in re.findall(r"peak (\d+)", job.wait().check().output)]
        assert len(peaks) == 8 and whole_model / 2 < max(peaks) < whole_model, peaks


def hanging_on_rank_one(argv):
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    class Hang(Callback):
        def on_train_step_start(self, context):
            if (os.environ["RANK"], context.train_state.iteration) == ("1", 2):
                signal.sigwait({signal.SIGALRM})

    return main(argv, callbacks=[Hang()])


@pytest.mark.slow
def test_a_hang_ends_with_every_ranks_stack_in_the_log(tmp_path, corpus):
    flags = "--distributed-timeout-seconds-after-init 10"
    job = start(tmp_path, flags, corpus=corpus, ranks=2, main=hanging_on_rank_one)
    assert job.wait(90).statuses == [1, 1]
    stacks = sorted((tmp_path / "train.log").read_text().split("\nrank ")[-2:])
    assert [stack[:4] for stack in stacks] == ["0 on", "1 on"]
    assert "forward_backward" in stacks[0] and "signal.sigwait" in stacks[1]


def test_the_stop_file_keeps_a_run_from_starting(copy, corpus):
    (copy / "STOP").touch()
    assert "delete it to go on" in start(copy, corpus=corpus).wait().check().output
    assert len(steps(copy)) == 6
