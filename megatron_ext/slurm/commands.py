"""Ask Slurm about the allocation that this process is in."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time

from megatron_ext.util.errors import UsageError

# What Slurm's commands say when its controller is busy or restarts.
PASSING_TROUBLE = r"timed out|Unable to contact|temporarily|Zero Bytes|in standby|[Cc]onnection"
PAUSES = (1, 2, 5, 10, 20, 40, 60, 60, 60)  # seconds


def ask(*command: str) -> str:
    """Run one of Slurm's commands, and return its output. A busy controller is asked again."""
    if shutil.which(command[0]) is None:
        raise UsageError(f"{command[0]} is not on PATH: this needs a machine of a Slurm cluster")
    for pause in (*PAUSES, 0):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not (result.returncode and re.search(PASSING_TROUBLE, result.stderr)):
            break
        time.sleep(pause)
    if result.returncode:
        raise UsageError(f"{' '.join(command)}: {result.stderr.strip()}")
    return result.stdout


def in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def allocated_nodes() -> list[str]:
    """List the job's nodes in the order of their ranks, which begins with this one if it can."""
    nodes, own = hostnames(os.environ["SLURM_JOB_NODELIST"]), os.environ.get("SLURMD_NODENAME", "")
    first = nodes.index(own) if own in nodes else 0
    return nodes[first:] + nodes[:first]


def own_job() -> str:
    """Name this job alone. The id of an array's last task also stands for the whole array."""
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ["SLURM_JOB_ID"]


def hostnames(nodes: str) -> list[str]:
    """Expand a list such as `n[1-3]`."""
    return ask("scontrol", "show", "hostnames", nodes).split()


def field(kind: str, name: str, key: str) -> str:
    """Read one entry of `scontrol show job` or `scontrol show node`, or "" if there is none."""
    found = re.search(rf"\s{key}=(\S*)", ask("scontrol", "show", kind, name))
    return found[1] if found else ""


def gpus_per_node() -> int | None:
    """Count the GPUs per node that the job asked for.

    An exclusive job is handed all of a node's GPUs, so the request counts first.
    """
    request = field("job", own_job(), "TresPerNode")
    asked = re.search(r"gpu(?::[^:,]+)?[:=](\d+)(?:,|$)", request)
    return int(asked[1] if asked else os.environ.get("SLURM_GPUS_ON_NODE", 0)) or None
