"""The first loss scale of an fp16 run, and how it settles without losing a step."""

import json
import re
import resource

import pytest
from launching import assert_same_run, numbers, pretrain, start, steps, train

from megatron_ext.config.gradients import first_loss_scale

slow = pytest.mark.slow
SHORT = "--num-layers 4 --train-iters 4 --micro-batch-size 2 --eval-iters 0"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
FIRST = 2**20  # of a step of 384 positions, in `as_if_the_step_were_large`


def as_if_the_step_were_large(argv):
    """Start as high as a step of 2^18 positions does, and try a raise after every second update."""
    from megatron_ext.config import gradients
    from megatron_ext.training.callbacks import overflows

    gradients.SCALE_PER_POSITION, overflows.RAISE_INTERVAL = 2**12, 2
    return pretrain(argv)


def settle(run_dir, flags, corpus, ranks=1, main=as_if_the_step_were_large):
    """Train, and return the number and the new scale of each repeated step."""
    job = start(run_dir, f"--fp16 {SHORT} {flags}", corpus=corpus, ranks=ranks, main=main)
    said = re.findall(r"step (\d+)  repeated: .* to (\d+)", job.wait().check().output)
    return [(int(step), int(scale)) for step, scale in said]


def stored(run_dir):
    return json.loads(max(run_dir.glob("checkpoints/iter_*/sagpt.json")).read_text())["training"]


@pytest.fixture(scope="module")
def in_fp32(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("fp32")
    train(folder, SHORT, corpus=corpus)
    return folder


def test_the_first_scale_grows_with_the_step():
    tokens = (384, 2**13, 2**14, 2**20, 3072 * 1024)
    assert [first_loss_scale(each) for each in tokens] == [2**15, 2**15, 2**16, 2**22, 2**23]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "PP 2 CHUNKS 2 --micro-batch-size 3"),
        (1, "--engine deepspeed --sharding full"),
        pytest.param(2, "--sharding optimizer", marks=slow),
        pytest.param(2, "--sharding full", marks=slow),
        pytest.param(2, "TP 2 --sequence-parallel --sharding none", marks=slow),
        pytest.param(2, "PP 2 --sharding full", marks=slow),
        pytest.param(2, "--engine deepspeed --sharding optimizer", marks=slow),
        pytest.param(1, "--engine deepspeed --sharding none", marks=slow),
    ],
)
def test_a_run_that_settles_loses_no_step_and_no_sample(tmp_path, corpus, in_fp32, ranks, flags):
    repeats = settle(tmp_path, flags, corpus, ranks)
    assert repeats[0] == (1, FIRST // 2)
    assert_same_run(steps(tmp_path), steps(in_fp32), tolerance=2e-3)
    for name in ("updates", "consumed_samples", "scheduled_samples"):
        assert stored(tmp_path)[name] == stored(in_fp32)[name]


def test_a_repeated_step_has_the_same_dropout(tmp_path, corpus):
    flags = f"{DROPOUT} --train-iters 1"
    _, scale = settle(tmp_path / "settled", flags, corpus)[-1]
    assert settle(tmp_path / "fixed", f"{flags} --loss-scale {scale}", corpus) == []
    assert numbers(tmp_path / "settled") == numbers(tmp_path / "fixed")


@pytest.mark.parametrize("flags", ["", pytest.param("--engine deepspeed", marks=slow)])
def test_a_resume_while_the_scale_settles_is_exact(tmp_path, corpus, flags):
    flags += " --train-iters 8"
    whole = settle(tmp_path / "whole", flags, corpus)
    before = settle(tmp_path / "parts", f"{flags} --exit-interval 2", corpus)
    after = settle(tmp_path / "parts", flags, corpus)
    assert before and after and before + after == whole
    scales = [line["loss_scale"] for line in steps(tmp_path / "parts")]
    assert scales[2] == 2 * scales[1]  # raised just before the save
    assert numbers(tmp_path / "parts") == numbers(tmp_path / "whole")
    assert stored(tmp_path / "parts")["loss_scaler"] == stored(tmp_path / "whole")["loss_scaler"]


def test_a_given_first_scale_is_left_to_megatrons_scaler(tmp_path, corpus):
    assert (
        settle(tmp_path, f"--initial-loss-scale {FIRST} --hysteresis 1 --train-iters 6", corpus)
        == []
    )
    first, second, *_ = steps(tmp_path)
    assert (first["loss_scale"], first["grad_norm"]) == (FIRST, None)
    assert second["loss_scale"] == FIRST / 2


def test_a_given_first_scale_settles_only_on_a_resume_without_the_flag(tmp_path, corpus):
    given = f"--initial-loss-scale {2 * FIRST} --exit-interval 1"
    assert settle(tmp_path, given, corpus) == settle(tmp_path, given, corpus) == []
    assert steps(tmp_path)[1]["grad_norm"] is None  # it overflowed, and was skipped
    assert settle(tmp_path, "", corpus)
    assert steps(tmp_path)[2]["grad_norm"] is not None


def test_a_run_that_began_at_the_lowest_scale_stays_there(tmp_path, corpus):
    """Every run of earlier releases did, whatever the size of its step."""
    settle(tmp_path, "--exit-interval 1", corpus, main=pretrain)
    assert settle(tmp_path, "", corpus) == []
    assert [line["loss_scale"] for line in steps(tmp_path)] == [2**15] * 4
    assert stored(tmp_path)["settings"]["initial_loss_scale"] == "32768.0"


def test_settling_stops_at_the_minimum_scale(tmp_path, corpus):
    flags = f"--fp16 {SHORT} --min-loss-scale {FIRST // 2}"
    result = start(tmp_path, flags, corpus=corpus, main=as_if_the_step_were_large).wait()
    assert result.statuses == [2] and "training diverged at step 1" in result.output
    assert result.output.count("repeated") == 1


def with_few_open_files(argv):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return pretrain(argv)


@slow
def test_the_batches_kept_for_a_repeat_hold_no_files_open(tmp_path, corpus):
    flags = "--num-layers 1 --global-batch-size 512 --micro-batch-size 4 --num-workers 1"
    settle(tmp_path, f"{flags} --train-iters 1", corpus, main=with_few_open_files)
    assert stored(tmp_path)["settings"]["initial_loss_scale"] == "65536.0"
