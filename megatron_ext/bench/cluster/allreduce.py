"""The network benchmark: who talks to whom, and what the times mean. No torch."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from megatron_ext.slurm import commands as slurm
from megatron_ext.slurm import started
from megatron_ext.slurm.launch import start_ranks
from megatron_ext.util.errors import UsageError

FORMAT_VERSION = 1
ANSWER = "figures: "
PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1}  # of the data around a ring
MOST_PARTNERS = 7
SLOW_SHARE = 0.8


@dataclass(frozen=True)
class Plan:
    collectives: Sequence[str] = tuple(PASSES)
    min_bytes: int | None = None
    max_bytes: int | None = None
    rounds: int = 5
    pairwise: bool = False

    def __post_init__(self) -> None:
        if self.min_bytes and self.max_bytes and self.min_bytes > self.max_bytes:
            raise UsageError("--min-bytes is larger than --max-bytes")
        if self.pairwise and "all-reduce" not in self.collectives:
            raise UsageError("--pairwise times all-reduce alone: leave out --collectives")

    def sizes(self, default_max: int) -> list[int]:
        last = self.max_bytes or max(default_max, self.min_bytes or 0)
        sizes = [self.min_bytes or min(1024, last)]
        while sizes[-1] < last:
            sizes.append(min(4 * sizes[-1], last))
        return sizes


def run(plan: Plan, per_node: int | None, nominal_gbit: float | None) -> dict[str, Any] | None:
    """Joins the ranks that this process is one of, or starts them. None on all but rank 0."""
    if started.as_rank():
        if per_node:
            raise UsageError("torchrun or srun has started the ranks: leave out --nproc-per-node")
        started.translate_srun()
        from megatron_ext.bench.cluster.collectives import measure

        figures = measure(plan)
    else:
        figures = _from_new_ranks(plan, per_node)
    return figures and summarize(figures | {"rounds": plan.rounds}, nominal_gbit)


def _from_new_ranks(plan: Plan, per_node: int | None) -> dict[str, Any]:
    if not (per_node or slurm.in_allocation()):
        import torch

        per_node = torch.cuda.device_count() or 2
    program = ["-m", "megatron_ext.bench.cluster.collectives", json.dumps(asdict(plan))]
    environment = started.child_environment()
    with start_ranks(program, per_node=per_node, stdout=subprocess.PIPE, env=environment) as ranks:
        _, found, answer = os.fsdecode(ranks.communicate()[0]).partition(ANSWER)
    if ranks.returncode or not found:
        raise UsageError(f"the ranks ended with status {ranks.returncode}: see their output above")
    figures = json.loads(answer.splitlines()[0])
    if "error" in figures:
        raise UsageError(figures["error"])
    return figures


def ranks_by_node(places: Sequence[tuple[str, str]], pairwise: bool) -> dict[str, list[int]]:
    """`places` has each rank's host and launcher. Launchers that share a host are numbered."""
    nodes: dict[str, list[int]] = {}
    is_unique = len({host for host, _ in places}) == len(set(places))
    for rank, (host, launcher) in enumerate(places):
        nodes.setdefault(host if is_unique else f"{host}/{launcher}", []).append(rank)
    if len(places) < 2:
        raise UsageError("one rank has no one to talk to: use more nodes or --nproc-per-node 2")
    if pairwise and len(nodes) < 2:
        raise UsageError("--pairwise compares nodes, and there is one: ask sbatch for more")
    if len(set(map(len, nodes.values()))) > 1:
        raise UsageError("the nodes have different numbers of ranks: set --ntasks-per-node")
    return nodes


def scopes(nodes: Sequence[list[int]]) -> dict[str, list[list[int]]]:
    """The groups that run at the same time, as tensor- and data-parallel groups do."""
    found = {"intra": list(nodes), "inter": [list(rail) for rail in zip(*nodes, strict=True)]}
    found = {scope: groups for scope, groups in found.items() if len(groups[0]) > 1}
    if len(found) == 2:
        found["all"] = [[rank for node in nodes for rank in node]]
    return found


def pairings(hosts: Sequence[str]) -> list[list[tuple[str, str]]]:
    """Rounds of a tournament, in each of which a node has at most one partner."""
    seats = [*hosts, *[""] * (len(hosts) % 2)]
    rounds = []
    for _ in range(min(len(seats) - 1, MOST_PARTNERS)):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([pair for pair in facing if all(pair)])
        seats.insert(1, seats.pop())
    return rounds


def rates(collective: str, ranks: int, size: int, seconds: float) -> dict[str, Any]:
    """As nccl-tests defines them: `size` is that of the whole array, not of one rank's part."""
    algorithm = size / seconds / 1e9
    return {
        "collective": collective,
        "ranks": ranks,
        "bytes": size,
        "seconds": seconds,
        "algorithm_gb_per_second": algorithm,
        "bus_gb_per_second": algorithm * PASSES[collective] * (ranks - 1) / ranks,
    }


def summarize(figures: dict[str, Any], nominal_gbit: float | None) -> dict[str, Any]:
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
    """A slow node is slow with its best partner too. None where fewer than three were paired."""
    best: dict[str, float] = {}
    for pair in pairs:
        for host in pair["hosts"]:
            best[host] = max(best.get(host, 0), pair["link_gbit_per_second"])
    if len(best) < 3:
        return None
    usual = statistics.median_high(best.values())
    return sorted(host for host, rate in best.items() if rate < SLOW_SHARE * usual)
