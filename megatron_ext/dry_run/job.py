"""A whole dry run: settle the job as the trainer would, look for problems, and run its stages."""

from __future__ import annotations

import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from megatron_ext.config.flags import Flags
from megatron_ext.dry_run import figures, problems
from megatron_ext.dry_run.problems import Problems
from megatron_ext.dry_run.rank import run_stage
from megatron_ext.dry_run.request import Request
from megatron_ext.planner.cluster_file import load_cluster
from megatron_ext.planner.hardware import GIB, Cluster
from megatron_ext.planner.job import Job
from megatron_ext.simulation import simulate
from megatron_ext.simulation.gpu import MODELS, SimulatedGpu
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.flags.checks import out_of_range
from megatron_ext.training.flags.parser import parse_flags
from megatron_ext.training.processes.device import DeviceFacts
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.resolve import mistakes_of_a_new_run, resolve, resolve_source
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.resolving.start import StartingPoint, find_start

# With these the trainer would write outside its run folder, run a command or report to a service.
WRITING_FLAGS = (
    "data_cache_path",
    "notify",
    "tensorboard_dir",
    "wandb_project",
    "wandb_save_dir",
    "config_logger_dir",
    "enable_one_logger",
    "otel_enabled",
    "profile",
    "use_pytorch_profiler",
    "record_memory_history",
    "dump_param_to_param_group_map",
    "flight_recorder_dump_path",
)


def dry_run(request: Request) -> dict[str, Any]:
    """Return the figures of a dry run. Nothing is written but into a temporary folder."""
    cluster = load_cluster(request.cluster)
    cluster = replace(cluster, gpus_per_node=request.per_node or cluster.gpus_per_node)
    ranks = request.nodes * cluster.gpus_per_node
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_RANK="0")
    found = Problems()
    problems.check_build(found, MODELS[cluster.gpu.name])
    gpu = simulate(cluster.gpu.name, gib=cluster.capacity / GIB, is_hollow=True)
    with tempfile.TemporaryDirectory(prefix="sagpt-dry-run-") as scratch:
        flags = _read_flags(found, request.words)
        folder = RunFolder.from_flags(flags)
        settings = _settle(found, flags, Path(scratch), ranks, gpu)
        job, stages = settings and Job.on(cluster, settings.run), []
        if settings and job:
            problems.check_disk(found, settings, folder)
            if problems.can_simulate(found, settings):
                stages = _run_stages(found, settings, job, gpu)
            if stages:
                job = replace(job, kernel=stages[0].kernel)
            with found.catching("simulation"):  # the planner may be unable to price the job
                problems.check_warning(found, job, settings.saving, request.warning_seconds)
    measured = figures.UNMEASURED
    if settings and job and stages:
        measured = figures.describe(job, stages, settings.saving.in_background, found)
    return {
        "cluster": _name(cluster),
        "nodes": request.nodes,
        **measured,
        "problems": [asdict(problem) for problem in found.problems],
        "notes": found.notes,
    }


def _name(cluster: Cluster) -> str:
    return f"{cluster.gpus_per_node} x {cluster.gpu.name} of {cluster.gpu_memory_gib:g} GiB"


def _read_flags(found: Problems, words: list[str]) -> Flags:
    """Return the flags. After a mistake, return those that can be read, to check the rest."""
    with found.catching("flags"):
        return read_command_line(words)
    with found.catching("flags"):
        flags = parse_flags(words)[0]
        return flags.without(*out_of_range(flags))
    return parse_flags([])[0]


def _settle(
    found: Problems, flags: Flags, scratch: Path, ranks: int, gpu: SimulatedGpu
) -> Settings | None:
    """Resolve the settings from the real run folder, for a run in `scratch`.

    Each check goes on without what an earlier one could not find, so that all problems show.
    """
    real, folder = RunFolder.from_flags(flags), RunFolder(scratch, scratch / "checkpoints")
    folder.checkpoints.mkdir()
    flags_are_sound, start, source = not found.has("flags"), None, None
    problems.check_folder(found, real)
    flags = flags.without(*(name for name in WRITING_FLAGS if name in flags.given))
    with found.catching("checkpoint"):
        start = find_start(flags, real.checkpoints)
        problems.check_checkpoint(found, start)
    if start is None and not found.has("checkpoint"):
        if flags.lora_rank:
            found.notes.append("the real job needs --pretrained-checkpoint for its --lora-rank")
        for mistake in mistakes_of_a_new_run(flags, ranks):
            found.add("flags", mistake)
    with found.catching("corpus"):
        source = resolve_source(flags, folder, start, ranks)
    if source and flags_are_sound and (start or not found.has("checkpoint")):
        with found.catching("flags"):
            return resolve(flags, folder, start, source, ranks, _device_facts(gpu, start))
    return None


def _device_facts(gpu: SimulatedGpu, start: StartingPoint | None) -> DeviceFacts:
    """Describe the GPU, under the stored run's name for it, so that a resume keeps its choices."""
    choices = start.training.choices if start and start.training else {}
    stored_name = choices.get("made_for", {}).get("device", "")
    name = stored_name if gpu.model.name in stored_name else gpu.name
    return DeviceFacts(gpu.device, name, gpu.model.capability, *torch.cuda.mem_get_info())


def _run_stages(found: Problems, settings: Settings, job: Job, gpu: SimulatedGpu) -> list[Any]:
    """Run one rank of each different kind of pipeline stage, or of all if they are uneven."""
    layout, stages = job.layout, []
    positions = sorted(stage.position for stage in job.stages)
    with found.catching("flags"):
        for position in positions if layout.even_stages else range(layout.pp):
            stages.append(run_stage(settings, job, gpu, position))
        return stages
    return []
