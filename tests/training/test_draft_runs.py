"""Real runs with drafts, and with a frozen model's adapters: layouts, resumes and refusals."""

import functools
import json
import shutil

import pytest
import torch
from gradients import STATE, assert_same_gradients, stored_tensors
from launching import assert_same_run, numbers, records, refusal, start, steps, train, weights
from simulating import train_on

from megatron_ext import cli
from megatron_ext.checkpoint.manifest import open_checkpoint
from megatron_ext.inference import generate
from megatron_ext.models import load_model
from megatron_ext.models.drafter import is_drafter

slow = pytest.mark.slow
SHORT = "--num-layers 2 --train-iters 4 --eval-interval 2 --micro-batch-size 3"
PACKED = "--reset-attention-mask --reset-position-ids"
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
DRAFTS = "--draft-tokens 2 --draft-anchors 6"
# Of the losses and norms, and of each tensor's gradient.
BOUNDS = {"": (1e-4, 2e-4), "--fp16": (2e-3, 2e-2), "--bf16": (2e-2, 0.15)}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, corpus, pairs):
    """Gives each kind of run's flags and data. An adapter's model is trained when it is needed."""

    @functools.cache
    def base(flags):
        folder = tmp_path_factory.mktemp("base")
        train(folder, f"{SHORT} {flags}", corpus=corpus)
        return folder

    def kind(name):
        if name == "whole":
            return f"{SHORT} {PACKED} {DRAFTS}", corpus
        if name == "whole-pairs":
            return f"{SHORT} {LLAMA} {DRAFTS} --prefix-length none", pairs
        # The model's own choices would turn a rounding error into another label.
        adapter = f"{SHORT} {DRAFTS} --draft-adapter-rank 2 --pretrained-checkpoint"
        if name == "adapter":
            return f"{adapter} {base(PACKED)} {PACKED} --draft-labels text", corpus
        return f"{adapter} {base(LLAMA)}", pairs

    return kind


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, kinds):
    @functools.cache
    def trained(name):
        folder, (flags, data) = tmp_path_factory.mktemp(name), kinds(name)
        plain = "--sharding none --attention-kernel reference"
        train(folder, f"{flags} {plain}", corpus=data, on_gpu=False)
        return folder

    return trained


def assert_matches(run_dir, expected, flags):
    precision = next((name for name in ("--fp16", "--bf16") if name in flags), "")
    assert_same_run(records(run_dir), records(expected), BOUNDS[precision][0])
    assert_same_gradients(run_dir, expected, BOUNDS[precision][1])
    for name in ("loss/next_token", "loss/draft_1", "loss/draft_2"):
        found, wanted = ([line[name] for line in steps(each)] for each in (run_dir, expected))
        assert found == pytest.approx(wanted, rel=BOUNDS[precision][0]), name


def frozen(folder):
    tensors = stored_tensors(folder, ("embedding.", "decoder.", "output_layer."))
    return {key: value for key, value in tensors.items() if not is_drafter(key)}


def assert_frozen_as_it_was(run_dir, flags):
    """Bit for bit in fp32, whatever the run's precision, and with no optimizer state."""
    before, after = frozen(flags.split("--pretrained-checkpoint")[1].split()[0]), frozen(run_dir)
    assert before.keys() == after.keys() and len(before) > 5
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert all(map(is_drafter, stored_tensors(run_dir, STATE)))


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("whole", 2, "TP 2 --sequence-parallel --recompute-granularity full"),
        ("adapter", 2, "--sharding full --bf16 --async-save"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("whole", 4, "PP 2 --sharding full --fp16"),
                ("whole", 2, "--engine deepspeed --sharding optimizer --bf16"),
                ("whole-pairs", 4, "TP 2 CP 2"),
                ("whole-pairs", 2, "--sharding full"),
                ("adapter", 4, "TP 2 PP 2 --sequence-parallel --recompute-granularity full"),
                ("adapter", 2, "--engine deepspeed --sharding full --fp16"),
                ("adapter", 2, "--engine deepspeed --sharding optimizer"),
                ("adapter", 2, "--engine deepspeed --sharding none --bf16"),
                ("adapter", 4, "PP 2 --sharding full --recompute-granularity full"),
                ("adapter", 2, "--sharding optimizer --fp16 --recompute-granularity selective"),
                ("adapter-pairs", 4, "TP 2 CP 2 --sequence-parallel"),
                ("adapter-pairs", 4, "TP 2 --sharding full"),
                ("adapter-pairs", 2, "PP 2 --sharding none"),
            ]
        ),
    ],
)
def test_a_layout_matches_one_process_across_a_resume(
    kinds, one_process, tmp_path, name, ranks, layout
):
    flags, data = kinds(name)
    for stop in ("--exit-interval 2", ""):
        train(tmp_path, f"{flags} {layout} {stop}", corpus=data, ranks=ranks)
    assert_matches(tmp_path, one_process(name), layout)
    if "adapter" in name:
        assert_frozen_as_it_was(tmp_path, flags)


