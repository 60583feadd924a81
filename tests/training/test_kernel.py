import os
from dataclasses import replace

import pytest
from launching import pretrain, refusal, start, train


def with_a_wrong_softmax_on_rank_one(argv):
    from megatron_ext.ops import unfused

    if os.environ["RANK"] == "1":
        unfused.fused_softmax = lambda scores, spans, scale: scores.softmax(-1)
    return pretrain(argv)


def test_auto_moves_on_for_all_ranks_and_says_so(tmp_path, corpus):
    job = start(
        tmp_path, "--train-iters 1", corpus=corpus, ranks=2, main=with_a_wrong_softmax_on_rank_one
    )
    output = job.wait().check().output
    assert "warning: the softmax kernel failed its check on rank 1" in output
    assert "kernel     tiled" in output


def test_a_named_kernel_that_is_wrong_stops_the_run(tmp_path, corpus):
    options = {"corpus": corpus, "ranks": 2, "main": with_a_wrong_softmax_on_rank_one}
    assert "failed its check on rank 1" in refusal(
        tmp_path, "--attention-kernel softmax", **options
    )


def with_a_softmax_that_ignores_dropout(argv):
    from megatron_ext.ops.kernels import KERNELS

    sound = KERNELS["softmax"]
    KERNELS["softmax"] = replace(sound, run=lambda *arguments: sound.run(*arguments[:5], 0.0))
    return pretrain(argv)


def test_a_kernel_is_checked_with_the_dropout_of_the_run(tmp_path, corpus):
    flags = "--attention-kernel softmax --attention-dropout 0.25"
    said = refusal(tmp_path, flags, corpus=corpus, main=with_a_softmax_that_ignores_dropout)
    assert "with dropout 0.25, it drops 0 of the attention weights" in said


def test_flex_is_refused_on_a_cpu(tmp_path, corpus):
    assert "no backward pass on a CPU" in refusal(
        tmp_path, "--attention-kernel flex", corpus=corpus, on_gpu=False
    )


def test_a_step_of_16384_tokens_runs_and_counts_only_the_work_done(tmp_path):
    base = """--mock-data --vocab-size 64 --num-layers 1 --hidden-size 16 --num-attention-heads 2
        --seq-length 16384 --global-batch-size 1 --train-iters 1 --eval-iters 0"""
    (line,) = train(tmp_path, "--prefix-length 4096", base=base)
    targets, pairs = 16384 - 4095, 4096**2 + sum(range(4097, 16385))
    flops = 6 * (16384 * 12 * 16**2 + 2 * pairs * 16 + targets * 64 * 16)
    assert line["target_tokens"] == targets
    assert line["tflops_per_rank"] * 1e12 * 16384 / line["tokens_per_second"] == pytest.approx(
        flops
    )
    assert line["peak_memory_gib"] < 2  # the scores of its two heads would take that alone
