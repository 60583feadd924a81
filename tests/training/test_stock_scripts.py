"""What Megatron's launch scripts do: old flags, one folder to save and load, ramps and wandb."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import SMALL, assert_same_run, numbers, pretrain, refusal, start, steps, train
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

from megatron_ext.config.course import Course
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.training.resolving.resolve import mistakes_of_a_new_run
from megatron_ext.util.errors import UsageError

# Causal, so that a step's targets count its rows.
RAMP = "--num-layers 2 --prefix-length none --rampup-batch-size 4 4 20"
ROWS = [4, 4, 4, 8, 12, 12, 12, 12]
NO_SIZE = SMALL.replace("--global-batch-size 12", "")


def schedule(flags, full_size):
    return BatchSchedule.from_flags(read_command_line(flags.split()), 7, full_size)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 9), st.integers(1, 300))
def test_a_ramp_is_linear_and_megatron_gets_the_same_sizes(first, increment, rises, samples):
    full = first + rises * increment
    ours = schedule(f"--rampup-batch-size {first} {increment} {samples}", full)
    text = ours.megatron_flags(7)["step_batch_size_schedule"]
    theirs = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, -1, text, 7)
    consumed, course = 0, Course(ours.stretches(0, 0))
    for step in range(1, 40):
        theirs.update(consumed, True)
        size = min(full, first + consumed * rises // samples * increment)
        assert size == theirs.current_global_batch_size == ours.size_at(consumed)
        assert size % ours.common_divisor(consumed) == 0
        assert course.step_of(consumed) == course.step_of(consumed + size - 1) == step
        resumed = course.followed_by(ours.stretches(step - 1, consumed))
        assert resumed.stretches == course.stretches
        consumed += size
    assert consumed == course.samples_after(39)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rampup-batch-size 5 3 10", "leads from it to the global batch size"),
        ("--rampup-batch-size 0 0 -1", "give the first size"),
        ("--global-batch-size 8 --rampup-batch-size 2 3 9 --micro-batch-size 2", "multiples of 2"),
        ("--step-batch-size-schedule 1K:4", "threshold 0"),
        ("--step-batch-size-schedule 0:8,1K:4", "must not lower"),
        ("--step-batch-size-schedule fast", "TOKENS:SIZE"),
        ("--step-batch-size-schedule 0:8 --global-batch-size 8", "choose one"),
        ("--data-impl lazy --zero-stage 4", "not lazy\n--zero-stage must be 0 or"),
        ("--deepspeed --deepspeed_config a --pipeline-model-parallel-size 2", "cannot read a"),
        ("--partition-activations --codecarbon-dir x", "activations.*\n.*--codecarbon-dir"),
    ],
)
def test_mistakes(flags, message):
    with pytest.raises(UsageError, match=message):
        raise UsageError("\n".join(mistakes_of_a_new_run(read_command_line(flags.split()), 1)))


def test_old_flags_are_translated_with_a_note():
    old = "--checkpoint-activations --data-impl mmap --deepspeed --zero-stage=3 --batch-size 2"
    flags = read_command_line(old.split())
    assert (flags.recompute_granularity, flags.micro_batch_size) == ("full", 2)
    assert (flags.engine, flags.sharding, len(flags.notes)) == ("deepspeed", "full", 5)
    piped = read_command_line([*old.split(), "--pipeline-model-parallel-size", "2"])
    assert piped.engine == "megatron" and "Megatron's engine" in piped.notes[2]


@pytest.fixture(scope="module")
def ramped(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("ramped")
    train(folder, RAMP, corpus=corpus)
    return folder


def test_a_ramp_sets_the_rows_of_each_step(ramped):
    assert [line["target_tokens"] for line in steps(ramped)] == [32 * rows for rows in ROWS]


def test_a_ramp_ends_with_the_samples_that_are_asked(tmp_path, corpus):
    base = SMALL.replace("--train-iters 8", "--train-samples 30")
    lines = train(tmp_path, RAMP, corpus=corpus, base=base)
    assert [line["target_tokens"] for line in lines] == [32 * rows for rows in ROWS[:5]]
    assert lines[-1]["lr"] < 1.5e-3 < lines[2]["lr"]


def test_a_script_starts_afresh_then_resumes_inside_its_ramp(tmp_path, corpus, ramped):
    saved = tmp_path / "saved"
    flags = f"{RAMP} --save {saved} --load {saved}/ --data-impl mmap --checkpoint-activations"
    assert "--exit-on-missing" in refusal(tmp_path, f"{flags} --exit-on-missing-checkpoint")
    first = start(tmp_path, f"{flags} --exit-interval 3", corpus=corpus).wait().check().output
    for said in ("holds no checkpoint yet", "is read as --recompute", "hidden-dropout 0 (0.1)"):
        assert said in first
    assert "4, rising to 12 after 20 samples" in first and "as transformers' gpt2" in first
    assert "resuming at step 3" in start(tmp_path, flags, corpus=corpus).wait().check().output
    assert numbers(tmp_path) == numbers(ramped)


@pytest.mark.slow
def test_a_resume_after_the_ramp_is_exact_and_may_take_a_larger_micro_batch(
    tmp_path, corpus, ramped
):
    for step in (5, 7):
        train(tmp_path, f"{RAMP} --exit-interval {step}", corpus=corpus)
    assert numbers(tmp_path) == numbers(ramped)[:-2]
    assert_same_run(train(tmp_path, f"{RAMP} --micro-batch-size 6", corpus=corpus), steps(ramped))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["--sharding full", "PP 2", "--deepspeed --zero-stage 1", "--deepspeed --zero-stage 3"],
)
def test_megatrons_schedule_gives_the_same_run_in_every_engine(tmp_path, corpus, ramped, flags):
    flags += " --num-layers 2 --prefix-length none --micro-batch-size 1"
    flags += " --step-batch-size-schedule 0:4,320:8,640:12"
    assert_same_run(train(tmp_path, flags, corpus=corpus, ranks=2, base=NO_SIZE), steps(ramped))


def logging_offline(argv):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    import wandb

    finish = wandb.finish
    wandb.finish = lambda: (
        os.write(STDOUT, f"\nLOGGED {json.dumps(list(wandb.run.summary.keys()))}\n".encode()),
        finish(),
    )
    STDOUT = os.dup(1)
    return pretrain(argv)


@pytest.mark.slow
def test_wandb_gets_the_metrics(tmp_path, corpus):
    flags = "--num-layers 2 --wandb-project p --wandb-exp-name e --save-interval 4"
    output = start(tmp_path, flags, corpus=corpus, main=logging_offline).wait().check().output
    logged = json.loads(output.partition("LOGGED ")[2].splitlines()[0])
    assert {"lm loss", "grad-norm", "tokens_per_second", "valid_loss"} <= set(logged)
    assert list(tmp_path.glob("wandb/offline-run-*"))
