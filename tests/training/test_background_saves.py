"""`--async-save`: what is written is the step's own state, and no exit or failure loses it."""

import os
import threading
import time

import pytest
import torch
from launching import GROWING_SCALE, numbers, pretrain, refusal, start, train, weights

from megatron_ext.checkpoint.folders import saved_steps
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.util.events import read_events

slow = pytest.mark.slow
FLAGS = "--num-layers 2 --save-interval 3 --hidden-dropout 0.1"


def holding_saves(argv, leave=None):
    """The save of step 3 writes nothing until step 5 has changed the weights."""
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main
    from megatron_ext.training import saving

    write, released = saving.write_tensors, threading.Event()

    def write_late(folder, *rest):
        assert released.wait(60), "training waited for the save"
        time.sleep(0.5)
        write(folder, *rest)

    class Release(Callback):
        def on_train_step_end(self, context):
            if context.train_state.iteration == 4:
                root = argv[argv.index("--run-dir") + 1] + "/checkpoints"
                assert not os.path.exists(f"{root}/iter_0000003")
                released.set()
                if leave:
                    raise leave

    saving.write_tensors = write_late
    return main(argv, callbacks=[Release()])


@pytest.mark.parametrize(
    "layout",
    [
        "--sharding optimizer --fp16",
        pytest.param("--sharding none --bf16", marks=slow),
        pytest.param("--sharding full", marks=slow),
        pytest.param("PP 2 --optimizer adafactor", marks=slow),
        pytest.param(f"--engine deepspeed --sharding full {GROWING_SCALE}", marks=slow),
    ],
)
def test_a_resume_from_a_background_save_is_exact(tmp_path, corpus, layout):
    flags = f"{FLAGS} {layout} --attention-dropout 0.1"
    whole, run = tmp_path / "whole", tmp_path / "run"
    train(whole, flags, corpus=corpus, ranks=2)
    train(run, f"{flags} --async-save", corpus=corpus, ranks=2, main=holding_saves)
    assert [each["step"] for each in read_events(run) if each["event"] == "save"] == [3, 6, 8]
    early, late = (read_manifest(each / "checkpoints/iter_0000003") for each in (whole, run))
    assert late.training.settings.pop("async_save") and late.training == early.training
    train(run, f"{flags} --async-save --ckpt-step 3", corpus=corpus, ranks=2)
    assert numbers(run) == numbers(whole) and torch.equal(weights(run), weights(whole))


def leaving_in_a_save(argv):
    errors = {"exit": SystemExit(3), "crash": ZeroDivisionError()}
    return holding_saves(argv, errors[argv.pop()])


@pytest.mark.parametrize("how", ["exit", "crash"])
def test_every_exit_waits_for_the_save(tmp_path, corpus, how):
    flags = f"{FLAGS} --async-save {how}"
    result = start(tmp_path, flags, corpus=corpus, ranks=2, main=leaving_in_a_save).wait()
    assert 0 not in result.statuses and "step 3  saved" in result.output
    assert saved_steps(tmp_path / "checkpoints") == [3] and weights(tmp_path).isfinite().all()


def with_a_failing_second_save(argv):
    from megatron_ext.checkpoint import tensors

    hash_shard = tensors.hash_shard

    def fail(folder, place):
        if os.environ["RANK"] == "1" and "0000006" in folder.name:
            raise OSError(28, "No space left on device")
        return hash_shard(folder, place)

    tensors.hash_shard = fail
    return pretrain(argv)


@pytest.mark.parametrize("length", [6, 5000])
def test_a_failed_write_stops_the_run_and_prunes_nothing(tmp_path, corpus, length):
    flags = f"{FLAGS} --async-save --train-iters {length} --keep-checkpoints 1"
    message = refusal(tmp_path, flags, corpus=corpus, ranks=2, main=with_a_failing_second_save)
    assert "saving step 6 failed" in message and "No space left" in message
    assert [path.name for path in tmp_path.glob("checkpoints/iter_*")] == ["iter_0000003"]
    assert numbers(tmp_path)[-1]["step"] <= 9
