"""Same seed, same run: every layout against one process."""

import pytest
from launching import PACKED, assert_same_run, records, start, steps, train

from megatron_ext.ops.kernels import KERNELS

slow = pytest.mark.slow
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --qk-layernorm
    --untie-embeddings-and-output-weights"""


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("one")
    train(folder, f"{PACKED} --sharding none --attention-kernel reference", corpus=corpus)
    return records(folder)


def test_the_baseline_learns_and_has_unequal_prefixes(one_process):
    lines = [line for line in one_process if "loss" in line]
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.2
    assert len({line["target_tokens"] for line in lines}) > 4


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--micro-batch-size 1"),
        (2, "--sharding optimizer --micro-batch-size 2"),
        (3, "--sharding full"),
        (2, "TP 2 --sequence-parallel --recompute-granularity full"),
        (3, "PP 3 CHUNKS 2"),
        pytest.param(1, "--micro-batch-size 4 --sharding full", marks=slow),
        pytest.param(2, "--sharding none", marks=slow),
        pytest.param(3, "--sharding optimizer", marks=slow),
        pytest.param(2, "--sharding full --recompute-granularity full", marks=slow),
        pytest.param(2, "TP 2 --recompute-granularity selective", marks=slow),
        pytest.param(3, "PP 3 --recompute-granularity full", marks=slow),
        pytest.param(2, "PP 2 CHUNKS 3", marks=slow),
        pytest.param(2, "PP 2 --decoder-first-pipeline-num-layers 2", marks=slow),
        pytest.param(4, "TP 2 --sharding full --sequence-parallel", marks=slow),
        pytest.param(4, "TP 4", marks=slow),  # the last rank holds only the vocabulary's padding
        pytest.param(6, "PP 3 CHUNKS 2 --sharding full", marks=slow),
        pytest.param(8, "TP 2 PP 2 --sharding optimizer", marks=slow),
        pytest.param(8, "TP 2 PP 2 --sharding full", marks=slow),
    ],
)
def test_layout_matches_one_process(one_process, tmp_path, corpus, ranks, flags):
    train(tmp_path, f"{PACKED} {flags}", corpus=corpus, ranks=ranks)
    assert_same_run(records(tmp_path), one_process)


@slow
@pytest.mark.parametrize("kernel", sorted(KERNELS.keys() - {"flex", "triton"}))  # on any device
def test_each_kernel_matches_across_stages(one_process, tmp_path, corpus, kernel):
    flags = f"TP 2 PP 3 --recompute-granularity selective --attention-kernel {kernel}"
    train(tmp_path, f"{PACKED} {flags}", corpus=corpus, ranks=6)
    assert_same_run(records(tmp_path), one_process)


@slow
@pytest.mark.parametrize("flags", ["TP 2 --sequence-parallel", "PP 2 --sharding full"])
def test_a_llama_shape_matches_one_process(tmp_path, corpus, flags):
    train(tmp_path / "one", f"{PACKED} {LLAMA}", corpus=corpus)
    train(tmp_path / "many", f"{PACKED} {LLAMA} {flags}", corpus=corpus, ranks=4)
    assert_same_run(records(tmp_path / "many"), records(tmp_path / "one"))


def test_the_comparison_notices_another_mask(one_process, tmp_path, corpus):
    train(tmp_path, "--reset-position-ids --block-size 2", corpus=corpus)
    with pytest.raises(AssertionError, match="loss"):
        assert_same_run(records(tmp_path), one_process)


@pytest.mark.parametrize(
    ("ranks", "flags", "bound"),
    [
        (2, "--fp16 --sharding full", 2e-3),
        (1, "--bf16", 2e-2),
        pytest.param(2, "--fp16 --sharding none", 2e-3, marks=slow),
        pytest.param(4, "--fp16 TP 2 --sequence-parallel", 2e-3, marks=slow),
        pytest.param(6, "--fp16 PP 3 CHUNKS 2", 2e-3, marks=slow),
        pytest.param(8, "--fp16 TP 2 PP 2 --sharding full --sequence-parallel", 2e-3, marks=slow),
        pytest.param(4, "--bf16 PP 2 --sharding full", 2e-2, marks=slow),
    ],
)
def test_half_precision_tracks_fp32(one_process, tmp_path, corpus, ranks, flags, bound):
    train(tmp_path, f"{PACKED} {flags}", corpus=corpus, ranks=ranks)
    assert_same_run(records(tmp_path), one_process, bound)


@pytest.mark.parametrize(
    ("flags", "placement", "warns"),
    [
        ("TP 2", "2 nodes, TP inside a node, DP across nodes", False),
        pytest.param("TP 4", "2 nodes, TP across nodes", True, marks=slow),
        pytest.param("TP 2 PP 2", "2 nodes, TP inside a node, PP across nodes", False, marks=slow),
    ],
)
def test_the_summary_shows_the_placement(tmp_path, corpus, flags, placement, warns):
    job = start(tmp_path, f"{flags} --train-iters 1", corpus=corpus, ranks=4, nodes=2)
    output = job.wait().check().output
    assert placement in output
    assert ("warning: tensor parallelism crosses nodes" in output) == warns
    assert len(steps(tmp_path)) == 1
