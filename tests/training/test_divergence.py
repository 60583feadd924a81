"""Real runs that meet bad batches or a mistyped rate: they stop, roll back or go on."""

import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from launching import SMALL, numbers, pretrain, refusal, start, steps, train, weights
from planting import with_bad_batches

from megatron_ext.checkpoint.folders import find_checkpoint, saved_steps
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.util.events import read_events

slow = pytest.mark.slow
RUN = """--num-layers 2 --train-iters 60 --lr 1e-2 --lr-warmup-iters 2 --eval-interval 10
    --save-interval 5 --keep-checkpoints 2 --spike-patience 4 --log-interval 1"""
ROLLBACK = f"{RUN} --on-divergence rollback"


def planted(folder, flags, stretches, corpus, ranks=1):
    flags = f"{flags} {stretches}"
    return start(folder, flags, corpus=corpus, ranks=ranks, main=with_bad_batches).wait()


def events(folder, *kinds):
    return [event for event in read_events(folder) if event["event"] in kinds]


def assert_same_as_by_hand(folder, flags, stretches, corpus, ranks=1):
    """Compare with a run that skips the steps of the rollbacks from its start, bit for bit."""
    ranges = [
        range(each["first_skipped"], each["last_skipped"] + 1)
        for each in events(folder, "rollback")
    ]
    skipped = " ".join(map(str, sorted(set().union(*ranges))))
    by_hand = folder.with_name("by-hand")
    flags = f"--iterations-to-skip {skipped} {flags} --on-divergence stop"
    planted(by_hand, flags, stretches, corpus, ranks).check()
    assert numbers(folder) == numbers(by_hand)
    assert torch.equal(weights(folder), weights(by_hand))
    assert saved_steps(folder / "checkpoints") == saved_steps(by_hand / "checkpoints")
    stored = [read_manifest(find_checkpoint(each)).training for each in (folder, by_hand)]
    for name in ("updates", "scheduled_samples", "consumed_samples", "loss_scaler"):
        assert getattr(stored[0], name) == getattr(stored[1], name)


@pytest.mark.parametrize(
    ("layout", "stretch"),
    [
        ("--hidden-dropout 0.1 --async-save", "noise:38:41"),
        pytest.param("--sharding full", "nan:38:38", marks=slow),
        ("--optimizer muon --lr 3e-3 --prefix-from 0.45", "nan:38:38"),  # back over the switch
        pytest.param("--sharding none --optimizer sgd --lr 0.3 --bf16", "nan:38:38", marks=slow),
        pytest.param("--sharding full --fp16 --async-save", "noise:38:41", marks=slow),
        pytest.param("PP 2 CHUNKS 2 --num-layers 4 --num-workers 1", "nan:38:38", marks=slow),
        pytest.param("TP 2 --sequence-parallel --optimizer adafactor", "nan:38:38", marks=slow),
        pytest.param("--engine deepspeed --fp16", "noise:38:41", marks=slow),
        pytest.param("--engine deepspeed --sharding full", "noise:38:41", marks=slow),
    ],
)
def test_a_rollback_ends_where_skipping_by_hand_does(tmp_path, corpus, layout, stretch):
    run, flags = tmp_path / "run", f"{ROLLBACK} {layout}"
    result = planted(run, flags, stretch, corpus, ranks=2).check()
    assert "rolled back to step 25, and will skip steps 33 to 41 (try 1 of 3" in result.output
    assert [each["event"] for each in events(run, "divergence", "rollback")] == [
        "divergence",
        "rollback",
    ]
    assert not list(run.glob("checkpoints/*set_aside*/iter_*"))  # they would fill the disk
    assert_same_as_by_hand(run, flags, stretch, corpus, ranks=2)


@slow
def test_a_rollback_before_any_checkpoint_starts_anew_in_a_batch_ramp(tmp_path, corpus):
    run, flags = tmp_path / "run", f"{ROLLBACK} --train-iters 20 --rampup-batch-size 4 4 24"
    flags += " --save-interval 100"
    planted(run, flags, "nan:8:8", corpus, ranks=2).check()
    assert [each["to_step"] for each in events(run, "rollback")] == [0]
    assert_same_as_by_hand(run, flags, "nan:8:8", corpus, ranks=2)


@slow
def test_a_resume_inside_a_spike_and_inside_the_skipped_steps_changes_nothing(tmp_path, corpus):
    """The second job diverges at its first step, and the third begins among the skipped ones."""
    run, stretch = tmp_path / "run", "noise:38:43"
    planted(run, f"{ROLLBACK} --exit-interval 40", stretch, corpus, ranks=2).check()
    assert events(run, "spike", "recovery", "rollback")[-1]["step"] == 38
    planted(run, f"{ROLLBACK} --exit-interval 36", stretch, corpus, ranks=2).check()
    assert [each["step"] for each in events(run, "rollback")] == [41]
    planted(run, ROLLBACK, stretch, corpus, ranks=2).check()
    assert_same_as_by_hand(run, ROLLBACK, stretch, corpus, ranks=2)


