"""Detect whether this process runs alone, or as a rank under torchrun or srun."""

from __future__ import annotations

import os

from megatron_ext.slurm import commands as slurm


def as_rank() -> bool:
    """Tell whether torchrun or srun started this as a rank. A step of one task is not one."""
    return "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def child_environment() -> dict[str, str]:
    """Build the environment for new ranks. A nested step must overlap, or it waits for ever."""
    return os.environ | ({"SLURM_OVERLAP": "1"} if "SLURM_STEP_ID" in os.environ else {})


def translate_srun() -> None:
    """Give a task of srun the variables that torchrun would have set."""
    env = os.environ
    if "RANK" in env:
        return
    import torch

    first = slurm.ask("scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
    env.setdefault("MASTER_ADDR", slurm.field("node", first, "NodeAddr"))
    # The tasks cannot agree on a free port before they have met. These lie below Linux's own range.
    step = 16 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])
    env.setdefault("MASTER_PORT", str(20000 + step % 10000))
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    env["GROUP_RANK"] = env["SLURM_NODEID"]
    # With --gpus-per-task, each task sees its own GPU alone.
    env["LOCAL_RANK"] = "0" if torch.cuda.device_count() == 1 else env["SLURM_LOCALID"]
