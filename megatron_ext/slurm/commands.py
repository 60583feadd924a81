"""Ask Slurm about the allocation that this process is in."""

from __future__ import annotations

import os
import re
import shutil
import subprocess

from megatron_ext.util.errors import UsageError


def ask(*command: str) -> str:
    """Run one of Slurm's commands, and return its output."""
    if shutil.which(command[0]) is None:
        raise UsageError(f"{command[0]} is not on PATH: this needs a machine of a Slurm cluster")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise UsageError(f"{' '.join(command)}: {result.stderr.strip()}")
    return result.stdout


def in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def allocated_nodes() -> list[str]:
    return hostnames(os.environ["SLURM_JOB_NODELIST"])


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
    request = field("job", os.environ["SLURM_JOB_ID"], "TresPerNode")
    asked = re.search(r"gpu(?::[^:,]+)?[:=](\d+)(?:,|$)", request)
    return int(asked[1] if asked else os.environ.get("SLURM_GPUS_ON_NODE", 0)) or None
