"""The trainer takes its GPU branches on the simulated GPU, and computes what it does on the CPU."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from covering import covering_rows
from gradients import assert_same_gradients
from launching import PACKED, assert_same_run, records, steps, train
from simulating import pretrain_on, seen, start_on, train_on

slow = pytest.mark.slow
# Three micro-batches on each of two data-parallel ranks, and a validation.
BRIEF = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 32
    --global-batch-size 6 --micro-batch-size 1 --train-iters 2 --eval-iters 1 --split 90,10,0
    --lr 1e-4 --prefix-from 0"""
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
LAYOUTS = {  # each with its number of ranks
    "one": (1, ""),
    "dp": (2, "--sharding optimizer"),
    "sharded": (2, "--sharding full --recompute-granularity full"),
    "tp": (2, "TP 2 --sequence-parallel --recompute-granularity selective"),
    "pp": (2, "PP 2"),
    "cp": (2, "CP 2"),
    "deepspeed": (2, "--engine deepspeed --sharding full"),
}
COLUMNS = {
    "gpu": {"V100": "", "H100": ""},
    "layout": {name: flags for name, (_, flags) in LAYOUTS.items()},
    "precision": {"fp32": "", "half": ""},
    "model": {"gpt": "", "llama": LLAMA, "t5": "--architecture encoder-decoder"},
    "objective": {"prefix": f"{PACKED} --prefix-from 0.3", "pairs": "", "ul2": "--objective ul2"},
    "optimizer": {
        "adam": "",
        "sgd": "--optimizer sgd --sharding none",
        "adafactor": "--optimizer adafactor --adafactor-beta1 0.9 --disable-bias-linear",
        "muon": "--optimizer muon",
    },
}
HALF = {"V100": "--fp16", "H100": "--bf16"}
STOPS = ("--exit-interval 1", "")  # the second launch resumes
OF_THE_RESULT = ("model", "objective", "optimizer")
# Of the losses and norms, and of each tensor's gradient.
BOUNDS = {"": (1e-4, 1e-4), "--fp16": (2e-3, 1e-2), "--bf16": (2e-2, 8e-2)}
# A V100 takes `softmax` for rows this short, and an H100 does so in fp32.
KERNEL = {("V100", "half"): "tiled", ("H100", "half"): "triton"}


def is_valid(row):
    if row["layout"] == "deepspeed" and row["optimizer"] != "adam":
        return False
    if row["optimizer"] == "sgd" and row["layout"] in ("dp", "sharded"):
        return False
    return not (row["model"] == "t5" and row["layout"] == "cp")


def cost(row):
    return 2 if KERNEL.get((row["gpu"], row["precision"])) == "triton" else 1


TABLE = covering_rows(COLUMNS, is_valid, [("gpu", "precision", "model")], cost)


def flags_of(row, columns):
    flags = " ".join(COLUMNS[name][row[name]] for name in columns)
    return flags.replace("--block-size 2", "") if row["model"] == "t5" else flags


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    """Gives the folder of a plain fp32 process on the CPU."""

    @functools.cache
    def trained(flags, data):
        folder = tmp_path_factory.mktemp("cpu")
        plain = "--sharding none --attention-kernel reference"
        train(folder, f"{flags} {plain}", corpus=data, base=BRIEF, on_gpu=False)
        return folder

    return trained


def assert_a_tuned_step(run_dir, output, exchanges_shapes=False):
    """An encoder-decoder's stages exchange their shapes, which the host must wait to read."""
    assert "failed its check" not in output, output
    for rank in seen(run_dir):
        assert not rank["late_communicators"]
        waits = {line for step in rank["waits"] for line in step if "p2p_comm" in line}
        assert len(waits) == 0 or (exchanges_shapes and len(waits) <= 4), waits
        assert any(name.startswith("compiled") for name in rank["operators"])


