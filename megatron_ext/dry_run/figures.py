"""A dry run's figures: each stage's memory and traffic, and whether the job fits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_ext.dry_run.problems import Problems
from megatron_ext.dry_run.steps import Measurement
from megatron_ext.planner.hardware import GIB
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import (
    CONTEXT_BYTES,
    DOES_NOT_FIT,
    FITS,
    TIGHT,
    WORST_FRAGMENTATION,
    stage_memory,
)
from megatron_ext.planner.saving import fullest_node

UNMEASURED: dict[str, Any] = {"fits": False, "verdict": "unknown", "peak_gib": None, "stages": []}
SHOWN = ("model", "objective", "batch", "gradients", "layout", "placement", "fast paths")
WAYS_OUT = (
    "use a smaller --micro-batch-size, --recompute-granularity full, --sharding full or more "
    "nodes; `sagpt plan search` finds a layout"
)


def describe(
    job: Job, stages: Sequence[Measurement], in_background: bool, found: Problems
) -> dict[str, Any]:
    """Return the figures, and add a problem if the job does not fit."""
    peak, capacity = max(max(stage.peaks.values()) for stage in stages), job.cluster.capacity
    needed = _with_headroom(job, peak, job.framework.fragmentation)
    verdict = FITS if _with_headroom(job, peak, WORST_FRAGMENTATION) <= capacity else TIGHT
    if needed > capacity:
        verdict = DOES_NOT_FIT
        sizes = f"needs {needed / GIB:.1f} GiB, and a GPU has {capacity / GIB:.1f}"
        found.add("memory", f"the fullest rank {sizes}: {WAYS_OUT}")
    first = stages[0]
    found.notes.extend([*_unknowns(job, first), *(f"Warning: {text}." for text in first.warnings)])
    return {
        "fits": needed <= capacity,
        "verdict": verdict,
        "peak_gib": peak / GIB,
        "needed_gib": needed / GIB,
        "capacity_gib": capacity / GIB,
        **_host_memory(job, stages, in_background, found),
        "kernel": first.kernel,
        "micro_batch_size": job.layout.micro_batch_size,
        "scored_share": first.scored_share,
        "summary": {name: first.summary[name] for name in SHOWN if name in first.summary},
        "stages": [_stage(job, stage) for stage in stages],
    }


def _host_memory(
    job: Job, stages: Sequence[Measurement], in_background: bool, found: Problems
) -> dict[str, float]:
    """Return the fullest node's host memory, and add a problem if it is known to have less.

    A blocking save holds a rank's shards while it writes them, and a background one for good.
    """
    copy = fullest_node(job, {stage.position: stage.saved_bytes for stage in stages}) / GIB
    needed = copy + job.cluster.gpus_per_node * max(stage.resident_bytes for stage in stages) / GIB
    if (capacity := job.cluster.host_memory_gib) and needed > capacity:
        found.add(
            "memory",
            f"a node needs {needed:.1f} GiB of host memory, {copy:.1f} of it for its part of a "
            f"checkpoint, and has {capacity:g}: shard the optimizer over more nodes",
        )
    return {"host_gib": needed, "host_copy_gib": copy if in_background else 0.0}


def _with_headroom(job: Job, peak: float, fragmentation: float) -> float:
    """Add what the allocator cannot give back, and the memory of CUDA and NCCL."""
    return peak * (1 + fragmentation) + CONTEXT_BYTES + job.cluster.extra_headroom


def _stage(job: Job, stage: Measurement) -> dict[str, Any]:
    traffic: dict[str, Counter[str]] = {"inside_node": Counter(), "between_nodes": Counter()}
    for (kind, ranks), size in stage.sent_bytes.items():
        nodes = {rank // job.cluster.gpus_per_node for rank in ranks}
        traffic["between_nodes" if len(nodes) > 1 else "inside_node"][kind] += round(size)
    planned = stage_memory(job, stage.position).allocated / GIB if job.layout.even_stages else None
    parts = Counter(stage.parts)
    parts["temporaries"] += parts.pop("update", 0)
    return {
        "stage": stage.position,
        "peak_gib": max(stage.peaks.values()) / GIB,
        "planner_gib": planned,
        "parts_gib": {use: size / GIB for use, size in parts.most_common() if size},
        "phases_gib": {phase: size / GIB for phase, size in stage.peaks.items()},
        "sent_bytes": traffic,
    }


def _unknowns(job: Job, stage: Measurement) -> Iterator[str]:
    """Say what a dry run cannot know."""
    yield "No GPU ran this. It cannot know the speed, nor whether the loss falls."
    yield (
        f"The allocator's {job.framework.fragmentation:.0%} and {CONTEXT_BYTES / GIB:.1f} GiB for "
        "CUDA and NCCL are assumed. The host's memory leaves out the loader's workers."
    )
    if len(stage.timed_kernels) > 1:
        yield (
            f"The trainer will time {', '.join(stage.timed_kernels)}. The figures are for "
            f"{stage.kernel}, which needs the most memory."
        )
    if stage.timed_kernels and job.cluster.gpu.has_bf16:
        yield "It may also time flex, which is not simulated, and which copies grouped keys."
