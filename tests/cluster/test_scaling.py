import json
from pathlib import Path

import pytest

from megatron_ext import cli
from megatron_ext.bench.cluster import scaling
from megatron_ext.cli import bench_tables

SBATCH = Path(__file__).parents[2] / "examples/slurm/bench-scaling.sbatch"
SMALL = ["--preset=tiny", "--seq-length=16", "--micro-batch-size=2", "--steps=2"]


def test_node_counts_double_and_end_on_the_whole_allocation():
    assert [scaling.doublings(most) for most in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_efficiency_is_against_the_fewest_nodes_that_trained():
    rows = [
        {"nodes": 1, "outcome": "out of memory", "tokens_per_second": None},
        {"nodes": 2, "outcome": "trained", "tokens_per_second": 100},
        {"nodes": 4, "outcome": "trained", "tokens_per_second": 150},
    ]
    assert [row["efficiency"] for row in scaling.with_efficiency(rows)] == [None, 1, 0.75]


@pytest.mark.parametrize(
    "flags", ["--nodes 2", "--run-dir=mine", "--preset huge", "--micro-batch-size x", "--steps 0"]
)
def test_mistakes_are_refused_before_any_trial(flags, tmp_path, capsys):
    assert cli.main(["bench", "scaling", "--work-dir", str(tmp_path), *flags.split()]) == 2
    assert flags.replace("=", " ").split()[0].strip("-") in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_trainers_refusal_is_passed_on(tmp_path, capsys):
    assert cli.main(["bench", "scaling", "--work-dir", str(tmp_path), "--shardin", "full"]) == 2
    assert capsys.readouterr().err.endswith("did you mean --sharding?\n")


@pytest.mark.cluster
def test_the_sbatch_file(slurm, tmp_path):
    job = slurm.submit("--gres=gpu:1", "--error=errors", SBATCH, *SMALL, "--json", cwd=tmp_path)
    assert slurm.wait(job) == "COMPLETED", (tmp_path / "errors").read_text()
    figures = json.loads((tmp_path / f"slurm-{job}.out").read_text())
    one, two = figures["rows"]
    settings = [row["setting"] for row in (one, two)]
    assert [(s["ranks"], s["global_batch_size"]) for s in settings] == [(1, 8), (2, 16)]
    expected = two["tokens_per_second"] / one["tokens_per_second"] / 2
    assert two["efficiency"] == pytest.approx(expected)
    assert "100%" in bench_tables.scaling(figures)
    assert not any((tmp_path / "runs").iterdir())
