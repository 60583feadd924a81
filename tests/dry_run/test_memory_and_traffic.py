"""A dry run's figures against real numbers on the simulated GPU, and against a real H200."""

import numpy as np
import pytest
from dry_running import dry, problems
from hypothesis import given, settings
from hypothesis import strategies as st
from simulating import seen, train_on

from megatron_ext.dry_run.samples import most_scored

slow = pytest.mark.slow
GIB = 2**30
# With a fixed prefix, every micro-batch is the fullest.
MODEL = """--mock-data --vocab-size 1024 --num-layers 4 --hidden-size 128 --num-attention-heads 4
    --seq-length 64 --micro-batch-size 2 --global-batch-size 16 --prefix-length 8 --train-iters 3
    --eval-iters 1 --num-workers 0"""
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
TILED = "--fp16 --attention-kernel tiled"


@pytest.mark.parametrize(
    ("tp", "cp", "pp", "dp", "flags"),
    [
        (1, 1, 2, 1, "--fp16"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (1, 1, 1, 1, "--fast-paths none --hidden-dropout 0.1 --attention-dropout 0.1"),
                (1, 1, 1, 1, "--fp16 --architecture encoder-decoder --prefix-length 32"),
                (1, 1, 1, 2, "--fp16 --sharding optimizer --optimizer adafactor"),
                (
                    1,
                    1,
                    1,
                    2,
                    f"{TILED} --num-layers 3 --sharding full --recompute-granularity full",
                ),
                (2, 1, 1, 1, f"--fp16 --sequence-parallel --sharding none {LLAMA}"),
                (1, 2, 1, 1, f"{TILED} --sharding full --num-layers 2 {LLAMA}"),
                (1, 1, 2, 1, "--fp16 CHUNKS 2 --recompute-granularity selective"),
                (1, 1, 4, 1, "--fp16 --sharding none --optimizer sgd"),
                (2, 1, 1, 1, "--fp16 --optimizer muon --prefix-from 0.5 --micro-batch-size 1"),
            ]
        ),
    ],
)
def test_a_hollow_rank_allocates_and_sends_what_a_real_one_does(tmp_path, tp, cp, pp, dp, flags):
    flags, ranks = f"{MODEL} TP {tp} CP {cp} PP {pp} {flags}", tp * cp * pp * dp
    train_on("V100", tmp_path, flags, base="", ranks=ranks)
    figures = dry(f"{flags} --run-dir {tmp_path / 'dry'}", "v100-32gb-x4", per_node=ranks)
    assert not problems(figures) and not (tmp_path / "dry").exists()
    assert [stage["stage"] for stage in figures["stages"]] == sorted({0, min(1, pp - 1), pp - 1})
    real = seen(tmp_path)
    fullest = max(rank["peak_bytes"] for rank in real)
    # A known miss, which docs/planning.md states. Adafactor's scratch fits a rank's largest piece
    # of a matrix: the embedding's 1,024 rows on the second rank, and the MLP's 512 on the first.
    missed = (1024 - 512) * 128 * 4 if "adafactor" in flags else 0
    assert figures["peak_gib"] * GIB == pytest.approx(fullest - missed, rel=0.02)
    for stage in figures["stages"]:
        rank = real[tp * (cp * (stage["stage"] + 1) - 1)]
        assert stage["peak_gib"] * GIB == pytest.approx(rank["peak_bytes"], rel=0.02)
        assert sum(stage["parts_gib"].values()) == pytest.approx(stage["peak_gib"])
        assert {"step", "update", "validation", "save"} <= stage["phases_gib"].keys()
        assert not stage["sent_bytes"]["between_nodes"]
        sent = sum(stage["sent_bytes"]["inside_node"].values())
        # Adafactor sums the statistics of each tensor that several ranks hold. Alone, a rank
        # does not learn of those that only its peers hold, which shows in a model this narrow.
        assert sent == pytest.approx(rank["sent_bytes"], rel=0.02)


@slow
@pytest.mark.parametrize(
    ("preset", "micro", "rows", "gib"),
    [
        ("gpt3-1.3b", 1, 32, 27.0),
        ("gpt3-1.3b", 8, 32, 32.0),
        ("gpt3-125m", 4, 128, 3.6),
        ("gpt3-125m", 32, 128, 11.2),
    ],
)
def test_the_peaks_measured_on_an_h200(preset, micro, rows, gib):
    """Those runs took three steps with prefixes, no fast paths and a kernel without scores."""
    flags = f"""--preset {preset} --micro-batch-size {micro} --global-batch-size {rows} --bf16
        --mock-data --train-iters 3 --fast-paths none --attention-kernel triton --prefix-from 0"""
    assert dry(flags, "h200-141gb-x8")["peak_gib"] == pytest.approx(gib, rel=0.1)


@slow
def test_the_parts_and_the_traffic_between_nodes_are_those_of_the_formulas():
    flags = "--preset gpt3-125m --mock-data --bf16 --micro-batch-size 1"
    figures = dry(f"{flags} --train-iters 3 --attention-kernel triton", nodes=2, per_node=2)
    (stage,), weights = figures["stages"], 12 * 12 * 768**2 + (50304 + 1024) * 768
    parts = {"weights": 2, "gradients": 4, "optimizer": 12 / 4}
    for use, size in parts.items():
        assert stage["parts_gib"][use] * GIB == pytest.approx(size * weights, rel=0.01), use
    sent = stage["sent_bytes"]["between_nodes"]
    assert sent["reduce-scatter"] == pytest.approx(4 * weights * 3 / 4, rel=0.01)
    assert sent["all-gather"] == pytest.approx(2 * weights * 3 / 4, rel=0.01)
    assert figures["scored_share"] > 0.95 and stage["parts_gib"]["logits"] > 0
    assert stage["planner_gib"] == pytest.approx(stage["peak_gib"], rel=0.1)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(rows=st.integers(1, 32), seed=st.integers(0, 99))
def test_the_chosen_micro_batch_is_as_full_as_a_long_runs_fullest(rows, seed):
    run = np.random.default_rng(seed).integers(1, 1025, (20_000, rows))
    scanned, fullest = run[:256], run.sum(1).max()
    assert scanned.ravel()[most_scored(scanned, 256)].sum() == scanned.sum(1).max()
    chosen = most_scored(scanned, len(run))
    assert len(set(chosen)) == rows
    assert 0.95 * fullest <= scanned.ravel()[chosen].sum() <= 1.15 * fullest