def test_a_rollback_gives_up_after_three_tries_at_one_place(tmp_path, corpus):
    result = planted(tmp_path, f"{ROLLBACK} --train-iters 200", "nan:23:200", corpus)
    assert result.statuses == [2] and "did not help in 3 rollbacks" in result.output
    assert [each["attempt"] for each in events(tmp_path, "rollback")] == [1, 2, 3]
    assert weights(max(tmp_path.glob("checkpoints/iter_*"))).isfinite().all()


def test_a_spike_that_recovers_is_reported_and_changes_nothing(tmp_path, corpus):
    planted(tmp_path, f"{ROLLBACK} --spike-patience 20", "noise:38:39", corpus).check()
    found = events(tmp_path, "spike", "recovery", "divergence", "rollback")
    found = [(each["event"], each["step"]) for each in found]
    assert found[-2:] == [("spike", 38), ("recovery", 41)]  # the high rate causes an earlier one
    assert len(steps(tmp_path)) == 60


MISTYPED = "--train-iters 76 --lr 10 --lr-decay-style constant --clip-grad 0 --spike-patience 20"


@pytest.fixture(scope="module")
def sixty_steps(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("sixty")
    train(folder, RUN, corpus=corpus)
    return folder


@pytest.mark.parametrize("precision", ["", "--fp16"])
def test_a_mistyped_rate_fails_and_keeps_a_healthy_checkpoint(
    sixty_steps, tmp_path, corpus, precision
):
    run = shutil.copytree(sixty_steps, tmp_path / "run")
    assert saved_steps(run / "checkpoints") == [50, 55, 60]
    message = refusal(run, f"{RUN} {MISTYPED} {precision} --save-interval 1", corpus=corpus)
    assert "training diverged" in message and "lr 0.01 -> 10.0" in message
    assert "--ckpt-step 50 --iterations-to-skip 57 58" in message
    saved = saved_steps(run / "checkpoints")
    not_finite = [line["step"] for line in steps(run) if line["loss"] is None]
    assert saved[0] == 50 and not set(saved) & set(not_finite)
    assert bool(not_finite) == bool(precision)


def test_continue_goes_on_and_keeps_the_healthy_checkpoint(sixty_steps, tmp_path, corpus):
    run = shutil.copytree(sixty_steps, tmp_path / "run")
    flags = f"{RUN} {MISTYPED} --on-divergence continue --train-iters 90 --keep-checkpoints 1"
    assert "warning: training diverged" in start(run, flags, corpus=corpus).wait().check().output
    assert saved_steps(run / "checkpoints") == [50, 60, 90]  # 60 has the best validation loss


def test_continue_still_fails_at_nan_and_never_saves_it(tmp_path, corpus):
    flags = f"{RUN} --on-divergence continue --train-iters 20"
    result = planted(tmp_path, flags, "nan:12:12", corpus)
    assert result.statuses == [2] and "step 20 gives NaN, and was not saved" in result.output
    assert saved_steps(tmp_path / "checkpoints") == [5, 10]


def test_a_checkpoint_becomes_healthy_however_often_the_run_saves(tmp_path, corpus):
    flags = f"{RUN} --save-interval 1 --keep-checkpoints 1 --eval-iters 0"  # none is the best
    assert "--ckpt-step 21 " in planted(tmp_path, flags, "nan:38:38", corpus).output
    assert saved_steps(tmp_path / "checkpoints") == [21, 30, 37]


@slow
def test_the_command_that_a_stopped_run_prints_goes_back(tmp_path, corpus):
    script = tmp_path / "my script.py"
    script.write_text(
        f"import sys; sys.path[:0] = {sys.path!r}\nfrom planting import plant, pretrain\n"
        "plant('nan', 23, 23); sys.exit(pretrain(sys.argv[1:]))"
    )
    flags = [*f"{SMALL} {RUN} --train-iters 40".split(), "--corpus", corpus, "--run-dir", "a run"]
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", script, *flags]
    stopped = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert stopped.returncode
    printed = stopped.stderr.split("skip steps 18 to 26, run:\n")[1].splitlines()[0]
    subprocess.run(shlex.split(printed), cwd=tmp_path, check=True, capture_output=True)
    assert [line["step"] for line in steps(tmp_path / "a run")] == [*range(1, 18), *range(27, 41)]


def with_a_forward_pass_that_overflows(argv):
    from megatron_ext.training.callbacks import checkpoints

    checkpoints.initialize = lambda shards, *_: [shard.data.fill_(300) for shard in shards]
    return pretrain(argv)


@pytest.mark.parametrize("length", [3, 8])
def test_a_forward_overflow_is_not_blamed_on_the_loss_scale(tmp_path, corpus, length):
    flags = f"--fp16 --train-iters {length}"
    message = refusal(tmp_path, flags, corpus=corpus, main=with_a_forward_pass_that_overflows)
    assert "use --bf16" in message and "--initial-loss-scale" not in message
    assert not saved_steps(tmp_path / "checkpoints")
