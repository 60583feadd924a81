"""Plan a run's checkpoints: their size, how often to save, which to keep, and the disk needed."""

from __future__ import annotations

import math
from typing import NamedTuple

from megatron_ext.planner.hardware import BYTES_PER_GBIT
from megatron_ext.planner.job import Job

RANK_BYTES_PER_SECOND = 0.25e9  # at which one process has hashed and written its shards
FIXED_SECONDS = 5  # to plan a save, flush it and prune
# Assumed: a job ends unsaved when a node fails, once a year each, and at least once a week.
NODE_LIFE, LONGEST_LIFE = 365 * 86400, 7 * 86400
KEPT, MILESTONES = 3, 10


class SavePlan(NamedTuple):
    """This says how often a run saves, what it keeps, and what that costs."""

    checkpoint_bytes: float
    save_seconds: float
    save_interval: int
    milestone_interval: int
    milestones: int
    disk_bytes: float  # at the fullest moment, with one more checkpoint being written

    @property
    def flags(self) -> list[str]:
        return [
            *("--save-interval", str(self.save_interval)),
            *("--save-retain-interval", str(self.milestone_interval)),
            *("--keep-checkpoints", str(KEPT)),
        ]


def plan_saves(job: Job, step_seconds: float, steps: int) -> SavePlan:
    """Choose the interval at which saving and repeating lost steps cost least (Young's rule)."""
    size = job.shape.parameter_count() * (4 + job.moment_bytes)
    ranks_rate = job.layout.world_size * RANK_BYTES_PER_SECOND
    seconds = FIXED_SECONDS + size / min(ranks_rate, job.cluster.storage_gbit * BYTES_PER_GBIT)
    life = min(NODE_LIFE / job.nodes, LONGEST_LIFE)
    interval = min(steps, _round(math.sqrt(2 * seconds * life) / step_seconds))
    apart = interval * _round(steps / MILESTONES / interval)  # the trainer asks for a multiple
    milestones = steps // apart
    return SavePlan(size, seconds, interval, apart, milestones, (milestones + KEPT + 1) * size)


def describe_saves(saves: SavePlan) -> str:
    """Describe a plan for checkpoints in a few sentences."""
    size = spell_bytes(saves.checkpoint_bytes)
    return (
        f"A checkpoint is {size} and takes about {saves.save_seconds:,.0f} s. "
        f"One is saved every {saves.save_interval:,} steps, and the last {KEPT} stay, with a "
        f"milestone every {saves.milestone_interval:,}. "
        f"The disk needs {spell_bytes(saves.disk_bytes)}."
    )


def spell_bytes(size: float) -> str:
    unit, name = (1e12, "TB") if size > 999e9 else (1e9, "GB") if size > 999e6 else (1e6, "MB")
    return f"{size / unit:,.3g} {name}"


def _round(value: float) -> int:
    """Find the nearest of 1, 2, 5, 10, 20, ..."""
    value = max(value, 1)
    power = 10 ** int(math.log10(value))
    return min((n * power for n in (1, 2, 5, 10)), key=lambda n: abs(math.log(n / value)))
