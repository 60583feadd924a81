"""Same seed, same run: every layout against one process."""

import functools
import itertools

import pytest
import torch
from covering import covering_rows, valid_rows
from gradients import assert_same_gradients
from launching import GROWING_SCALE, PACKED, assert_same_run, records, start, steps, train, weights

slow = pytest.mark.slow
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --qk-layernorm
    --untie-embeddings-and-output-weights"""
ZERO = "--engine deepspeed --micro-batch-size 2"
UNTIED = "--untie-embeddings-and-output-weights"
# The keys' bias has only rounding for a gradient, and Adafactor takes full steps along it.
ADAFACTOR = "--optimizer adafactor --disable-bias-linear"
BOUNDS = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 2e-2}
GRADIENT_BOUNDS = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 0.15}  # for each tensor, over all 8 steps

# Each column's values, with their flags. A new feature adds a column here, its limits to
# `is_valid`, and the columns that it could go wrong with to `RISKY`. Dropout's masks depend on the
# layout, so its table is in test_dropout.py.
COLUMNS = {
    "engine": {"megatron": "", "deepspeed": "--engine deepspeed"},
    "precision": {"fp32": "", "fp16": "--fp16", "bf16": "--bf16"},
    "gradients": {"wide": "", "narrow": ""},  # their flag depends on the precision
    "sharding": {name: f"--sharding {name}" for name in ("none", "optimizer", "full")},
    "dp": {1: "", 2: ""},
    "tp": {1: "", 2: "TP 2"},
    "cp": {1: "", 2: "CP 2"},
    "pp": {1: "", 2: "PP 2"},
    "recompute": {"kept": ""}
    | {name: f"--recompute-granularity {name}" for name in ("selective", "full")},
    "embeddings": {"tied": "", "untied": UNTIED},
    # The switch lies inside the third step, and inside a micro-batch. Five steps have prefixes.
    "optimizer": {"adam": "", "adafactor": ADAFACTOR, "muon": "--optimizer muon --prefix-from 0.3"},
}
MODEL_COLUMNS = ("embeddings", "optimizer")  # these change the result
GRADIENT_FLAGS = {
    ("fp16", "wide"): "--accumulate-allreduce-grads-in-fp32",
    ("bf16", "narrow"): "--grad-reduce-in-bf16",
}
RISKY = [
    ("engine", "gradients", "sharding", "dp"),  # how gradients are summed
    ("engine", "precision", "sharding"),  # master weights and loss scaling
    ("engine", "sharding", "tp"),  # which parameters count once in the norm
    ("sharding", "pp", "embeddings"),  # a weight that two stages hold
    ("sharding", "pp", "dp"),  # the mesh of the shards
    ("sharding", "cp", "dp"),  # state is sharded over both
    ("optimizer", "sharding", "precision"),  # where the gradients that it reads lie
    ("optimizer", "sharding", "tp"),  # which shards count in its sums
    ("optimizer", "sharding", "pp"),
]


def is_valid(row):
    if (row["precision"], row["gradients"]) == ("fp32", "narrow"):
        return False
    has_gradient_flag = (row["precision"], row["gradients"]) in GRADIENT_FLAGS
    needs_megatron = row["pp"] * row["cp"] > 1 or row["optimizer"] != "adam" or has_gradient_flag
    return (row["engine"] == "megatron" or not needs_megatron) and world_size(row) <= 8


def world_size(row):
    return row["dp"] * row["tp"] * row["cp"] * row["pp"]


def case(row):
    name = "-".join(f"{k}{v}" if isinstance(v, int) else v for k, v in row.items())
    is_quick = (row["sharding"], row["dp"]) == ("full", 2) and world_size(row) == 2
    return pytest.param(row, id=name, marks=() if is_quick else slow)


TABLE = covering_rows(COLUMNS, is_valid, RISKY, cost=lambda row: 6 + world_size(row))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, corpus):
    """Gives the folder of a plain fp32 process that trained the model with these flags."""

    @functools.cache
    def trained(model):
        folder = tmp_path_factory.mktemp("one")
        plain = "--sharding none --attention-kernel reference"
        train(folder, f"{PACKED} {plain} {model}", corpus=corpus)
        return folder

    return trained


@pytest.fixture(scope="module")
def one_process(baseline):
    return records(baseline(""))


def test_the_table_covers_every_pair_and_risky_group_in_few_rows():
    everything = valid_rows(COLUMNS, is_valid)
    for group in [*itertools.combinations(COLUMNS, 2), *RISKY]:
        found, possible = (
            {tuple(row[name] for name in group) for row in rows} for rows in (TABLE, everything)
        )
        assert found == possible, group
    assert all(map(is_valid, TABLE)) and len(TABLE) < len(everything) / 20


@pytest.mark.parametrize("row", [case(row) for row in TABLE])
def test_each_row_of_the_table_matches_one_process(baseline, tmp_path, corpus, row):
    flags = [COLUMNS[name][value] for name, value in row.items()]
    flags.append(GRADIENT_FLAGS.get((row["precision"], row["gradients"]), ""))
    several_micro_batches = f"{PACKED} --micro-batch-size 3"
    train(tmp_path, " ".join([several_micro_batches, *flags]), corpus=corpus, ranks=world_size(row))
    expected = baseline(" ".join(COLUMNS[name][row[name]] for name in MODEL_COLUMNS).strip())
    assert_same_run(records(tmp_path), records(expected), BOUNDS[row["precision"]])
    assert_same_gradients(tmp_path, expected, GRADIENT_BOUNDS[row["precision"]])
    if row["precision"] == "fp32":
        torch.testing.assert_close(weights(tmp_path), weights(expected), rtol=0, atol=2e-4)


def test_the_baseline_learns_and_has_unequal_prefixes(one_process):
    lines = [line for line in one_process if "loss" in line]
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.2
    assert len({line["target_tokens"] for line in lines}) > 4


# What the table's sizes of two cannot show. The 175B jobs' layouts run in fp16 in tests/simulation.
QUICK = [
    (1, "--micro-batch-size 1"),
    (1, "--fp16 --sharding full"),
    (3, "--sharding full"),
    (2, "TP 2 --sequence-parallel --recompute-granularity full"),
    (3, "PP 3 CHUNKS 2"),
]
OTHERS = [
    (1, "--bf16 --sharding full --grad-reduce-in-bf16"),
    (1, "--sharding full --megatron-fsdp-grad-comm-dtype bf16"),
    (2, "PP 2 CHUNKS 3"),
    (2, "PP 2 --decoder-first-pipeline-num-layers 2"),
    (3, "--sharding optimizer"),
    (3, "PP 3 --recompute-granularity full"),
    (3, f"{ZERO} --sharding none"),
    (3, f"{ZERO} --sharding optimizer"),
    (3, f"{ZERO} --sharding full --recompute-granularity full"),
    (4, f"{ZERO} --sharding none TP 2 {GROWING_SCALE}"),
    (4, "--fp16 TP 2 --sequence-parallel"),
    (4, "TP 4"),  # the last rank holds only the vocabulary's padding
    (6, "PP 3 CHUNKS 2 --sharding full --attention-kernel tiled"),
    (6, "TP 2 PP 3 --recompute-granularity selective --attention-kernel reference"),
    (
        8,
        "TP 2 PP 2 --recompute-granularity selective --attention-kernel tiled",
    ),
    (8, "TP 2 PP 2 --sharding full --sequence-parallel --recompute-granularity selective"),
]


@pytest.mark.parametrize(("ranks", "flags"), QUICK + [pytest.param(*x, marks=slow) for x in OTHERS])
def test_layout_matches_one_process(baseline, one_process, tmp_path, corpus, ranks, flags):
    train(tmp_path, f"{PACKED} {flags}", corpus=corpus, ranks=ranks)
    precision = next((name for name in BOUNDS if f"--{name}" in flags.split()), "fp32")
    assert_same_run(records(tmp_path), one_process, BOUNDS[precision])
    assert_same_gradients(tmp_path, baseline(""), GRADIENT_BOUNDS[precision])
    if precision == "fp32":
        torch.testing.assert_close(weights(tmp_path), weights(baseline("")), rtol=0, atol=2e-4)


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
