"""Stopping and going on: the same run, in any layout, or a refusal that names the difference."""

import json
import shutil

import pytest
import torch
from launching import (
    GROWING_SCALE,
    PACKED,
    assert_same_run,
    numbers,
    records,
    refusal,
    start,
    steps,
    train,
    weights,
)

from megatron_ext.data.corpus import read_corpus
from megatron_ext.models import load_model, load_tokenizer

slow = pytest.mark.slow
NOISY = f"{PACKED} --hidden-dropout 0.1 --attention-dropout 0.1 --num-workers 1"


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, f"{PACKED} --save-interval 2", corpus=corpus)
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, f"--sharding full {GROWING_SCALE}"),
        pytest.param(2, f"--engine deepspeed --sharding none {GROWING_SCALE}", marks=slow),
        pytest.param(2, f"--engine deepspeed --sharding optimizer {GROWING_SCALE}", marks=slow),
        pytest.param(1, "--optimizer sgd", marks=slow),
        (2, "--optimizer muon --fp16 --prefix-from 0.6"),
        pytest.param(4, "TP 2 --sharding full --recompute-granularity full", marks=slow),
        pytest.param(4, "PP 2 CHUNKS 3 --sharding optimizer --fp16", marks=slow),
    ],
)
def test_resuming_is_exact(tmp_path, corpus, ranks, flags):
    """The other shardings resume in test_background_saves.py, whose checkpoints are the same."""
    assert 3 * 12 < 0.9 * read_corpus(corpus).tokens / 32 < 8 * 12  # an epoch ends after the stop
    options = {"corpus": corpus, "ranks": ranks}
    train(tmp_path / "whole", f"{NOISY} {flags}", **options)
    assert len(train(tmp_path / "parts", f"{NOISY} {flags} --exit-interval 3", **options)) == 3
    train(tmp_path / "parts", f"{NOISY} {flags}", **options)
    assert numbers(tmp_path / "parts") == numbers(tmp_path / "whole")
    assert torch.equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert GROWING_SCALE not in flags or steps(tmp_path / "parts")[-1]["loss_scale"] > 64


@pytest.mark.parametrize(
    "layouts",
    [
        [(2, "TP 2"), (2, "--sharding full"), (2, "PP 2 --sharding none")],
        pytest.param(
            [(8, "TP 2 PP 2 --sharding full"), (3, "--sharding optimizer"), (3, "PP 3 CHUNKS 2")],
            marks=slow,
        ),
    ],
    ids=["two ranks", "eight ranks"],
)
def test_each_leg_may_have_another_layout(whole, tmp_path, corpus, layouts):
    for ranks, flags in layouts:
        train(tmp_path, f"{PACKED} {flags} --exit-interval 3", corpus=corpus, ranks=ranks)
    assert_same_run(records(tmp_path), records(whole))
    torch.testing.assert_close(weights(tmp_path), weights(whole), rtol=0, atol=2e-4)


def test_the_comparison_notices_a_lost_optimizer(whole, copy, corpus):
    train(copy, f"{PACKED} --ckpt-step 2 --no-load-optim", corpus=corpus)
    with pytest.raises(AssertionError, match="loss"):
        assert_same_run(records(copy), records(whole))


def test_a_run_without_optimizer_state_may_be_repeated_but_not_lengthened(tmp_path, corpus):
    flags = "--num-layers 1 --train-iters 2 --no-save-optim"
    first = train(tmp_path, flags, corpus=corpus)
    files = {path: path.read_bytes() for path in tmp_path.glob("checkpoints/iter_*/*")}
    assert train(tmp_path, flags, corpus=corpus) == first
    assert files and all(path.read_bytes() == content for path, content in files.items())
    message = refusal(tmp_path, f"{flags} --train-iters 3 --lr 1e-4", corpus=corpus)
    assert "was saved with --no-save-optim: add --no-load-optim" in message


def test_a_longer_run_sees_the_same_samples(whole, copy, tmp_path, corpus):
    longer = train(tmp_path / "longer", f"{PACKED} --train-iters 20", corpus=corpus)
    extended = train(copy, f"{PACKED} --train-iters 20 --lr 1e-4", corpus=corpus)
    assert [x["target_tokens"] for x in extended] == [x["target_tokens"] for x in longer]
    assert extended[:8] == steps(whole)
    assert extended[8]["lr"] <= 1e-4


@slow
def test_a_new_batch_size_goes_on_at_the_next_sample(whole, copy, corpus):
    halved = train(copy, f"{PACKED} --ckpt-step 4 --global-batch-size 6", corpus=corpus)
    pairs = [halved[i]["target_tokens"] + halved[i + 1]["target_tokens"] for i in (4, 6)]
    assert pairs == [line["target_tokens"] for line in steps(whole)[4:6]]


def test_a_finished_run_is_left_as_it_is(whole, copy, corpus):
    assert "already reached" in start(copy, PACKED, corpus=corpus).wait().check().output
    assert records(copy) == records(whole)


