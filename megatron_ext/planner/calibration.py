"""Correct a cluster's constants with the JSON of `sagpt bench`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.config.fast_paths import EAGER_PATHS
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import find_preset
from megatron_ext.config.shape import Shape
from megatron_ext.planner.frameworks import ENGINES
from megatron_ext.planner.hardware import GIB, Cluster
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import peak_memory
from megatron_ext.planner.timing import step_time
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_text

FORMAT_VERSION = 1
WIDEST_FACTOR = 100  # between a constant and its correction
Figures = dict[str, Any]


def calibrate(cluster: Cluster, paths: Iterable[Path | str]) -> Cluster:
    """Return `cluster` corrected by benchmark files: the network's first, training runs last."""
    steps = {"allreduce": _allreduce, "step": _step, "scaling": _scaling, "max-model": _max_model}
    reports = [(Path(path), *_read(Path(path), steps)) for path in paths]
    for path, kind, figures in sorted(reports, key=lambda found: list(steps).index(found[1])):
        try:
            cluster, note = steps[kind](cluster, figures)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise UsageError(f"{path} is not as `sagpt bench {kind}` wrote it: {error!r}") from None
        cluster = replace(cluster, notes=(*cluster.notes, f"{path.name} gave {note}"))
    return cluster


def _read(path: Path, kinds: Iterable[str]) -> tuple[str, Figures]:
    try:
        figures = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({error}): run `sagpt bench` with --json") from None
    kind = None
    if isinstance(figures, dict):
        kind = figures.get("benchmark", "step" if "scored_share" in figures else None)
    if kind not in list(kinds):
        raise UsageError(f"{path} is not the output of `sagpt bench {'|'.join(kinds)} --json`")
    if figures.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UsageError(f"{path} has another format_version than {FORMAT_VERSION}")
    return str(kind), figures


def _require_same_hardware(cluster: Cluster, measured_on: str) -> None:
    name = cluster.gpu.name
    if name != "CPU" and name not in measured_on.upper():
        raise UsageError(f"it was measured on {measured_on!r}, and this cluster has the {name}")


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{value} is not a positive number")
    return value


def _with_rate(cluster: Cluster, factor: float) -> Cluster:
    return replace(cluster, network=replace(cluster.network, gbit=cluster.network.gbit * factor))


def _with_slowdown(cluster: Cluster, slowdown: float) -> Cluster:
    return replace(cluster, gpu=replace(cluster.gpu, slowdown=slowdown))


def _allreduce(cluster: Cluster, figures: Figures) -> tuple[Cluster, str]:
    """Set link rates from the largest all-reduce. Congestion extends them to other node counts."""
    _require_same_hardware(cluster, figures["hardware"])
    rows = [row for row in figures["rows"] if row["collective"] == "all-reduce"]
    rows.sort(key=lambda row: row["bytes"])
    rates = {row["scope"]: _positive(row["link_gbit_per_second"]) for row in rows}
    notes, nodes = [], len(figures["hosts"])
    if "intra" in rates:
        cluster = replace(cluster, gpu=replace(cluster.gpu, link_gbit=rates["intra"]))
        notes.append(f"{rates['intra']:.4g} Gbit/s inside a node")
    if "inter" in rates:
        cluster = _with_rate(cluster, rates["inter"] / cluster.network.gbit_at(nodes))
        notes.append(f"{rates['inter']:.4g} Gbit/s on {nodes} nodes")
    if not notes:
        raise UsageError("it has no all-reduce sweep: leave out --pairwise and --collectives")
    return cluster, " and ".join(notes)


def _step(cluster: Cluster, figures: Figures) -> tuple[Cluster, str]:
    _require_same_hardware(cluster, figures["hardware"])
    rows, length = figures["shape"]
    job = Job(
        find_preset(figures["preset"]).shape(max_position_embeddings=length),
        length,
        Layout(1, rows, rows, sharding="none"),
        figures["dtype"],
        kernel=figures["kernel"],
        engine=figures["engine"],
        fast_paths=EAGER_PATHS if cluster.has_gpus else (),
        cluster=cluster,
        framework=replace(ENGINES[figures["engine"]], scored_share=figures["scored_share"]),
    )

    def seconds(changed: Cluster) -> float:
        time = step_time(replace(job, cluster=changed))
        return time.seconds - time.update  # the benchmark has no optimizer

    return _fit_compute(job, seconds, figures["milliseconds"]["ours"] / 1000)


