"""Shrink a job to a tiny model on two nodes, with each kind of traffic that crosses nodes.

Ranks count through TP, CP, PP and then DP, so on two nodes only the last of these in use crosses.
Where several do in the real job, the rehearsal is one run that resumes in a layout for each.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import replace

from megatron_ext.config.presets import PRESETS
from megatron_ext.config.shape import Shape
from megatron_ext.planner.job import Job
from megatron_ext.planner.plan import layout_flags
from megatron_ext.planner.shape_flags import shape_flags

# The most ranks of each kind. Four stages have middle ones.
MOST = {"tp": 4, "cp": 2, "pp": 4, "dp": 2}
PRESET, LENGTH, HEADS, ROWS = "tiny", 128, 8, 16
STEPS_A_LAYOUT, FEWEST_STEPS = 2, 4


def crossing(job: Job) -> list[str]:
    """Name the kinds of parallelism that have a group on several nodes."""
    names, span = [], 1
    for name in MOST:
        span *= getattr(job.layout, name)
        if job.nodes > 1 and getattr(job.layout, name) > 1 and job.cluster.gpus_per_node % span:
            names.append(name)
    return names


def small_jobs(job: Job) -> list[Job]:
    """List the rehearsal's layouts. They share one shape and one global batch size."""
    splits = [_split(job, outermost) for outermost in crossing(job) or ["dp"]]
    chunks = min(job.layout.chunks, 2)
    shape = _tiny(job.shape, max(2, chunks * max(split["pp"] for split in splits)))
    # A GPU that has no room for the real job's scores has room for these.
    kernel = "tiled" if job.cluster.has_gpus and job.chosen_kernel == "tiled" else job.kernel
    jobs = []
    for split in splits:
        world, (tp, cp, pp, _) = math.prod(split.values()), split.values()
        layout = replace(job.layout, world_size=world, tp=tp, cp=cp, pp=pp, micro_batch_size=2)
        layout = replace(layout, global_batch_size=ROWS, chunks=chunks if pp > 1 else 1)
        layout = replace(layout, sequence_parallel=layout.sequence_parallel and tp > 1)
        cluster = replace(job.cluster, gpus_per_node=world // min(job.nodes, 2))
        small = {"cluster": cluster, "shape": shape, "seq_length": LENGTH, "layout": layout}
        small["draft_anchors"] = None
        jobs.append(replace(job, kernel=kernel, kernel_is_implied=False, **small))  # type: ignore[arg-type]
    return jobs


def _split(job: Job, outermost: str) -> dict[str, int]:
    """Size the groups up to `outermost` in powers of two, for at most two nodes."""
    used = list(MOST)[: list(MOST).index(outermost) + 1]
    real = {name: getattr(job.layout, name) if name in used else 1 for name in MOST}
    sizes = {name: 2 ** (min(real[name], MOST[name]).bit_length() - 1) for name in MOST}
    # Large groups shrink first. Then those go that cross nodes in a layout of their own.
    shrinking = [name for name in used if sizes[name] > 2]
    shrinking += [name for name in [*crossing(job), *used] if name in used[:-1]]
    for name in shrinking:
        if math.prod(sizes.values()) > min(job.nodes, 2) * job.cluster.gpus_per_node:
            sizes[name] = max(1, sizes[name] // 2)
    return sizes


def _tiny(shape: Shape, layers: int) -> Shape:
    """Keep the kinds of layer, norm and position, and take new sizes."""
    preset = PRESETS[PRESET]
    return shape.resized(
        num_layers=layers,
        hidden_size=preset.hidden_size,
        num_attention_heads=HEADS,
        num_query_groups=HEADS if shape.num_query_groups == shape.num_attention_heads else 4,
        vocab_size=preset.vocab_size,
        max_position_embeddings=LENGTH,
        ffn_hidden_size=0,
        kv_channels=0,
        draft_adapter_rank=0,  # there is no tiny model to freeze
    )


def run_name(jobs: list[Job]) -> str:
    """Name the run after its layout, so that it never resumes another one's finished run."""
    layout, small = jobs[-1].layout, jobs[-1]
    split = f"tp{layout.tp}-cp{layout.cp}-pp{layout.pp}x{layout.chunks}-dp{layout.dp}"
    digest = zlib.crc32(str([small_flags(job) for job in jobs]).encode())
    return f"rehearsal-{split}-{layout.sharding}-{small.dtype}-{digest:08x}"


def small_flags(small: Job, layouts: int = 1) -> list[str]:
    steps = max(FEWEST_STEPS, STEPS_A_LAYOUT * layouts)
    short = f"--seq-length {LENGTH} --train-iters {steps} --eval-iters 1"
    if 0 < small.prefix_from < 1:  # so early that the first layout meets both masks
        short += " --prefix-from 0.2"
    shape = shape_flags(small.shape, PRESET, LENGTH)
    return ["--preset", PRESET, *shape, *short.split(), *layout_flags(small)]
