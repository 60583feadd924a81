"""Plan a run's checkpoints: how to write them, how often, which to keep, and what that takes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from megatron_ext.planner.hardware import BYTES_PER_GBIT, GIB
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import peak_memory

RANK_BYTES_PER_SECOND = 0.25e9  # at which one process has hashed and written its shards
FIXED_SECONDS = 5  # to plan a save, flush it and prune
# Assumed: each GPU copies to pageable host memory at this rate, while its neighbours do so too.
COPY_BYTES_PER_SECOND = 2e9
FIXED_PAUSE = 1  # to check the weights and list the shards
WRITING_SHARE = 0.25  # the most of a run's time in which a background save is being written
PROCESS_BYTES = 4 * GIB  # assumed of host memory for each rank, with CUDA and its loader
# Assumed: a job ends unsaved when a node fails, once a year each, and at least once a week.
NODE_LIFE, LONGEST_LIFE = 365 * 86400, 7 * 86400
KEPT, MILESTONES = 3, 10
SPARED = 3  # by pruning: the best, the newest healthy one, and the next to be judged


class SavePlan(NamedTuple):
    """This says how and how often a run saves, what it keeps, and what that costs."""

    checkpoint_bytes: float
    save_seconds: float  # until a checkpoint is complete
    save_interval: int
    milestone_interval: int
    milestones: int
    disk_bytes: float  # at the fullest moment, with one more checkpoint being written
    in_background: bool  # with --async-save, unless the host's memory has no room for that
    pause_seconds: float  # for which one save stops training
    added_share: float  # what those pauses add to the run's time
    host_copy_bytes: float  # the fullest node's part of a checkpoint

    @property
    def flags(self) -> list[str]:
        return [
            *("--save-interval", str(self.save_interval)),
            *("--save-retain-interval", str(self.milestone_interval)),
            *("--keep-checkpoints", str(KEPT)),
        ]


def plan_saves(job: Job, step_seconds: float, steps: int) -> SavePlan:
    """Choose the interval at which pauses and repeating lost steps cost least (Young's rule)."""
    size = job.checkpoint_bytes
    by_stage = _written_bytes(job)
    most = max(by_stage.values())
    storage_rate = job.cluster.storage_gbit * BYTES_PER_GBIT
    seconds = FIXED_SECONDS + max(most / RANK_BYTES_PER_SECOND, size / storage_rate)
    in_background = not host_shortage(job)
    pause = FIXED_PAUSE + most / COPY_BYTES_PER_SECOND if in_background else seconds
    life = min(NODE_LIFE / job.nodes, LONGEST_LIFE)
    interval = _round(math.sqrt(2 * pause * life) / step_seconds)
    if in_background:  # a save must end before the next begins, on a slow day too
        interval = max(interval, _round_up(seconds / WRITING_SHARE / step_seconds))
    interval = min(steps, interval)
    apart = interval * _round(steps / MILESTONES / interval)  # the trainer asks for a multiple
    milestones = steps // apart
    on_disk = min(milestones + KEPT + SPARED + 1, math.ceil(steps / interval))
    return SavePlan(
        checkpoint_bytes=size,
        save_seconds=seconds,
        save_interval=interval,
        milestone_interval=apart,
        milestones=milestones,
        disk_bytes=on_disk * size,
        in_background=in_background,
        pause_seconds=pause,
        added_share=pause / (interval * step_seconds),
        host_copy_bytes=fullest_node(job, by_stage),
    )


def _written_bytes(job: Job) -> dict[int, float]:
    """Return the bytes that a rank writes, if it writes any, for each of `job.stages`."""
    layout, sizes = job.layout, {}
    writers = 1 if layout.sharding == "none" else layout.dp_cp
    is_tied = not job.shape.untie_embeddings_and_output_weights
    for stage in job.stages:
        parameters = job.parameters(stage)
        if stage.has_head and stage.position and is_tied:  # the first stage writes the embedding
            parameters -= job.vocab_rows * job.shape.hidden_size
        sizes[stage.position] = (
            parameters * (4 + job.moment_bytes * job.learned_share(stage)) / writers
        )
    return sizes


def fullest_node(job: Job, by_stage: Mapping[int, float]) -> float:
    """Return the most bytes that one node writes, from those of a writing rank of each stage.

    Stages that are not listed count as the fullest middle one. Without sharding, only the first
    replica writes.
    """
    layout, per_node = job.layout, job.cluster.gpus_per_node
    middle = max((size for at, size in by_stage.items() if 0 < at < layout.pp - 1), default=0)
    nodes: Counter[int] = Counter()
    period = math.lcm(layout.tp * layout.cp * layout.pp, per_node)
    for rank in range(min(period, layout.world_size)):  # ranks count through TP, CP, PP and DP
        outer, cp_rank = divmod(rank // layout.tp, layout.cp)
        dp_rank, position = divmod(outer, layout.pp)
        if layout.sharding != "none" or cp_rank == dp_rank == 0:
            nodes[rank // per_node] += math.ceil(by_stage.get(position, middle))
    return max(nodes.values())


def host_shortage(job: Job) -> str | None:
    """Say why a node has no room for the copy of --async-save, if its memory is known."""
    cluster = job.cluster
    if cluster.host_memory_gib is None:
        return None
    rank = PROCESS_BYTES if cluster.has_gpus else peak_memory(job).needed
    own, copy = cluster.gpus_per_node * rank / GIB, fullest_node(job, _written_bytes(job)) / GIB
    if own + copy <= cluster.host_memory_gib:
        return None
    return (
        f"--async-save does not fit: a node has {cluster.host_memory_gib:g} GiB of host memory, "
        f"and needs {copy:.3g} for its copy and {own:.3g} for its processes"
    )


def describe_saves(saves: SavePlan) -> str:
    """Describe a plan for checkpoints in a few sentences."""
    size, added = spell_bytes(saves.checkpoint_bytes), f"{100 * saves.added_share:.2g}%"
    how = f"Training waits for each, which adds {added} to its time."
    if saves.in_background:
        how = (
            f"With --async-save, training waits {saves.pause_seconds:.1f} s for each, which adds "
            f"{added} to its time, and a node keeps up to {saves.host_copy_bytes / GIB:,.3g} GiB "
            "of it in host memory."
        )
    return (
        f"A checkpoint is {size} and takes about {saves.save_seconds:,.0f} s. "
        f"One is saved every {saves.save_interval:,} steps, and the last {KEPT} stay, with a "
        f"milestone every {saves.milestone_interval:,}. "
        f"The disk needs {spell_bytes(saves.disk_bytes)}. {how}"
    )


def spell_bytes(size: float) -> str:
    unit, name = (1e12, "TB") if size > 999e9 else (1e9, "GB") if size > 999e6 else (1e6, "MB")
    return f"{size / unit:,.3g} {name}"


def _round(value: float) -> int:
    """Find the nearest of 1, 2, 5, 10, 20, ..."""
    value = max(value, 1)
    return min(_round_numbers(value), key=lambda n: abs(math.log(n / value)))


def _round_up(value: float) -> int:
    """Find the least of 1, 2, 5, 10, 20, ... that is at least `value`."""
    return min(n for n in _round_numbers(max(value, 1)) if n >= value)


def _round_numbers(value: float) -> list[int]:
    power = 10 ** int(math.log10(value))
    return [n * power for n in (1, 2, 5, 10)]
