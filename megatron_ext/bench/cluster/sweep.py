"""Choose the message sizes and process groups that the network benchmark times, without torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_ext.util.errors import UsageError

ANSWER = "figures: "
# This is how many times each collective passes the data around a ring.
PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1}
MOST_PARTNERS = 7


@dataclass(frozen=True)
class SweepConfig:
    """Holds the collectives and message sizes to time."""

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


def ranks_by_node(places: Sequence[tuple[str, str]], pairwise: bool) -> dict[str, list[int]]:
    """Group ranks by their (host, launcher). Launchers that share a host are numbered."""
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
    """List the process groups inside and between nodes, laid out like TP and DP groups."""
    found = {"intra": list(nodes), "inter": [list(rail) for rail in zip(*nodes, strict=True)]}
    found = {scope: groups for scope, groups in found.items() if len(groups[0]) > 1}
    if len(found) == 2:
        found["all"] = [[rank for node in nodes for rank in node]]
    return found


def pairings(hosts: Sequence[str]) -> list[list[tuple[str, str]]]:
    """Pair the nodes in rounds, so that a node has at most one partner in each."""
    seats = list(hosts)
    if len(seats) % 2:
        seats.append("")  # the node that faces this empty seat sits the round out
    rounds = []
    for _ in range(min(len(seats) - 1, MOST_PARTNERS)):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([pair for pair in facing if all(pair)])
        seats.insert(1, seats.pop())
    return rounds


def rates(collective: str, ranks: int, size: int, seconds: float) -> dict[str, Any]:
    """Compute bandwidths as nccl-tests does: `size` is the whole array's, not one shard's."""
    algorithm = size / seconds / 1e9
    return {
        "collective": collective,
        "ranks": ranks,
        "bytes": size,
        "seconds": seconds,
        "algorithm_gb_per_second": algorithm,
        "bus_gb_per_second": algorithm * PASSES[collective] * (ranks - 1) / ranks,
    }
