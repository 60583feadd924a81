"""Detect whether this process runs alone, or as a rank under torchrun or srun."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from megatron_ext.slurm import commands as slurm
from megatron_ext.util.errors import UsageError

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Open MPI, MVAPICH, MPICH and Intel MPI put the number of processes in these variables.
MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
LAUNCHERS = "start it with torchrun, srun or `sagpt launch`"


def as_rank() -> bool:
    """Tell whether torchrun or srun started this as a rank. A step of one task is not one."""
    return "RANK" in os.environ or _srun_tasks() > 1


def find_other_ranks() -> None:
    """Make sure that a process that is one of several has torchrun's variables.

    A process that could not find the others would train alone, so it is refused.
    """
    env = os.environ
    if "RANK" not in env:
        _refuse_mpirun()
        if as_rank():
            translate_srun()
    missing = [name for name in TORCHRUN_VARIABLES if name not in env]
    if missing and ("RANK" in env or env.get("WORLD_SIZE", "1") != "1"):
        raise UsageError(
            f"RANK or WORLD_SIZE is set, but not {', '.join(missing)}, so this process cannot "
            f"find the other ranks: {LAUNCHERS}"
        )


def _srun_tasks() -> int:
    if "SLURM_PTY_PORT" in os.environ:  # a shell from `srun --pty`, which runs in one task only
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _refuse_mpirun() -> None:
    for name in MPI_SIZES:
        size = int(os.environ.get(name, 1))
        is_from_srun = name == "PMI_SIZE" and size == int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
        if size > 1 and not is_from_srun:
            raise UsageError(
                f"this is one of {size} MPI processes ({name}), and each would train alone: "
                f"{LAUNCHERS}, or set {', '.join(TORCHRUN_VARIABLES)} and LOCAL_RANK"
            )


def own_command() -> list[str]:
    """Return the command that started the whole job, or nothing where it spans nodes or Slurm."""
    if "SLURM_STEP_ID" in os.environ or os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        return []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
    return [] if as_rank() else list(sys.orig_argv)


def child_environment() -> dict[str, str]:
    """Build the environment for new ranks. A nested step must overlap, or it waits for ever."""
    return os.environ | ({"SLURM_OVERLAP": "1"} if "SLURM_STEP_ID" in os.environ else {})


def translate_srun() -> None:
    """Give a task of srun the variables that torchrun would have set."""
    env = os.environ
    if "RANK" in env:
        return
    import torch

    if "MASTER_ADDR" not in env:
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
        first = slurm.ask("scontrol", "show", "hostnames", nodes).split()[0]
        env["MASTER_ADDR"] = slurm.field("node", first, "NodeAddr")
    # The tasks cannot agree on a free port before they have met. These lie below Linux's own range.
    step = 16 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])
    env.setdefault("MASTER_PORT", str(20000 + step % 10000))
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    env["GROUP_RANK"] = env["SLURM_NODEID"]
    # With --gpus-per-task, each task sees its own GPU alone.
    env["LOCAL_RANK"] = "0" if torch.cuda.device_count() == 1 else env["SLURM_LOCALID"]