def test_a_checkpoint_carries_its_shape_objective_and_tokenizer(whole, copy, corpus):
    model = load_model(whole)
    assert (model.shape.num_layers, model.objective.block_size) == (6, 2)
    assert model.objective.eod_id == read_corpus(corpus).eod_id
    assert load_tokenizer(whole).encode("a cat") == load_tokenizer(corpus).encode("a cat")
    flags = f"{PACKED} --split 90,10,0 --train-iters 9"
    assert len(train(copy, flags, corpus=corpus, base="")) == 9


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--hidden-size 64", "hidden-size is 32 there and 64 here"),
        ("--preset gpt3-125m --num-layers 12", "num-layers is 6 there and 12 here"),
        ("--prefix-length none", "prefix-length is uniform there and none here"),
        ("--block-size 3", "block-size is 2 there and 3 here"),
        ("--seed 7", "seed is 1234 there and 7 here"),
        ("--seq-length 16", "seq-length is 32 there and 16 here"),
        ("--seq-length 64", "(--pretrained-checkpoint takes the weights)"),
        ("--split 50,50,0", "split is 90,10,0 there and 50,50,0 here"),
        ("--ckpt-step 3", "has the steps [2, 4, 6, 8]"),
    ],
)
def test_a_difference_is_named_and_nothing_is_changed(whole, copy, corpus, flags, named):
    assert named in refusal(copy, f"{PACKED} --ckpt-step 4 {flags}", corpus=corpus)
    assert records(copy) == records(whole)
    assert len(list(copy.glob("checkpoints/iter_*"))) == 4


def test_another_corpus_is_refused_and_a_moved_one_is_not(copy, tmp_path, corpus, other_corpus):
    assert "corpus" in refusal(copy, PACKED, corpus=other_corpus)
    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert len(train(copy, f"{PACKED} --train-iters 9", corpus=moved)) == 9
    with open(moved / "corpus.bin", "r+b") as tokens:
        tokens.write(b"\x07\x00")
    assert "corpus is " in refusal(copy, PACKED, corpus=moved)


def test_load_continues_in_a_new_folder_and_only_once(whole, tmp_path, corpus):
    flags = f"{PACKED} --load {whole} --ckpt-step 4 --exit-interval 2"
    train(tmp_path, flags, corpus=corpus)
    train(tmp_path, flags, corpus=corpus)
    assert numbers(tmp_path) == [line for line in numbers(whole) if line["step"] > 4]
    assert "did not come from" in refusal(tmp_path, f"{PACKED} --load {corpus}", corpus=corpus)


def test_pretrained_weights_start_a_new_run_with_any_objective(whole, tmp_path, corpus):
    flags = f"--pretrained-checkpoint {whole} --train-iters 1 --seed 5 --prefix-length none"
    (line,) = train(tmp_path, flags, corpus=corpus)
    assert line["step"] == 1 and line["loss"] < steps(whole)[0]["loss"] - 0.2


def test_a_flag_that_was_obeyed_once_is_not_obeyed_again(whole, tmp_path, corpus):
    def first_step(flags):
        train(tmp_path, f"{PACKED} --eval-iters 0 --exit-interval 1 {flags}", corpus=corpus)
        return json.loads((tmp_path / "run.json").read_text())["starts"][-1]["step"]

    base = f"--pretrained-checkpoint {whole}"
    original, back = f"{base} --ckpt-step 2", f"{base} --ckpt-step 1"
    commands = [original, "", original, f"{original} --iterations-to-skip 7", back, "", back]
    assert list(map(first_step, commands)) == [0, 1, 2, 3, 1, 2, 3]


def test_going_back_skips_batches_once_and_keeps_what_came_after(whole, copy, corpus):
    flags = f"{PACKED} --ckpt-step 2 --iterations-to-skip 3 4 PP 2 CHUNKS 3 --exit-interval 6"
    assert len(train(copy, flags, corpus=corpus, ranks=2)) == 4
    job = start(copy, flags, corpus=corpus, ranks=2)
    assert "resuming at step 6" in job.wait().check().output
    targets = {line["step"]: line["target_tokens"] for line in steps(whole)}
    assert {x["step"]: x["target_tokens"] for x in steps(copy)} == {
        step: targets[step] for step in (1, 2, 5, 6, 7, 8)
    }
    (aside,) = copy.glob("checkpoints/after_2_*")
    assert records(aside) == records(whole)
    assert torch.equal(weights(aside), weights(whole))
    starts = json.loads((copy / "run.json").read_text())["starts"]
    assert [each["step"] for each in starts] == [0, 2, 6]


@slow
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_skip_train_evaluates_and_changes_nothing(whole, copy, corpus, sharding):
    flags = f"{PACKED} --skip-train --ckpt-step 4 --sharding {sharding}"
    output = start(copy, flags, corpus=corpus, ranks=2).wait().check().output
    loss = next(line["valid_loss"] for line in records(whole) if "valid_loss" in line)
    assert f"validation loss {loss:.4f}" in output
    assert records(copy) == records(whole)