def _scaling(cluster: Cluster, figures: Figures) -> tuple[Cluster, str]:
    """Fit compute speed to the smallest trial that trained, and network rate to the largest."""
    rows = [row for row in figures["rows"] if row["outcome"] == "trained"]
    if not rows:
        raise UsageError("none of its trials trained")
    rows.sort(key=lambda row: row["nodes"])

    def seconds(row: Figures) -> Callable[[Cluster], float]:
        return lambda changed: step_time(_trial(changed, row["setting"])).seconds

    def measured(row: Figures) -> float:
        return _trial(cluster, row["setting"]).step_tokens / row["tokens_per_second"]

    first, last = rows[0], rows[-1]
    slowed, note = _fit_compute(_trial(cluster, first["setting"]), seconds(first), measured(first))
    if len(rows) == 1:
        return slowed, note
    factor = _solve(lambda factor: seconds(last)(_with_rate(slowed, 1 / factor)), measured(last))
    if factor is None:
        return slowed, f"{note}, and no network rate, since none explains its largest trial"
    both, nodes = _with_rate(slowed, 1 / factor), rows[-1]["nodes"]
    return both, f"{note} and {both.network.gbit_at(nodes):.4g} Gbit/s on {nodes} nodes"


def _max_model(cluster: Cluster, figures: Figures) -> tuple[Cluster, str]:
    if not (row := figures["largest"]):
        raise UsageError("none of its trials trained")
    predicted = peak_memory(_trial(cluster, row["setting"])).allocated
    extra = max(0.0, _positive(row["peak_memory_gib"]) * GIB - predicted)
    return replace(cluster, extra_headroom=extra), f"{extra / GIB:.2f} GiB more headroom"


def _trial(cluster: Cluster, setting: Figures) -> Job:
    _require_same_hardware(cluster, setting["hardware"])
    layout = Layout(
        setting["ranks"],
        setting["micro_batch_size"],
        setting["global_batch_size"],
        setting["tensor_model_parallel_size"],
        setting["pipeline_model_parallel_size"],
        setting["virtual_pipeline_model_parallel_size"] or 1,
        setting["sharding"],
        setting["sequence_parallel"],
        cp=setting.get("context_parallel_size", 1),
    )
    length, kernel = setting["seq_length"], setting["attention_kernel"]
    is_causal, framework = setting["prefix_length"] == "none", ENGINES[setting["engine"]]
    return Job(
        Shape.from_fields(setting["shape"]),
        length,
        layout,
        setting["dtype"],
        setting["recompute_granularity"] or "none",
        kernel,
        engine=setting["engine"],
        cluster=replace(cluster, gpus_per_node=setting["ranks_per_node"]),
        framework=replace(framework, scored_share=1, visible_share=0.5) if is_causal else framework,
        fp32_gradients=setting.get("accumulate_allreduce_grads_in_fp32") or None,
    )


def _fit_compute(
    job: Job, seconds: Callable[[Cluster], float], measured: float
) -> tuple[Cluster, str]:
    """Explain a time by the device's speed, or by the host's where a layer waits for that."""
    cluster, time = job.cluster, step_time(job)
    if cluster.has_gpus and time.host > time.products + time.memory_bound:
        usual = cluster.host_seconds
        factor = _solve(lambda x: seconds(replace(cluster, host_seconds=x * usual)), measured)
        if factor:
            note = f"{factor:.2f} times the host's time"
            return replace(cluster, host_seconds=factor * usual), note
    elif slowdown := _solve(lambda x: seconds(_with_slowdown(cluster, x)), measured):
        return _with_slowdown(cluster, slowdown), f"{slowdown:.2f} times the compute time"
    raise UsageError("no speed of compute explains its time: measure a larger model or micro-batch")


def _solve(seconds: Callable[[float], float], measured: float) -> float | None:
    """Bisect for the factor at which the rising `seconds` equals `measured`, if there is one."""
    low, high = 1 / WIDEST_FACTOR, float(WIDEST_FACTOR)
    if not seconds(low) < measured < seconds(high):
        return None
    for _ in range(30):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if seconds(middle) < measured else (low, middle)
    return high