@slow
@pytest.mark.parametrize("row", TABLE, ids=lambda row: "-".join(row.values()))
def test_each_row_matches_the_cpu_across_a_resume(on_the_cpu, tmp_path, corpus, pairs, row):
    data = pairs if row["objective"] == "pairs" else corpus
    precision = HALF[row["gpu"]] if row["precision"] == "half" else ""
    kernel = KERNEL.get((row["gpu"], row["precision"]), "softmax")
    flags = f"{flags_of(row, COLUMNS)} {precision}"
    if kernel == "tiled":
        flags += " --attention-kernel tiled"
    if row["layout"] in ("one", "sharded"):
        flags += " --async-save"
    options = {"corpus": data, "base": BRIEF, "ranks": LAYOUTS[row["layout"]][0]}
    for stop in STOPS:
        output = train_on(row["gpu"], tmp_path, f"{flags} {stop}", **options)
        assert f"kernel     {kernel}" in output
        assert_a_tuned_step(tmp_path, output, exchanges_shapes=row["model"] == "t5")
    expected = on_the_cpu(flags_of(row, OF_THE_RESULT), data)
    assert_same_run(records(tmp_path), records(expected), BOUNDS[precision][0])
    assert_same_gradients(tmp_path, expected, BOUNDS[precision][1])


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(8, "TP 2 PP 2 --sequence-parallel --sharding full", marks=slow),
        pytest.param(3, "PP 3 CHUNKS 2 --sharding optimizer", marks=slow),
        pytest.param(2, "TP 2 --sequence-parallel --sharding full", marks=slow),
        pytest.param(8, "TP 2 PP 2 --sequence-parallel --optimizer muon", marks=slow),
    ],
)
def test_the_175b_jobs_layouts_match_the_cpu(on_the_cpu, tmp_path, corpus, ranks, layout):
    model = f"{PACKED} --num-layers 6 --prefix-from 0.3" + " --optimizer muon" * ("muon" in layout)
    flags = f"{model} {layout} --fp16 --recompute-granularity full --attention-kernel tiled"
    output = train_on("V100", tmp_path, flags, corpus=corpus, base=BRIEF, ranks=ranks)
    assert_a_tuned_step(tmp_path, output)
    assert_same_run(records(tmp_path), records(on_the_cpu(model, corpus)), BOUNDS["--fp16"][0])
    assert_same_gradients(tmp_path, on_the_cpu(model, corpus), BOUNDS["--fp16"][1])


@slow
@pytest.mark.parametrize(("gpu", "layout"), [("V100", "TP 2 --sequence-parallel"), ("H100", "")])
def test_dropout_survives_recomputation_and_a_resume(tmp_path, corpus, gpu, layout):
    """The GPU has a random generator of its own, which a CPU run cannot tell from the host's."""
    flags = f"--fp16 {layout} --global-batch-size 2 --hidden-dropout 0.1 --attention-dropout 0.1"
    run = functools.partial(train_on, gpu, corpus=corpus, base=BRIEF, ranks=2 if layout else 1)
    run(tmp_path / "whole", flags)
    for stop in STOPS:
        run(tmp_path / "parts", f"{flags} --recompute-granularity full {stop}")
    losses = [[x["loss"] for x in steps(tmp_path / name)] for name in ("parts", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_same_gradients(tmp_path / "parts", tmp_path / "whole", 2e-3)


@pytest.mark.parametrize(
    ("gpu", "flags"),
    [
        ("V100", "--fp16 --attention-kernel tiled"),
        pytest.param("V100", "--fp16 --attention-kernel softmax", marks=slow),
        pytest.param("H100", "--bf16 --num-layers 1", marks=slow),
    ],
)
def test_no_micro_batch_waits_for_the_device(tmp_path, corpus, gpu, flags):
    """Each wait of a step happens once, though the step has six micro-batches."""
    train_on(gpu, tmp_path, f"{PACKED} {flags}", corpus=corpus, base=BRIEF)
    waits = seen(tmp_path)[0]["waits"][-1]
    assert set(waits.values()) == {1} and len(waits) <= 13, waits


def with_a_planted_fault(argv):
    """Make one mistake in the activation, of a kind that no run on the CPU notices."""
    from megatron_ext.ops import fusions

    activate, fault = fusions.activate, argv.pop(argv.index("--gpu") - 1)
    mistake = {
        "devices": lambda x: x + torch.zeros(x.shape),
        "nccl": lambda x: dist.all_reduce(torch.zeros(1)),
        "numpy": lambda x: x.detach().numpy(),
    }[fault]

    def faulty(x, *rest):
        mistake(x)
        return activate(x, *rest)

    for module in list(sys.modules.values()):
        if module.__name__.startswith("megatron_ext") and vars(module).get("activate") is activate:
            module.activate = faulty
    return pretrain_on(argv)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("devices", "got tensors on two devices"),
        ("nccl", "got a host tensor in an NCCL group"),
        ("numpy", "numpy() cannot convert"),
    ],
)
def test_a_planted_fault_fails_the_run(tmp_path, corpus, fault, message):
    job = start_on("V100", tmp_path, fault, main=with_a_planted_fault, corpus=corpus, base=BRIEF)
    result = job.wait()
    assert result.statuses == [1] and message in result.output, result.output
