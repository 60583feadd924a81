"""Finding what would stop a job, or cost it its work, without stopping at the first."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_ext.checkpoint.checksums import DamageError, check_shard_files
from megatron_ext.checkpoint.folders import saved_steps, suspects
from megatron_ext.checkpoint.manifest import WHOLE_CHECK_BYTES, way_back
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.doctor.facts import DetectedGpu, Facts, Stack
from megatron_ext.doctor.verdict import gpu_problems
from megatron_ext.models.architecture import model_class
from megatron_ext.ops import native
from megatron_ext.planner.job import Job
from megatron_ext.planner.saving import SPARED, plan_saves, spell_bytes
from megatron_ext.planner.timing import step_time
from megatron_ext.simulation.gpu import Model
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.settings import Saving, Settings
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError, describe
from megatron_ext.util.markers import stop_file


@dataclass(frozen=True)
class Problem:
    kind: str  # flags, corpus, checkpoint, folder, disk, warning, build, memory or simulation
    message: str  # the cause and its fix


class Problems:
    """Collects the problems, and notes on what a dry run cannot know."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.notes: list[str] = []

    def add(self, kind: str, message: str) -> None:
        if all(message != problem.message for problem in self.problems):
            self.problems.append(Problem(kind, message))

    def has(self, kind: str) -> bool:
        return any(problem.kind == kind for problem in self.problems)

    @contextlib.contextmanager
    def catching(self, kind: str) -> Iterator[None]:
        """Turn each line of a refusal into a problem, and go on after the block."""
        try:
            yield
        except NotSimulatedError as error:
            self.add("simulation", str(error))
        except (UsageError, OSError) as error:
            for line in describe(error).splitlines():
                self.add(kind, line)


class NotSimulatedError(UsageError):
    """The simulated GPU cannot run this job, which says nothing about the real one."""


def check_build(found: Problems, model: Model) -> None:
    """Check that torch and the kernels have code for the cluster's GPU."""
    major, minor = model.capability
    stack = Stack(torch=str(torch.__version__))
    if torch.version.cuda:
        stack.torch_targets = (torch._C._cuda_getArchFlags() or "").split()
    stack.gpus = [DetectedGpu(model.name, 10 * major + minor, None)]
    with found.catching("build"):
        stack.built = list(native.cuda_architectures())
    for diagnosis in gpu_problems(Facts({}, stack)):
        found.add("build", f"{diagnosis.what}. To mend that:\n{diagnosis.fix}")


def check_folder(found: Problems, folder: RunFolder) -> None:
    """Check that the job could write its folders, and that no file tells it to stop."""
    if stop := stop_file(folder.path):
        found.add("folder", f"{stop} exists, so the job would end at once: delete it")
    for path in (folder.path, folder.checkpoints):
        existing = _nearest_existing(path)
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            found.add(
                "folder", f"{existing} is no folder that you can write: choose --run-dir anew"
            )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def check_checkpoint(found: Problems, start: StartingPoint | None) -> None:
    """Check the tensors of the checkpoint that the job starts from, unless they are too large."""
    if start is None:
        return
    how = f"resumes at step {start.step:,} from" if start.resumes else "takes its weights from"
    found.notes.append(f"The job {how} {start.folder}.")
    names = list(start.manifest.files)
    if sum(start.manifest.files.values()) > WHOLE_CHECK_BYTES:
        names = list(suspects(start.folder))
        found.notes.append("Its files have the right sizes, and are too large to hash here.")
    try:
        check_shard_files(start.folder, names)
    except DamageError as error:
        advice = way_back(start.folder) or ": copy it again, or start from another"
        found.add("checkpoint", f"the checkpoint is damaged: {error}{advice}")


def check_disk(found: Problems, settings: Settings, folder: RunFolder) -> None:
    """Check that the disk has room for the most checkpoints that the job will hold at a time."""
    flags, run, saving, schedule = settings.flags, settings.run, settings.saving, settings.schedule
    if not schedule.trains:
        return
    size = 4 * run.shape.parameter_count() if flags.no_save_optim else run.checkpoint_bytes
    first, last = schedule.first_step, schedule.last_step
    count = max(0, math.ceil(last / flags.save_interval) - first // flags.save_interval)
    if saving.keep:  # one more exists while it is written, and those on the disk are replaced
        apart = schedule.course.milestone_interval
        milestones = last // apart - first // apart if apart else 0
        replaced = min(saving.keep + SPARED, len(saved_steps(folder.checkpoints)))
        count = min(count, milestones + saving.keep + SPARED + 1 - replaced)
    free = shutil.disk_usage(_nearest_existing(folder.checkpoints)).free
    if count * size > free:
        found.add(
            "disk",
            f"{count:,} checkpoints of {spell_bytes(size)} need {spell_bytes(count * size)}, and "
            f"{folder.checkpoints} has {spell_bytes(free)} free: give --run-dir or --save a larger "
            "disk, or keep fewer with --keep-checkpoints and --save-retain-interval",
        )


def check_warning(found: Problems, job: Job, saving: Saving, seconds: int | None) -> None:
    """Check that Slurm warns of the time limit early enough for a step and a save."""
    step = step_time(job).seconds
    save = plan_saves(job, step, 1).save_seconds
    saves = "a save"
    if saving.in_background:  # an exit first waits for the save that is under way
        saves, save = "two saves", 2 * save
    needed = f"a step and {saves} are predicted to take {step:,.0f} s and {save:,.0f} s"
    line = f"#SBATCH --signal=B:USR1@{60 * math.ceil(2 * (step + save) / 60)}"
    if seconds is None:
        found.notes.append(f"No sbatch file gave the warning time: {needed}, so use `{line}`.")
    elif seconds < step + save:
        warning = f"{seconds:,} s before" if seconds else "of nothing before"
        found.add("warning", f"Slurm warns the job {warning} its limit, and {needed}: use `{line}`")


def can_simulate(found: Problems, settings: Settings) -> bool:
    """Refuse, by name, what one rank on a hollow GPU cannot do."""
    run = settings.run
    state = find_optimizer(run.optimizer).state_bytes(run.optimizer_options)
    refused = {
        f"--engine {run.engine}": not run.engine_facts.runs_dry,
        "--skip-train": not settings.schedule.trains,
        f"--optimizer {run.optimizer}, which declares no `state_bytes`": state is None,
        f"--architecture {run.shape.architecture} in a pipeline, whose stages exchange shapes": (
            model_class(run.shape).any_length and run.layout.pp > 1
        ),
    }
    for name in filter(refused.get, refused):
        found.add("simulation", f"a dry run cannot simulate {name}: see `sagpt plan predict`")
    return not any(refused.values())
