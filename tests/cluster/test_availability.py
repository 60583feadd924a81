import json
from pathlib import Path

import pytest
from launching import wait_until

from megatron_ext import cli
from megatron_ext.bench.cluster.availability import gpu_count, node_kind
from megatron_ext.cli import bench_tables

SBATCH = Path(__file__).parents[2] / "examples/slurm/bench-availability.sbatch"
COMMAND = ["sagpt", "bench", "availability"]


@pytest.mark.parametrize(
    ("kind", "states"),
    [
        ("free", "idle idle~"),
        ("partly_used", "mixed mixed-"),
        ("busy", "allocated allocated+ completing planned"),
        ("unavailable", "idle* idle$ down drained draining reserved"),
    ],
)
def test_node_states(kind, states):
    assert set(map(node_kind, states.split())) == {kind}


@pytest.mark.parametrize(
    ("gres", "count"),
    [("(null)", 0), ("gpu:4", 4), ("gpu:v100:2(IDX:0,3),mps:100,gpu:a100:1", 3)],
)
def test_gpus_are_counted(gres, count):
    assert gpu_count(gres) == count


def test_without_slurm(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli.main(COMMAND[1:]) == 2
    assert "sinfo is not on PATH" in capsys.readouterr().err


@pytest.mark.cluster
def test_a_running_job_delays_the_larger_size(slurm, tmp_path):
    job = slurm.submit("--gres=gpu:1", "--time=60", "--wrap=sleep 600", cwd=tmp_path)
    wait_until(lambda: slurm.field(job, "JobState") == "RUNNING")
    wait_until(lambda: "comp" not in slurm.run("sinfo").stdout)
    figures = json.loads(slurm.run(*COMMAND, "--nodes", "1", "2", "3", "--json").stdout)
    partition = next(row for row in figures["partitions"] if row["default"])
    assert (partition["free"], partition["partly_used"], partition["free_gpus"]) == (1, 1, 7)
    one, two, three = figures["rows"]
    assert one["start"] < two["start"]
    assert three["start"] is None and three["reason"] in bench_tables.availability(figures)
    assert slurm.run("squeue", "--noheader", "--format=%i").stdout.split() == [job]


@pytest.mark.cluster
@pytest.mark.parametrize("flag", ["--partition=absent", "--absent"])
def test_mistakes_are_refused(slurm, flag):
    result = slurm.run(*COMMAND, flag)
    assert result.returncode == 2 and "absent" in result.stderr


@pytest.mark.cluster
def test_the_sbatch_file(slurm, tmp_path):
    job = slurm.submit(SBATCH, "--json", cwd=tmp_path)
    assert slurm.wait(job) == "COMPLETED"
    rows = json.loads((tmp_path / f"slurm-{job}.out").read_text())["rows"]
    assert [row["nodes"] for row in rows if row["start"]] == [1, 2]
