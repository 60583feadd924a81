"""Ask Slurm which nodes are free, and when a job would start. Nothing is submitted."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from megatron_ext.bench.cluster.scaling import doublings
from megatron_ext.slurm import commands as slurm
from megatron_ext.util.errors import UsageError

FORMAT_VERSION = 1
KINDS = ("free", "partly_used", "busy", "unavailable")
COLUMNS = "Partition:|,Available:|,StateLong:|,Gres:|,GresUsed:|,NodeList:"


def run(partition: str | None, counts: Sequence[int] | None, flags: list[str]) -> dict[str, Any]:
    """List the partitions, and a start time for each node count. `flags` are sbatch's."""
    chosen = [f"--partition={partition}"] if partition else []
    partitions = _partitions(slurm.ask("sinfo", "--Node", "--noheader", "-O", COLUMNS, *chosen))
    if not partitions:
        raise UsageError(f"sinfo shows no nodes in {partition or 'any partition'}: see `sinfo -s`")
    asked = partitions if partition else [p for p in partitions if p["default"]] or partitions
    counts = sorted(set(counts or doublings(max(row["nodes"] for row in asked))))
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": "availability",
        "time": _local(time.time()),
        "flags": chosen + flags,
        "partitions": partitions,
        "rows": [_start(nodes, chosen + flags) for nodes in counts],
    }


def node_kind(state: str) -> str:
    """Map sinfo's state to one of `KINDS`. A suffix marks a silent or rebooting node."""
    name = state.rstrip("~#+-")
    if name in ("allocated", "completing", "planned") or state == "idle-":
        return "busy"
    return {"idle": "free", "mixed": "partly_used"}.get(name, "unavailable")


def gpu_count(gres: str) -> int:
    """Count the GPUs in one of sinfo's GRES strings, such as `gpu:v100:4(S:0-1)`."""
    without_places = re.sub(r"\([^)]*\)", "", gres)
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^,]*:)?(\d+)(?=,|$)", without_places)))


def _partitions(listing: str) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for line in listing.splitlines():
        name, available, state, gres, used, _ = (cell.strip() for cell in line.split("|"))
        empty = {"partition": name.rstrip("*"), "default": name.endswith("*")}
        row = rows.setdefault(name, empty | dict.fromkeys(("nodes", *KINDS, "free_gpus"), 0))
        kind = node_kind(state) if available == "up" else "unavailable"
        row["nodes"] += 1
        row[kind] += 1
        if kind in ("free", "partly_used"):
            row["free_gpus"] += gpu_count(gres) - gpu_count(used)
    return sorted(rows.values(), key=lambda row: row["partition"])


def _start(nodes: int, flags: Sequence[str]) -> dict[str, Any]:
    """Ask sbatch when a job of this many nodes would start, or why it would be refused."""
    # --test-only comes first, where no word of the user's can turn it into a script's argument.
    command = ["sbatch", "--test-only", "--exclusive", *flags, f"--nodes={nodes}", "--wrap=true"]
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    answer = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=environment
    ).stderr
    row = {"nodes": nodes} | dict.fromkeys(("start", "wait_seconds", "partition", "reason"))
    if found := re.search(r"to start at (\d+) .* in partition (\S+)", answer):
        wait = max(0, int(found[1]) - round(time.time()))
        return row | {"start": _local(int(found[1])), "wait_seconds": wait, "partition": found[2]}
    if "allocation failure: " not in answer:
        raise UsageError(f"{' '.join(command)}: {answer.strip()}")
    reasons = re.findall(r"(?:error|allocation failure): (.*)", answer)
    return row | {"reason": "; ".join(reasons)}


def _local(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
