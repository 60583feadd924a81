"""The benchmarks run, and their contenders agree. No test looks at a time."""

import json

import pytest
import torch
from launching import Job

from megatron_ext import cli
from megatron_ext.bench import attention, timing
from megatron_ext.bench.memory import peak_bytes
from megatron_ext.cli import bench_tables


def test_attention(capfd, monkeypatch):
    monkeypatch.setattr(attention, "MEMORY_LENGTHS", (64,))
    assert (
        cli.main(["bench", "attention", "--shape", "2", "2", "96", "16", "--rounds", "1", "--json"])
        == 0
    )
    rows = json.loads(capfd.readouterr().out)["rows"]
    assert len(rows) == 4 and {"sdpa", "megatron"} <= rows[0]["speedups"].keys()


@pytest.mark.parametrize(("prefix", "rivals"), [("uniform", 2), ("none", 1)])
def test_step(capfd, prefix, rivals):
    assert (
        cli.main(
            [
                "bench",
                "step",
                "--preset=tiny",
                "--seq-length=512",
                "--rounds=1",
                "--only=passes",
                f"--prefix-length={prefix}",
                "--json",
            ]
        )
        == 0
    )
    figures = json.loads(capfd.readouterr().out)
    assert len(figures["speedups"]) == rivals
    assert figures["peak_mib"]["ours"] < figures["peak_mib"]["megatron"]


@pytest.mark.slow
def test_the_short_layer_dispatches_fewer_operators(capfd):
    assert cli.main(["bench", "layer", "--rounds=1", "--json"]) == 0
    figures = json.loads(capfd.readouterr().out)
    stock, short, *_ = figures["rows"]
    assert 0 < short["operators"] < stock["operators"]
    rows = figures["simulated_gpus"]
    assert all(0 < row["operators"] < row["plain_operators"] for row in rows)
    counts = {(row["gpu"], row["model"], row["mask"]): row["operators"] for row in rows}
    assert len(counts) == 8 and max(counts.values()) <= 60
    assert "V100  tiled   Llama  blocks" in bench_tables.layer(figures)


def bench(*arguments):
    return cli.main(["bench", *arguments])


@pytest.mark.slow
def test_step_under_deepspeed():
    job = Job(
        bench,
        "step",
        "--preset=tiny",
        "--rounds=1",
        "--engine=deepspeed",
        "--only=passes",
        "--json",
    )
    assert '"engine": "deepspeed"' in job.wait().check().output


@pytest.mark.slow
def test_the_whole_step_runs_the_trainer_to_its_end_and_saves_nothing(capfd):
    assert bench("step", "--preset=tiny", "--rounds=1", "--only=whole-step", "--json") == 0
    output, log = capfd.readouterr()
    assert json.loads(output)["whole_step"]["tokens_per_second"].keys() == {"ours", "compiled"}
    assert "step 2/2" in log and "saved" not in log


def test_a_wrong_contender_is_not_timed():
    contenders = {"megatron": lambda: [torch.ones(3)], "ours": lambda: [torch.ones(3) * 1.01]}
    with pytest.raises(RuntimeError, match="ours disagrees"):
        timing.require_agreement(contenders, 1e-3)


def test_peak_memory_counts_what_is_alive_at_once():
    existing = torch.ones(1000)

    def work():
        for _ in range(3):
            (existing.view(10, 100).mul_(2) + 1).cumsum(0)

    assert peak_bytes(work, torch.device("cpu")) == 8000
