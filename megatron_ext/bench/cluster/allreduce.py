"""Benchmark the network: start the ranks, and turn their times into link rates.

Importing this module does not import torch.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from megatron_ext.bench.cluster.sweep import ANSWER, SweepConfig
from megatron_ext.slurm import commands as slurm
from megatron_ext.slurm import started
from megatron_ext.slurm.launch import start_ranks
from megatron_ext.util.errors import UsageError

FORMAT_VERSION = 1
SLOW_SHARE = 0.8


def run(
    config: SweepConfig, per_node: int | None, nominal_gbit: float | None
) -> dict[str, Any] | None:
    """Measure as one of the ranks already started, or start them.

    Only rank 0 gets the figures; the others get None.
    """
    if started.as_rank():
        if per_node:
            raise UsageError("torchrun or srun has started the ranks: leave out --nproc-per-node")
        started.translate_srun()
        from megatron_ext.bench.cluster.collectives import measure

        figures = measure(config)
    else:
        figures = _from_new_ranks(config, per_node)
    return figures and summarize(figures | {"rounds": config.rounds}, nominal_gbit)


def _from_new_ranks(config: SweepConfig, per_node: int | None) -> dict[str, Any]:
    if not (per_node or slurm.in_allocation()):
        import torch

        per_node = torch.cuda.device_count() or 2
    program = ["-m", "megatron_ext.bench.cluster.collectives", json.dumps(asdict(config))]
    environment = started.child_environment()
    with start_ranks(program, per_node=per_node, stdout=subprocess.PIPE, env=environment) as ranks:
        _, found, answer = os.fsdecode(ranks.communicate()[0]).partition(ANSWER)
    if ranks.returncode or not found:
        raise UsageError(f"the ranks ended with status {ranks.returncode}: see their output above")
    figures = json.loads(answer.splitlines()[0])
    if "error" in figures:
        raise UsageError(figures["error"])
    return figures


def summarize(figures: dict[str, Any], nominal_gbit: float | None) -> dict[str, Any]:
    """Add link rates, their share of the nominal rate, and the slow hosts to the figures."""
    for row in figures["rows"] + figures["pairs"]:
        scope = row.get("scope", "inter")
        # The groups between nodes all pass through each node's network at once.
        link = 8 * row["bus_gb_per_second"] * (row["groups"] if scope == "inter" else 1)
        is_rated = scope != "intra" or len(figures["hosts"]) == 1
        row["link_gbit_per_second"] = link
        row["nominal_share"] = link / nominal_gbit if nominal_gbit and is_rated else None
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": "allreduce",
        "nominal_gbit_per_second": nominal_gbit,
        **figures,
        "slow_hosts": slow_hosts(figures["pairs"]),
    }


def slow_hosts(pairs: Sequence[dict[str, Any]]) -> list[str] | None:
    """List the nodes that are slow even with their best partner.

    With fewer than three nodes there is no telling, and the result is None.
    """
    best: dict[str, float] = {}
    for pair in pairs:
        for host in pair["hosts"]:
            best[host] = max(best.get(host, 0), pair["link_gbit_per_second"])
    if len(best) < 3:
        return None
    usual = statistics.median_high(best.values())
    return sorted(host for host, rate in best.items() if rate < SLOW_SHARE * usual)
