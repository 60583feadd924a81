"""Each fast path gives the plain path's run, and what a GPU chooses at start-up."""

import json

import pytest
import torch
from launching import GPUS, PACKED, assert_same_run, numbers, pretrain, records, start, train

from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import find_preset
from megatron_ext.config.run import Run
from megatron_ext.planner.budget import MemoryBudget

slow = pytest.mark.slow
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
compiles = [] if GPUS else [slow]
# One micro-batch size, so that all runs of a shape share their compiled kernels.
COMMON = f"{PACKED} --micro-batch-size 2 --train-iters 4 --num-layers 4 --eval-iters 0"
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
TWO_STACKS = "--architecture encoder-decoder --block-size 1"
INTERLEAVED = "PP 2 CHUNKS 2 --sharding full"
UNCOMPILED = "optimizer weight-gradients"


@pytest.fixture(scope="module")
def plain(tmp_path_factory, corpus):
    runs = {}

    def of(shape):
        if shape not in runs:
            folder = tmp_path_factory.mktemp("plain")
            train(folder, f"{COMMON} {shape} --fast-paths none --sharding none", corpus=corpus)
            runs[shape] = records(folder)
        return runs[shape]

    return of


def compiling_nothing_after_start_up(argv):
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    class Forbid(Callback):
        def on_train_start(self, context):
            torch.compiler.set_stance("fail_on_recompile")

    return main(argv, callbacks=[Forbid()])


@pytest.mark.parametrize(
    ("ranks", "paths", "shape", "layout", "bound"),
    [
        (1, UNCOMPILED, "", "--sharding full", 1e-4),
        (2, UNCOMPILED, "", "--bf16 --sharding optimizer", 2e-2),
        pytest.param(2, UNCOMPILED, "", "--fp16 --sharding full", 2e-3, marks=slow),
        pytest.param(2, "all", "", "--sharding full", 1e-4, marks=compiles),
        pytest.param(4, "all", "", "PP 2 --sharding optimizer", 1e-4, marks=slow),
        pytest.param(2, "all", "", INTERLEAVED, 1e-4, marks=slow),
        pytest.param(4, UNCOMPILED, "", f"{INTERLEAVED} --micro-batch-size 3", 1e-4, marks=slow),
        pytest.param(
            2, "all", "", "--sharding none --recompute-granularity full", 1e-4, marks=slow
        ),
        pytest.param(2, "all", "", "--sharding full --engine deepspeed", 1e-4, marks=slow),
        pytest.param(
            2,
            "all",
            LLAMA,
            "TP 2 --sequence-parallel --recompute-granularity full",
            1e-4,
            marks=compiles,
        ),
        # Its streams have another length in each micro-batch, and must not compile again.
        pytest.param(
            1,
            "all",
            f"{LLAMA} {TWO_STACKS}",
            "--recompute-granularity full",
            1e-4,
            marks=compiles,
            id="encoder-decoder",
        ),
    ],
)
def test_they_give_the_plain_run(plain, tmp_path, corpus, ranks, paths, shape, layout, bound):
    flags = f"{COMMON} {shape} {layout} --fast-paths {paths}"
    job = start(tmp_path, flags, corpus=corpus, ranks=ranks, main=compiling_nothing_after_start_up)
    output = job.wait().check().output
    assert "fast paths optimizer, " in output and "failed its check" not in output, output
    assert ("activation, norm" in output) == (paths == "all")
    assert_same_run(records(tmp_path), plain(shape), bound)


def with_a_wrong_accumulation_and_no_compiler(argv):
    from megatron_ext.ops import linear

    linear.matmul_into = lambda total, a, b, accumulate: total.copy_(a @ b)
    torch.compiler.set_stance("fail_on_recompile")
    return pretrain(argv)


def test_one_that_fails_its_check_is_named_and_left_out(plain, tmp_path, corpus):
    flags = f"{COMMON} --fast-paths all --no-bias-gelu-fusion"
    job = start(tmp_path, flags, corpus=corpus, main=with_a_wrong_accumulation_and_no_compiler)
    output = job.wait().check().output
    for name in ("weight-gradients", "loss", "norm"):
        assert f"warning: the fast path {name} failed its check on rank 0" in output
    assert "fast paths optimizer\n" in output and "activation" not in output
    assert_same_run(records(tmp_path), plain(""))


@pytest.mark.parametrize(
    ("gib", "layout", "keeps_scores", "eval_rows", "expected"),
    [
        (78, Layout(1, 1, 1024), False, 0, 16),
        (139, Layout(1, 1, 1024), False, 0, 32),
        (139, Layout(1, 1, 1024), False, 24, 8),
        (139, Layout(8, 1, 48), False, 0, 6),
        (139, Layout(4, 1, 64, pp=4), False, 0, 4),
        (54, Layout(1, 1, 1024), False, 0, 8),
        (44, Layout(1, 1, 1024), True, 0, 4),
        (8, Layout(1, 1, 1024), False, 0, 1),
    ],
)
def test_the_micro_batch_fits_divides_and_keeps_a_pipeline_full(
    gib, layout, keeps_scores, eval_rows, expected
):
    run = Run(find_preset("gpt3-1.3b").shape(), 1024, layout, "bf16")
    assert MemoryBudget(gib * 2**30).largest_micro_batch(run, keeps_scores, eval_rows) == expected


@needs_a_gpu
@pytest.mark.parametrize("model", ["", TWO_STACKS], ids=["decoder", "encoder-decoder"])
def test_a_gpu_times_its_kernels_and_a_resume_keeps_both_choices(tmp_path, corpus, model):
    precision = "--bf16" if torch.cuda.is_bf16_supported(False) else "--fp16"
    flags = f"""{precision} --seq-length 256 --hidden-size 256 --num-layers 2 --train-iters 4
        --hidden-dropout 0.1 --attention-dropout 0.1 --eval-iters 0 --fast-paths auto {model}"""
    train(tmp_path, f"{flags} --save-interval 2", corpus=corpus)
    whole = numbers(tmp_path)
    train(tmp_path, f"{flags} --ckpt-step 2", corpus=corpus)
    first, second = (
        x["summary"] for x in json.loads((tmp_path / "run.json").read_text())["starts"]
    )
    assert "micro-batches of 12 (chosen for" in first["batch"] and " ms" in first["kernel"]
    assert "as in the checkpoint" in second["batch"] and "as in the checkpoint" in second["kernel"]
    assert numbers(tmp_path) == whole
