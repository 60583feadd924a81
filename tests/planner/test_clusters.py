"""Cluster files, and their calibration."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext import cli
from megatron_ext.planner import Question, load_cluster, search
from megatron_ext.planner.calibration import calibrate
from megatron_ext.planner.cluster_file import OPTIONAL, REQUIRED
from megatron_ext.planner.hardware import GIB
from megatron_ext.util.errors import UsageError

EXAMPLE = (Path(__file__).parents[2] / "examples/planner/v100-135gbit.toml").read_text()
V100 = load_cluster("v100-32gb-x4")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "mine.toml"

    def load(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return load_cluster(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_is_the_profile_on_a_flat_network(load, encoding):
    assert load(EXAMPLE, encoding) == replace(V100.with_network(135), name="mine")


def test_bytes_are_not_bits(load):
    assert load(EXAMPLE.replace("135 Gbit/s", "25 GB/s")).network.gbit == 200


def test_the_host_and_the_storage_can_be_given(load):
    cluster = load(EXAMPLE + 'host_time = "800 us"\nstorage = "20 GB/s"')
    assert (cluster.host_seconds, cluster.storage_gbit) == pytest.approx((8e-4, 160))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpus_per_node", "gpu_per_node", "'gpu_per_node': did you mean gpus_per_node"),
        ('"135 Gbit/s"', "135", "between_nodes is 135: .* units Gbit/s"),
        ("135 Gbit/s", "135 gb/s", "between_nodes is '135 gb/s'"),
        ("135 Gbit/s", "1,600 Gbit/s", "without commas"),
        ("32 GB", "32 Gbit/s", "gpu_memory"),
        ("32 GB", "0 GB", "gpu_memory"),
        ('"32 GB"', "32 GB", "not TOML.*line 5"),
        ("= 4", "= true", "gpus_per_node is True"),
        ("format_version = 1", "format_version = 2", "format_version is 2"),
        ("format_version = 1", "", "add format_version"),
        ('"V100"', '"T4"', "unknown GPU 'T4'"),
    ],
)
def test_a_wrong_key_or_unit_is_named(load, old, new, message):
    with pytest.raises(UsageError, match=message):
        load(EXAMPLE.replace(old, new))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.sampled_from(REQUIRED + OPTIONAL),
    st.text(max_size=8)
    | st.one_of(st.integers(), st.floats(), st.text(), st.lists(st.booleans())).map(json.dumps)
    | st.from_regex(r'"\d{1,9}(\.\d)? ?(GB|GB/s|Gbit/s)"', fullmatch=True),
)
def test_any_value_gives_a_usable_cluster_or_a_message(load, key, value):
    others = [line for line in EXAMPLE.splitlines() if not line.startswith(f"{key} ")]
    try:
        cluster = load("\n".join([*others, f"{key} = {value}"]))
    except UsageError as error:
        assert "mine.toml" in str(error)
    else:
        assert min(cluster.capacity, cluster.network.gbit_at(64), cluster.gpu.link_gbit) > 0


def calibrated(tmp_path, *reports, cluster=V100):
    paths = [tmp_path / f"{place}.json" for place in range(len(reports))]
    for path, report in zip(paths, reports, strict=True):
        path.write_text(json.dumps(report))
    return calibrate(cluster, paths)


def trial(cluster, nodes, engine="megatron"):
    """What `sagpt bench` would record if `cluster` were the truth."""
    question = Question(cluster, "gpt3-1.3b", tp=2, pp=1, sharding="full", micro_batch_size=2)
    plan = search(replace(question, engine=engine, recompute="none", prefix_from=0.0), nodes)[0]
    setting = {
        "hardware": "Tesla V100-SXM2-32GB", "ranks": 4 * nodes, "ranks_per_node": 4,
        "dtype": "fp16", "shape": asdict(plan.job.shape), "seq_length": 1024,
        "micro_batch_size": 2, "global_batch_size": 1024, "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 1, "virtual_pipeline_model_parallel_size": None,
        "sharding": "full", "sequence_parallel": engine == "megatron", "engine": engine,
        "recompute_granularity": None, "attention_kernel": plan.job.kernel,
        "prefix_length": "uniform",
    }  # fmt: skip
    return {
        "nodes": nodes,
        "outcome": "trained",
        "setting": setting,
        "tokens_per_second": plan.tokens_per_second,
        "peak_memory_gib": plan.memory.allocated / GIB + 2,
    }


@pytest.mark.parametrize("engine", ["megatron", "deepspeed"])
def test_trials_give_back_the_cluster_that_they_ran_on(tmp_path, engine):
    truth = replace(V100.with_network(50), gpu=replace(V100.gpu, slowdown=1.3))
    one, four = trial(truth, 1, engine), trial(truth, 4, engine)
    scaling = {"benchmark": "scaling", "rows": [one, four]}
    found = calibrated(tmp_path, {"benchmark": "max-model", "largest": one}, scaling)
    assert (found.gpu.slowdown, found.network.gbit_at(4)) == pytest.approx((1.3, 50), rel=1e-3)
    assert found.extra_headroom == pytest.approx(2 * GIB)


def test_a_step_that_waits_for_the_host_calibrates_the_host(tmp_path):
    step = {"preset": "gpt3-125m", "shape": [1, 1024], "dtype": "bf16", "kernel": "triton"}
    step |= {"hardware": "H200", "engine": "megatron", "scored_share": 0.5}
    h200 = load_cluster("h200-141gb-x8")
    found = calibrated(tmp_path, step | {"milliseconds": {"ours": 13}}, cluster=h200)
    assert found.gpu == h200.gpu and found.host_seconds == pytest.approx(1e-3, rel=0.1)


def test_the_largest_all_reduce_sets_the_rates(tmp_path):
    rows = [
        {"collective": "all-reduce", "scope": scope, "bytes": size, "link_gbit_per_second": rate}
        for scope, size, rate in [("inter", 2**30, 90), ("inter", 1024, 1), ("intra", 2**30, 800)]
    ]
    report = {"benchmark": "allreduce", "hardware": "V100", "hosts": list("abcd"), "rows": rows}
    found = calibrated(tmp_path, report)
    assert (found.network.gbit_at(4), found.gpu.link_gbit) == pytest.approx((90, 800))


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ([], "not the output of"),
        ({"benchmark": "scaling"}, "not as `sagpt bench scaling` wrote it"),
        ({"benchmark": "scaling", "format_version": 2}, "format_version"),
        ({"benchmark": "max-model", "largest": None}, "none of its trials"),
        ({"benchmark": "allreduce", "hardware": "Xeon"}, "measured on 'Xeon'"),
    ],
)
def test_a_wrong_report_is_named(tmp_path, report, message):
    with pytest.raises(UsageError, match=message):
        calibrated(tmp_path, report)


@pytest.mark.long
@pytest.mark.parametrize(
    ("benchmark", "note"),
    [
        ("allreduce --nproc-per-node 2 --max-bytes 65536 --rounds 1", "inside a node"),
        ("step --preset tiny --rounds 1", "times the compute time"),
        ("scaling --preset tiny --micro-batch-size 4 --steps 2", "times the compute time"),
        ("max-model --preset tiny --max-layers 1 --memory-cap-gib 4 --steps 1", "more headroom"),
    ],
)
def test_the_real_benchmarks_calibrate(load, tmp_path, monkeypatch, capsys, benchmark, note):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bench", *benchmark.split(), "--json"]) == 0
    cpu = load(EXAMPLE.replace('"V100"', '"CPU"'))
    found = calibrated(tmp_path, json.loads(capsys.readouterr().out), cluster=cpu)
    assert note in found.notes[0] and replace(found, notes=()) != cpu
