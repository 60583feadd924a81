"""What a dry run is asked. This needs no torch, since the command line reads it too."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

DEFAULT_WARNING = 60  # Slurm's seconds for a `--signal` that names none


@dataclass(frozen=True)
class Request:
    """A job's training flags, and the nodes that it would run on."""

    words: list[str]
    cluster: str  # a profile's name, or a file
    nodes: int
    per_node: int | None  # ranks; by default one for each GPU
    warning_seconds: int | None  # before the time limit: 0 for none, and None if it is not known


def sbatch_option(job_file: Path, *names: str) -> str | None:
    """Return the last value of an option in a job file's `#SBATCH` lines."""
    lines = re.findall(r"^#SBATCH\s[^#\n]*", job_file.read_text(errors="replace"), re.MULTILINE)
    values = re.findall(rf"\s(?:{'|'.join(names)})[= ] *[\"']?([^\s\"']+)", " ".join(lines))
    return values[-1] if values else None


def gpus_per_node(job_file: Path) -> int | None:
    """Return the GPUs that a job asks for on each node, as in `--gres=gpu:v100:4`."""
    asked = sbatch_option(job_file, "--gres", "--gpus-per-node") or ""
    found = re.search(r"gpu:(?:[^:,]+:)?(\d+)(?:,|$)|^(?:[^:,]+:)?(\d+)$", asked)
    return int(found[1] or found[2]) if found else None


def warning_seconds(job_file: Path) -> int:
    """Return how long before its time limit Slurm signals the job, or 0 if it does not."""
    if (signal := sbatch_option(job_file, "--signal")) is None:
        return 0
    seconds = signal.partition("@")[2]
    return int(seconds) if seconds.isdecimal() else DEFAULT_WARNING
