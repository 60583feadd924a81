"""A run that is causal at first, and gets its prefixes late."""

import json
import math
import shutil

import pytest
from launching import SMALL, records, refusal, start, steps, train

from megatron_ext import cli
from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.config.course import PREFIX_FROM
from megatron_ext.inference.comparison import compare
from megatron_ext.models import load_model
from megatron_ext.training.health.judge import Judge
from megatron_ext.util.events import read_events

BASE = SMALL.replace("--prefix-from 0", "--num-layers 2 --train-iters 20 --save-interval 4")
WHOLE_STEP = 12 * 32  # targets
SWITCH = math.ceil(PREFIX_FROM * 240)


def switch_of(run):
    return read_manifest(find_checkpoint(run)).training.course.prefix_from


def targets(run):
    return [line["target_tokens"] for line in steps(run)]


@pytest.fixture(scope="module")
def late(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("late")
    train(folder, corpus=corpus, base=BASE)
    return folder


@pytest.fixture(scope="module")
def throughout(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("throughout")
    train(folder, "--prefix-length uniform", corpus=corpus, base=BASE)
    return folder


def test_by_default_the_last_samples_alone_have_their_prefixes(late, throughout):
    causal_steps = SWITCH // 12
    assert (switch_of(late), switch_of(throughout)) == (SWITCH, 0)
    assert set(targets(late)[:causal_steps]) == {WHOLE_STEP} and WHOLE_STEP not in targets(
        throughout
    )
    assert targets(late)[causal_steps + 1 :] == targets(throughout)[causal_steps + 1 :]
    rates = [x["lr"] for x in steps(late)]
    assert rates[3:6] == [3e-3] * 3 and rates[6:] == sorted(rates[6:], reverse=True)
    assert rates[-1] < 2e-3 and steps(throughout)[5]["lr"] < 3e-3  # which keeps its cosine
    found = [
        (x["event"], x["step"]) for x in read_events(late) if x["event"] in ("prefix", "spike")
    ]
    assert found == [("prefix", causal_steps + 1)]


def test_trained_weights_get_prefixes_at_once(late, tmp_path, corpus):
    train(tmp_path, f"--pretrained-checkpoint {late} --train-iters 2", corpus=corpus, base=BASE)
    assert switch_of(tmp_path) == 0 and WHOLE_STEP not in targets(tmp_path)


def test_validation_scores_the_same_targets_as_the_run_then_reads(
    late, throughout, tmp_path, corpus
):
    """The weights of step 12 are scored again by a run with prefixes, which reads both ways."""
    logged = next(x["valid_loss"] for x in records(late) if x["step"] == 12 and "valid_loss" in x)
    scored = {}
    for name, flags in {
        "causal": "--prefix-from 1",
        "both": "",
        "all": "--prefix-length none",
    }.items():
        flags += f" --pretrained-checkpoint {late} --ckpt-step 12 --lr 0 --train-iters 1"
        train(tmp_path / name, flags, corpus=corpus, base=BASE)
        scored[name] = records(tmp_path / name)[-1]["valid_loss"]
    assert logged == scored["causal"] != scored["both"]
    assert abs(logged - scored["both"]) < abs(logged - scored["all"])


def test_an_early_checkpoint_is_a_causal_model(late, tmp_path):
    early = late / "checkpoints" / "iter_0000012"
    assert [load_model(x).objective.prompt_prefix(9) for x in (early, late)] == [1, 9]
    scores = compare([str(early), str(late)], load_model, batch_size=8)
    assert scores[0]["target_tokens"] == scores[1]["target_tokens"]
    assert cli.main(["export", str(early), "--output", str(tmp_path / "early")]) == 0
    assert not (tmp_path / "early" / "custom_generate").exists()
    assert cli.main(["report", str(late), "--output", str(tmp_path / "page.html")]) == 0
    assert "A dotted line marks the switch" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ckpt-step 12 --train-iters 30", math.ceil(PREFIX_FROM * 360)),
        ("--train-iters 30", SWITCH),
        ("--ckpt-step 12 --global-batch-size 16", SWITCH),
        ("--ckpt-step 12 --train-iters 13", 144),
        ("--ckpt-step 12 --prefix-from 0.7", 168),
    ],
)
def test_the_switch_moves_only_before_it_is_passed(late, tmp_path, corpus, flags, expected):
    run = shutil.copytree(late, tmp_path / "run")
    train(run, flags, corpus=corpus, base=BASE)
    course = read_manifest(find_checkpoint(run)).training.course
    assert course.prefix_from == expected
    for line in steps(run):
        samples = course.samples_of(line["step"])
        assert (line["target_tokens"] == 32 * len(samples)) == (samples.stop <= expected)


def test_a_ramp_switches_at_the_same_sample(tmp_path, corpus):
    base = BASE.replace("--train-iters 8", "").replace("--train-iters 20", "--train-samples 104")
    train(tmp_path, "--rampup-batch-size 4 4 40 --prefix-from 0.25", corpus=corpus, base=base)
    assert switch_of(tmp_path) == 26 and targets(tmp_path)[:5] == [128] * 5
    assert 128 < targets(tmp_path)[5] < 256  # 6 of this step's 8 samples are causal
    summary = json.loads((tmp_path / "run.json").read_text())["starts"][0]["summary"]
    assert "prefixes begin in step 6" in summary["course"]


def test_what_would_change_the_masks_is_refused(late, tmp_path, corpus):
    run, options = shutil.copytree(late, tmp_path / "run"), {"corpus": corpus, "base": BASE}
    assert "comes too late" in refusal(run, "--prefix-from 0.99", **options)
    assert "uniform there and none here" in refusal(
        run, "--ckpt-step 4 --prefix-length none", **options
    )
    message = refusal(tmp_path / "new", "--prefix-from 0.5 --objective ul2", **options)
    assert "--prefix-from does not apply to --objective ul2" in message


def with_a_switch_that_costs(argv):
    """Add 1 to the loss of each sample that has a prefix, as a large causal model would."""
    from launching import pretrain

    from megatron_ext.training.step import ForwardStep

    stock = ForwardStep._loss
    ForwardStep._loss = lambda self, batch, groups, losses: stock(
        self, batch, groups, losses + (batch.loss_mask[:, :1] == 0).to(losses)
    )
    return pretrain(argv)


def test_the_switch_is_no_spike(tmp_path, corpus):
    flags = "--train-iters 50 --prefix-from 0.7 --spike-patience 4 --save-interval 100"
    start(tmp_path, flags, corpus=corpus, base=BASE, main=with_a_switch_that_costs).wait().check()
    assert not [each for each in read_events(tmp_path) if each["event"] == "spike"]
    unwarned = Judge(4, math.log(300))
    findings = [unwarned.judge(x["step"], x["loss"], x["grad_norm"]) for x in steps(tmp_path)]
    assert "diverged" in findings
