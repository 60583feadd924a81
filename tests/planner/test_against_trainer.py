"""Plans, carried out by the real trainer on CPU ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from launching import ON_CPU, free_port, steps

from megatron_ext.config.presets import PRESETS
from megatron_ext.planner import Question, search
from megatron_ext.planner.hardware import GIB, Cluster, find_gpu, find_network

pytestmark = pytest.mark.long
LLAMA = {**PRESETS["llama3-8b"].options, "ffn_hidden_size": 0, "num_query_groups": 2}
TWO_STACKS = {"architecture": "encoder-decoder"}
# Weights and optimizer state take most of the memory in the first, and activations in the others.
WIDE = {"width": 768, "length": 32, "rows": 2}
LONG = {"width": 128, "length": 512, "rows": 8}
SCORES = {"width": 64, "length": 512, "rows": 6, "attention_kernel": "softmax"}
CASES = {
    "one process": WIDE,
    "DP 2, sharded optimizer": WIDE | {"ranks": 2, "sharding": "optimizer"},
    "DP 2, full sharding": WIDE | {"ranks": 2, "sharding": "full", "recompute": "full"},
    "TP 2": WIDE | {"ranks": 2, "sharding": "optimizer", "tp": 2},
    "PP 2": WIDE | {"ranks": 2, "sharding": "optimizer", "pp": 2},
    "fp16": WIDE | {"dtype": "fp16", "length": 4},
    "fp16, summed in fp32": WIDE | {"dtype": "fp16", "length": 4, "fp32_gradients": True},
    "Adafactor": WIDE | {"optimizer": "adafactor"},
    "Adafactor with momentum, DP 2": WIDE
    | {"optimizer": "adafactor", "adafactor_beta1": 0.9, "ranks": 2, "sharding": "optimizer"},
    "kept scores": SCORES,
    "Llama's layers": LONG | {"sizes": LLAMA},
    "CP 2": LONG | {"sizes": LLAMA, "ranks": 2, "cp": 2},
    "CP 2, scores in bands": SCORES | {"length": 1024, "rows": 4, "ranks": 2, "cp": 2},
    "encoder-decoder": LONG | {"sizes": TWO_STACKS},
    "encoder-decoder, kept scores": SCORES | {"sizes": TWO_STACKS},
    "encoder-decoder, PP 2": WIDE | {"sizes": TWO_STACKS, "ranks": 2, "pp": 2},
}
# glibc reads its threshold at start-up, so these ranks need a fork server of their own.
MEASURE = """
import json, shutil, sys
from launching import train
for folder, ranks, flags in json.load(sys.stdin):
    train(folder, flags, corpus=sys.argv[1], ranks=ranks, base="")
    shutil.rmtree(f"{folder}/checkpoints")
"""


def planned(width, length, rows, ranks=1, sizes=(), **fixed):
    cluster = Cluster("here", find_gpu("CPU"), 16, ranks, find_network("infiniband", 10))
    sizes = {"num_layers": 8, "hidden_size": width, "vocab_size": 384, **dict(sizes)}
    fixed = {
        "tp": 1,
        "cp": 1,
        "pp": 1,
        "chunks": 1,
        "sharding": "none",
        "recompute": "none",
    } | fixed
    fixed |= {"micro_batch_size": rows, "global_batch_size": rows * ranks // fixed["cp"]}
    return search(Question(cluster, "tiny", sizes=sizes, seq_length=length, **fixed), 1)[0]


def test_predicted_memory_is_the_measured(tmp_path, corpus):
    """Each case, less a tiny one in the same layout, which holds Python and torch."""
    plans, baselines = {}, {}
    for name, case in CASES.items():
        split = {key: case[key] for key in ("ranks", "sharding", "tp", "cp", "pp") if key in case}
        baselines[name] = " ".join(["tiny", *(f"{key}={value}" for key, value in split.items())])
        plans |= {name: planned(**case), baselines[name]: planned(32, 16, 1, **split)}
    short = "--train-iters 2 --eval-iters 0 --split 100,0,0 --no-save-optim"
    runs = [
        (str(tmp_path / key), plan.job.layout.world_size, " ".join([*plan.flags, short]))
        for key, plan in plans.items()
    ]
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", MEASURE, corpus]
    subprocess.run(
        command, input=json.dumps(runs), text=True, env=os.environ | environment, check=True
    )
    predicted, measured = {}, {}
    for name in CASES:
        small, large = (plans[key].memory.allocated / GIB for key in (baselines[name], name))
        predicted[name] = large - small
        small, large = (steps(tmp_path / key)[-1] for key in (baselines[name], name))
        measured[name] = large["peak_memory_gib"] - small["peak_memory_gib"]
        print(f"{name}: {predicted[name]:.3f} GiB predicted, {measured[name]:.3f} measured")
    assert predicted == pytest.approx(measured, rel=0.15)


def test_the_rehearsal_runs_as_printed(plan, tmp_path):
    command = plan("search --nodes 64")["rehearsal"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | ON_CPU | {"PATH": path, "PET_MASTER_PORT": str(free_port())}
    result = subprocess.run(
        command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert [line["step"] for line in steps(folder)] == [1, 2, 3, 4]
    assert "TP 2 x PP 2 x DP 2" in result.stdout
