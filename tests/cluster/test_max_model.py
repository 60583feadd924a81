import json
from pathlib import Path

import pytest
import torch

from megatron_ext import cli
from megatron_ext.bench.cluster import max_model
from megatron_ext.cli import bench_tables
from megatron_ext.config.layout import Layout
from megatron_ext.config.shape import Shape

SBATCH = Path(__file__).parents[2] / "examples/slurm/bench-max-model.sbatch"
SMALL = ["--preset=tiny", "--seq-length=16", "--json"]


@pytest.fixture
def search(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["bench", "max-model", "--work-dir", str(tmp_path), *SMALL]
    return lambda flags: cli.main([*command, *flags.split()])


@pytest.mark.parametrize(("tp", "pp", "chunks"), [(1, 1, 1), (4, 1, 1), (8, 3, 2)])
def test_the_ladder_grows_and_suits_the_layout(tp, pp, chunks):
    flags = [f"--tensor-model-parallel-size={tp}", f"--pipeline-model-parallel-size={pp}"]
    flags += [f"--num-virtual-stages-per-pipeline-rank={chunks}"]
    shapes = [Shape(**size) for size in max_model.ladder(flags, max_layers=96)]
    counts = [shape.parameter_count() for shape in shapes]
    assert counts == sorted(set(counts))
    assert shapes[-1] == Shape(96, 12288, 96)
    assert not any(Layout(tp * pp, 1, pp, tp, pp, chunks).problems(s, 1024) for s in shapes)


@pytest.mark.parametrize("rungs", [1, 2, 7, 256])
def test_the_search_finds_every_boundary(rungs):
    for last_that_fits in range(-1, rungs):
        fits, too_large, tried = -1, rungs, []
        while (rung := max_model.next_rung(fits, too_large, rungs)) is not None:
            tried.append(rung)
            fits, too_large = (rung, too_large) if rung <= last_that_fits else (fits, rung)
        assert fits == last_that_fits
        assert len(set(tried)) == len(tried) <= 2 * rungs.bit_length()


def test_allocation_failures_are_told_from_other_errors():
    from megatron_ext.bench.cluster.trial_rank import is_out_of_memory

    with pytest.raises(RuntimeError) as allocation:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as other:
        torch.ones(2) @ torch.ones(3)
    assert is_out_of_memory(allocation.value) and not is_out_of_memory(other.value)


@pytest.mark.parametrize("flags", ["--num-layers 4", "--hidden-size 100", "--memory-cap-gib -1"])
def test_mistakes_are_refused(flags, search, capsys):
    assert search(flags) == 2
    assert flags.split()[0] in capsys.readouterr().err


@pytest.mark.slow
def test_a_cpu_needs_a_cap(search, capsys):
    assert search("") == 2
    assert "--memory-cap-gib" in capsys.readouterr().err


@pytest.mark.long
def test_the_search_survives_running_out_of_memory(search, tmp_path, capsys):
    # A layer holds 0.75 GiB of weights, gradients and moments, and the process itself nearly 1.
    assert search("--hidden-size 2048 --max-layers 2 --memory-cap-gib 2.3") == 0
    figures = json.loads(capsys.readouterr().out)
    assert [row["outcome"] for row in figures["rows"]] == ["trained", "out of memory"]
    assert (figures["largest"]["num_layers"], figures["limited_by"]) == (1, "memory")
    assert 0.75 < figures["largest"]["peak_memory_gib"] <= 2.3
    assert "--num-layers 1 --hidden-size 2048" in bench_tables.max_model(figures)
    assert not any(tmp_path.iterdir())


@pytest.mark.long
def test_another_failure_is_not_counted_as_too_large(search, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    assert search("--memory-cap-gib 4") == 1
    figures = json.loads(capsys.readouterr().out)
    assert (figures["largest"], figures["limited_by"]) == (None, "failure")
    assert "absent0" in bench_tables.max_model(figures)
    assert "Traceback" in next(tmp_path.glob("*/output.log")).read_text()


@pytest.mark.cluster
def test_the_sbatch_file_survives_on_two_nodes(slurm, tmp_path):
    flags = [*SMALL, "--hidden-size=4096", "--memory-cap-gib=1.3"]
    job = slurm.submit("--nodes=2", "--gres=gpu:1", "--error=errors", SBATCH, *flags, cwd=tmp_path)
    assert slurm.wait(job) == "COMPLETED", (tmp_path / "errors").read_text()
    (row,) = json.loads((tmp_path / f"slurm-{job}.out").read_text())["rows"]
    assert (row["outcome"], row["setting"]["ranks"]) == ("out of memory", 2)
