"""The settings of one run, which `resolve.py` makes once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megatron_ext.checkpoint.lora import AdaptedBase
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.origin import Origin
from megatron_ext.config.course import Course
from megatron_ext.config.flags import Flags
from megatron_ext.config.run import Run
from megatron_ext.data.mixture import Mixture
from megatron_ext.objectives.base import Objective
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.source import Source
from megatron_ext.training.resolving.start import StartingPoint


@dataclass
class Schedule:
    """The steps that this process takes, and when it gives up. Only a rollback changes it."""

    first_step: int
    course: Course
    batches: BatchSchedule
    seq_length: int
    seed: int
    log_interval: int
    trains: bool  # or only evaluates
    on_divergence: str  # "stop", "rollback" or "continue"
    min_loss_scale: float | None  # in fp16
    timeout_after_first_step: float | None
    has_left_start: bool = False  # for an earlier step, so that `first_step` will be trained anew

    @property
    def last_step(self) -> int:
        return self.course.last_step

    def is_start(self, step: int) -> bool:
        """Tell whether the state after this step is the one that the job began with."""
        return step == self.first_step and not self.has_left_start


@dataclass(frozen=True)
class Saving:
    """What goes into a checkpoint, and which checkpoints stay."""

    manifest: Manifest  # as of the start; a save fills in how far the run has come
    loads_optimizer: bool
    keep: int | None
    in_background: bool
    imported: Origin | None
    base: AdaptedBase | None  # under LoRA


@dataclass(frozen=True)
class DeviceChoices:
    """The device, and why the run's micro-batch, kernel and fast paths are what they are."""

    device: torch.device
    micro_batch_reason: str
    kernel_is_kept: bool  # from the checkpoint
    scores_fit: bool  # the memory has room for a kernel that keeps `[s, s]` scores
    graphs_fit: Callable[[str], bool]  # it has room for CUDA graphs beside this kernel
    made_for: dict[str, Any]  # what the choices depend on, so that a resume can keep them


@dataclass(frozen=True)
class Settings:
    """A run, and what surrounds it: its folder, its data, its schedule and its checkpoints."""

    run: Run
    flags: Flags  # with every default and decision filled in, for an engine to translate
    folder: RunFolder
    start: StartingPoint | None
    source: Source
    schedule: Schedule
    saving: Saving
    choices: DeviceChoices
    mixture: Mixture

    @property
    def objective(self) -> Objective:
        return self.saving.manifest.objective

    @property
    def train_samples(self) -> int:
        """The samples that the run will have read by its last step."""
        schedule = self.schedule
        return schedule.course.samples_after(max(schedule.last_step, schedule.first_step + 1))
