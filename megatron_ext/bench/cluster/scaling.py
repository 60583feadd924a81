"""Measure training speed on 1, 2, 4, ... nodes of one allocation."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from megatron_ext.bench.cluster.trials import REFUSED, TRAINED, Trials, parse_size_flags
from megatron_ext.config.presets import find_preset
from megatron_ext.slurm import commands as slurm
from megatron_ext.util.errors import UsageError

FORMAT_VERSION = 1


def doublings(most: int) -> list[int]:
    """List the powers of two below `most`, and then `most` itself."""
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def run(trials: Trials, node_counts: Sequence[int] | None) -> dict[str, Any]:
    available = len(slurm.allocated_nodes()) if slurm.in_allocation() else 1
    counts = sorted(set(node_counts or doublings(available)))
    if counts[-1] > available:
        raise UsageError(f"--nodes {counts[-1]} is more than the {available} here: ask sbatch")
    given = parse_size_flags(trials.flags)
    defaults = ["--micro-batch-size", str(find_preset(given.preset).micro_batch_size)]
    rows = []
    for nodes in counts:
        print(f"training on {nodes} of {available} nodes", file=sys.stderr, flush=True)
        rows.append({"nodes": nodes} | trials.run(defaults, nodes=nodes))
    # A layout may suit some of the sizes only.
    if all(row["outcome"] == REFUSED for row in rows):
        raise UsageError(rows[-1]["reason"])
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": "scaling",
        "mode": "strong" if given.global_batch_size else "weak",
        "flags": list(trials.flags),
        "steps": trials.steps,
        "rows": with_efficiency(rows),
    }


def with_efficiency(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add each row's speed per node, relative to that of the fewest nodes that trained."""
    speeds = [
        row["tokens_per_second"] / row["nodes"] if row["outcome"] == TRAINED else None
        for row in rows
    ]
    base = next(filter(None, speeds), None)
    return [
        row | {"efficiency": speed and speed / base}
        for row, speed in zip(rows, speeds, strict=True)
    ]
