import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from launching import ON_CPU, Job, free_port

from megatron_ext import cli
from megatron_ext.bench.cluster import allreduce, sweep
from megatron_ext.cli import bench_tables
from megatron_ext.util.errors import UsageError

SBATCH = Path(__file__).parents[2] / "examples/slurm/bench-allreduce.sbatch"
SHORT = ["--max-bytes", "4K", "--rounds", "2"]


def bench(flags):
    return cli.main(["bench", "allreduce", *SHORT, *flags.split()])


def only_json(output):
    """Of all ranks together, among torch's warnings."""
    assert output.count('"format_version"') == 1, output
    return json.JSONDecoder().raw_decode(output[output.index("{\n") :])[0]


@pytest.mark.parametrize(
    ("collective", "bus"), [("all-reduce", 6), ("all-gather", 3), ("reduce-scatter", 3)]
)
def test_bandwidths_are_those_of_nccl_tests(collective, bus):
    row = sweep.rates(collective, ranks=4, size=2 * 10**9, seconds=0.5)
    assert (row["algorithm_gb_per_second"], row["bus_gb_per_second"]) == (4, bus)


def test_the_sweep_ends_on_the_largest_size():
    assert sweep.SweepConfig(max_bytes=10000).sizes(1) == [1024, 4096, 10000]
    assert sweep.SweepConfig(min_bytes=2**30).sizes(2**24) == [2**30]


@pytest.mark.parametrize("count", [2, 3, 8, 65])
def test_nodes_meet_different_partners_one_at_a_time(count):
    rounds = sweep.pairings([f"n{index}" for index in range(count)])
    for pairs in rounds:
        assert len({host for pair in pairs for host in pair}) == count // 2 * 2
    pairs = [frozenset(pair) for pairs in rounds for pair in pairs]
    partners = Counter(host for pair in pairs for host in pair)
    assert len(set(pairs)) == len(pairs)
    assert len(partners) == count and min(partners.values()) >= min(count - 1, 6)


@pytest.mark.parametrize(
    ("hosts", "slow", "named"),
    [("abc", "b", ["b"]), ("abcde", "ae", ["a", "e"]), ("abcd", "", []), ("ab", "a", None)],
)
def test_slow_nodes_are_named_and_their_partners_are_not(hosts, slow, named):
    pairs = [
        {"hosts": pair, "link_gbit_per_second": 135 if set(pair) & set(slow) else 380}
        for pairs in sweep.pairings(hosts)
        for pair in pairs
    ]
    assert allreduce.slow_hosts(pairs) == named


def test_uneven_nodes_are_refused():
    with pytest.raises(UsageError, match="different numbers"):
        sweep.ranks_by_node([("a", "0"), ("a", "0"), ("b", "1")], pairwise=False)


@pytest.mark.parametrize(
    "flags",
    ["--min-bytes 1M", "--max-bytes 3X", "--rounds 0", "--nominal-gbit nan", "--nominal-gbit 0"],
)
def test_bad_flags_are_refused(flags, capsys):
    assert bench(flags) == 2
    assert flags.split()[0] in capsys.readouterr().err


def test_every_scope_and_collective_on_two_nodes_of_two_ranks():
    job = Job(bench, "--json --nominal-gbit 2", ranks=4, nodes=2)
    figures = only_json(job.wait().check().output)
    assert {(r["scope"], r["ranks"], r["collective"], r["bytes"]) for r in figures["rows"]} == {
        (*scope, collective, size)
        for scope in [("intra", 2), ("inter", 2), ("all", 4)]
        for collective in sweep.PASSES
        for size in (1024, 4096)
    }
    for row in figures["rows"]:
        gbit = 8 * row["bus_gb_per_second"]
        expected = {"intra": None, "inter": 2 * gbit / 2, "all": gbit / 2}[row["scope"]]
        assert row["nominal_share"] == pytest.approx(expected)
    assert "of nominal" in bench_tables.allreduce(figures)


def test_pairs_of_three_nodes():
    figures = only_json(Job(bench, "--json --pairwise", ranks=3, nodes=3).wait().check().output)
    assert len({frozenset(pair["hosts"]) for pair in figures["pairs"]}) == 3
    assert "Slow with every partner" in bench_tables.allreduce(figures)


def test_pairs_of_one_node_are_refused_once():
    result = Job(bench, "--pairwise", ranks=2).wait()
    assert result.statuses[0] == 2 and result.output.count("compares nodes") == 1


@pytest.mark.slow
@pytest.mark.parametrize("under_torchrun", [False, True])
def test_standard_output_is_one_json_object(under_torchrun, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ON_CPU["CUDA_VISIBLE_DEVICES"])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [sys.executable, *torchrun * under_torchrun, "-m", "megatron_ext.cli"]
    output = subprocess.check_output([*command, "bench", "allreduce", *SHORT, "--json"])
    figures = json.loads(output)
    assert (figures["benchmark"], figures["ranks_per_node"]) == ("allreduce", 2)


@pytest.mark.cluster
def test_the_sbatch_file(slurm, tmp_path):
    job = slurm.submit("--gres=gpu:1", SBATCH, *SHORT, "--pairwise", "--json", cwd=tmp_path)
    assert slurm.wait(job) == "COMPLETED"
    figures = only_json((tmp_path / f"slurm-{job}.out").read_text())
    assert [pair["hosts"] for pair in figures["pairs"]] == [["n1", "n2"]]


@pytest.mark.cluster
def test_under_srun(slurm):
    result = slurm.run("srun", "--nodes=2", "sagpt", "bench", "allreduce", *SHORT, "--json")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    assert figures["hosts"] == ["n1", "n2"]
    assert {row["scope"] for row in figures["rows"]} == {"inter"}
