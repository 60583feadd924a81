"""The settings of one run. `resolve.py` makes them once, and nothing changes them afterwards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.origin import Origin
from megatron_ext.config.flags import Flags
from megatron_ext.config.run import Run
from megatron_ext.data.mixture import Mixture
from megatron_ext.objectives.base import Objective
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.source import Source
from megatron_ext.training.resolving.start import StartingPoint


@dataclass(frozen=True)
class Schedule:
    """The steps that this process takes, and when it gives up."""

    first_step: int
    last_step: int
    batches: BatchSchedule
    seq_length: int
    seed: int
    log_interval: int
    trains: bool  # or only evaluates
    on_divergence: str  # "stop", "rollback" or "continue"
    min_loss_scale: float | None  # in fp16
    timeout_after_first_step: float | None
    steps_to_skip: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Saving:
    """What goes into a checkpoint, and which checkpoints stay."""

    manifest: Manifest  # as of the start; a save fills in how far the run has come
    loads_optimizer: bool
    keep: int | None
    milestone_interval: int | None
    in_background: bool
    imported: Origin | None


@dataclass(frozen=True)
class DeviceChoices:
    """The device, and why the run's micro-batch, kernel and fast paths are what they are."""

    device: torch.device
    micro_batch_reason: str
    kernel_is_kept: bool  # from the checkpoint
    paths_are_kept: bool  # from the checkpoint, where `auto` would now take more
    scores_fit: bool  # the memory has room for a kernel that keeps `[s, s]` scores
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
        schedule, training = self.schedule, self.saving.manifest.training
        consumed = training.consumed_samples if training else 0
        steps = max(1, schedule.last_step - schedule.first_step)
        return schedule.batches.consumed_after(steps, consumed)
