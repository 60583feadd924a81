"""Training an encoder-decoder: every layout against one process, and resuming."""

import functools

import pytest
import torch
from launching import assert_same_run, numbers, records, refusal, train, weights

slow = pytest.mark.slow
PACKED = "--reset-attention-mask --reset-position-ids --micro-batch-size 3"
MODELS = {
    # Under PP 3 the stacks meet inside the middle stage, and under PP 2 between the stages.
    "relative": "--position-embedding-type relative --init-method-std 0.1",
    "rotary": """--encoder-num-layers 1 --decoder-num-layers 5 --position-embedding-type rope
        --swiglu --normalization RMSNorm --group-query-attention --num-query-groups 2
        --qk-layernorm --untie-embeddings-and-output-weights""",
    "learned": "--encoder-num-layers 5",
}
FULL = "--recompute-granularity full"


def flags_of(model, more=""):
    return f"--architecture encoder-decoder {PACKED} {MODELS[model]} {more}"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, corpus):
    @functools.cache
    def trained(model):
        folder = tmp_path_factory.mktemp(model)
        plain = "--sharding none --attention-kernel reference --micro-batch-size 12"
        train(folder, flags_of(model, plain), corpus=corpus)
        return folder

    return trained


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        ("relative", 3, f"PP 3 {FULL}"),
        pytest.param("relative", 2, "TP 2 --recompute-granularity selective", marks=slow),
        pytest.param("relative", 2, "--sharding optimizer", marks=slow),
        pytest.param("relative", 8, "TP 2 PP 2 --sequence-parallel --sharding full", marks=slow),
        pytest.param("relative", 2, "--engine deepspeed --sharding full", marks=slow),
        pytest.param("relative", 2, "PP 2 CHUNKS 3 --bf16", marks=slow),
        pytest.param("rotary", 4, f"TP 2 PP 2 --sequence-parallel {FULL}", marks=slow),
        pytest.param("rotary", 2, f"--sharding full --fp16 {FULL}", marks=slow),
        pytest.param("learned", 2, f"TP 2 {FULL} --distribute-saved-activations", marks=slow),
    ],
)
def test_layout_matches_one_process(baseline, tmp_path, corpus, model, ranks, flags):
    train(tmp_path, flags_of(model, flags), corpus=corpus, ranks=ranks)
    bound = 2e-2 if "bf16" in flags else 2e-3 if "fp16" in flags else 1e-4
    assert_same_run(records(tmp_path), records(baseline(model)), bound)
    if bound == 1e-4:
        torch.testing.assert_close(weights(tmp_path), weights(baseline(model)), rtol=0, atol=2e-4)


@slow
@pytest.mark.parametrize("objective", ["pairs", "ul2"])
def test_it_learns_on_the_targets_that_a_decoder_gets(tmp_path, corpus, pairs, objective):
    flags, data = (
        f"--objective {objective} --num-layers 2",
        pairs if objective == "pairs" else corpus,
    )
    decoders = train(tmp_path / "decoder", flags, corpus=data)
    ours = train(tmp_path / "ours", f"{flags} --architecture encoder-decoder", corpus=data)
    assert [line["target_tokens"] for line in ours] == [line["target_tokens"] for line in decoders]
    assert ours[-1]["loss"] < ours[0]["loss"] - 0.2


@slow
def test_a_resume_is_exact_even_with_dropout(tmp_path, corpus):
    flags = flags_of("relative", "--hidden-dropout 0.1 --attention-dropout 0.1 --train-iters 4")
    train(tmp_path / "whole", f"{flags} {FULL}", corpus=corpus)
    train(tmp_path / "parts", f"{flags} {FULL} --exit-interval 2", corpus=corpus)
    train(tmp_path / "parts", f"{flags} {FULL}", corpus=corpus)
    assert numbers(tmp_path / "parts") == numbers(tmp_path / "whole")


@slow
def test_it_resumes_in_another_layout(baseline, tmp_path, corpus):
    train(tmp_path, flags_of("relative", "TP 2 --exit-interval 5"), corpus=corpus, ranks=2)
    uneven = "PP 2 --decoder-first-pipeline-num-layers 4"  # and the shape comes from the checkpoint
    train(tmp_path, f"{PACKED} {uneven}", corpus=corpus, ranks=2)
    assert_same_run(records(tmp_path), records(baseline("relative")))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--block-size 2", "--block-size 2 is not supported with --architecture encoder-decoder"),
        pytest.param("--context-parallel-size 2", "--context-parallel-size 2 is not", marks=slow),
        pytest.param("--attention-kernel triton", "relative position bias", marks=slow),
        pytest.param("--mlp-chunks-for-training 2", "--mlp-chunks-for-training 2", marks=slow),
    ],
)
def test_what_is_left_out_is_refused_by_name(tmp_path, corpus, flags, named):
    ranks = 2 if "context" in flags else 1
    assert named in refusal(tmp_path, flags_of("relative", flags), corpus=corpus, ranks=ranks)