@pytest.mark.parametrize("name", [pytest.param("whole", marks=slow), "adapter-pairs"])
def test_a_resume_is_exact(kinds, one_process, tmp_path, name):
    flags, data = kinds(name)
    for stop in ("--exit-interval 1", ""):
        plain = "--sharding none --attention-kernel reference"
        train(tmp_path, f"{flags} {plain} {stop}", corpus=data, on_gpu=False)
    labels = open_checkpoint(tmp_path)[1].final_objective.draft_labels
    assert labels == ("text" if name == "whole" else "model")
    assert numbers(tmp_path) == numbers(one_process(name))
    assert torch.equal(weights(tmp_path), weights(one_process(name)))


@slow
@pytest.mark.parametrize(
    ("name", "gpu", "ranks", "layout"),
    [
        ("whole", "V100", 2, "--fp16 --attention-kernel tiled TP 2 --sequence-parallel"),
        ("adapter", "V100", 2, "--fp16 --attention-kernel tiled --sharding full"),
        ("adapter-pairs", "H100", 2, "PP 2"),
    ],
)
def test_the_simulated_gpu_matches_the_cpu(kinds, one_process, tmp_path, name, gpu, ranks, layout):
    flags, data = kinds(name)
    output = train_on(gpu, tmp_path, f"{flags} {layout}", corpus=data, ranks=ranks)
    assert "failed its check" not in output, output
    assert_matches(tmp_path, one_process(name), layout)


def test_the_next_tokens_loss_is_that_of_a_run_without_drafts(one_process, tmp_path, corpus):
    plain = train(tmp_path, f"{SHORT} {PACKED} --exit-interval 1", corpus=corpus)
    first = steps(one_process("whole"))[0]
    assert first["loss/next_token"] == pytest.approx(plain[0]["loss"], rel=1e-6)
    assert first["loss"] != first["loss/next_token"]


def test_an_adapter_changes_no_output_and_learns(kinds, one_process):
    flags, _ = kinds("adapter")
    run = one_process("adapter")
    assert_frozen_as_it_was(run, flags)
    base, model = load_model(flags.split("--pretrained-checkpoint")[1].split()[0]), load_model(run)
    assert all(each.any() for name, each in model.named_parameters() if is_drafter(name))
    prompts = [[5, 6, 7], [9]]
    expected = generate(base, prompts, max_new_tokens=20)
    assert generate(model, prompts, max_new_tokens=20) == expected
    batch = model.objective.batch(torch.arange(3, 20)[None], [5])
    inputs = (batch.tokens, batch.position_ids, batch.spans)
    assert torch.equal(model(*inputs), base(*inputs))


def run_command(argv):
    return cli.main(argv[argv.index("--") + 1 :])


def command(capfd, *words):
    assert cli.main([*map(str, words), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_the_commands_report_drafts(one_process, capfd):
    run, asked = one_process("whole"), ("--prompt", "the red", "--max-new-tokens", 12)
    drafted, plain = (command(capfd, "generate", run, *asked, *x) for x in ([], ["--no-drafts"]))
    assert drafted["samples"] == plain["samples"]
    assert plain["tokens_per_pass"] == 1 <= drafted["tokens_per_pass"] <= 3
    figures = command(capfd, "eval", run)
    first, second = figures["drafts"]
    assert 1 >= first["acceptance"] >= second["acceptance"] >= 0 and first["positions"] > 10
    assert figures["tokens_per_pass"] == pytest.approx(
        1 + first["acceptance"] + second["acceptance"]
    )


@slow
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_the_commands_give_the_same_on_several_ranks(one_process, tmp_path, capfd, kind):
    run = one_process("adapter")
    sampled = "generate", run, "--prompt", "cat", "--max-new-tokens=12", "--top-k=3", "--seed=1"
    for words in (sampled, ("eval", run)):
        flags = f"-- {' '.join(map(str, words))} --json --{kind}-model-parallel-size 2"
        output = start(tmp_path, flags, ranks=2, main=run_command).wait().check().output
        found, wanted = json.loads(output[output.index("{") :]), command(capfd, *words)
        assert found.get("samples") == wanted.get("samples")
        assert found.get("drafts", []) == [pytest.approx(x, 1e-4) for x in wanted.get("drafts", [])]
        assert found["tokens_per_pass"] == wanted["tokens_per_pass"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--draft-tokens 2 --architecture encoder-decoder", "draft-tokens 2 needs --architecture"),
        ("--draft-tokens 2 --objective ul2", "--draft-tokens"),
        ("--draft-tokens 2 --block-size 2", "--draft-tokens needs --block-size 1"),
        ("--draft-adapter-rank 2", "--draft-adapter-rank needs --draft-tokens"),
        ("--draft-tokens 2 --draft-adapter-rank 2", "needs --pretrained-checkpoint"),
        ("--draft-anchors 4", "--draft-anchors needs --draft-tokens"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, corpus, flags, message):
    assert message in refusal(tmp_path, flags, corpus=corpus)


@slow
def test_an_adapter_keeps_its_models_reading_and_a_resume_its_drafts(kinds, one_process, tmp_path):
    flags, data = kinds("adapter")
    message = refusal(tmp_path / "new", f"{flags} --prefix-length none", corpus=data)
    assert "changes none of the model's outputs" in message
    run = shutil.copytree(one_process("adapter"), tmp_path / "copy")
    assert "draft-anchors is 6 there" in refusal(run, f"{flags} --draft-anchors 4", corpus=data)
