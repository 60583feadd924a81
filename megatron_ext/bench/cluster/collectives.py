"""Time collectives. Every rank runs this, and all get the same figures."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.bench.cluster import sweep
from megatron_ext.bench.timing import hardware_name, synchronize
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.util.errors import UsageError

TIMEOUT = timedelta(minutes=10)
ROUND_SECONDS, MOST_CALLS = 0.05, 20
DEFAULT_MAX_BYTES = {"cpu": 2**24, "cuda": 2**30}

# torch 2.14 deprecates the names that 2.10 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def measure(config: sweep.SweepConfig) -> dict[str, Any] | None:
    """Time the collectives. Return the figures on rank 0, and None elsewhere."""
    ranks = Ranks(TIMEOUT)
    try:
        figures = _CollectiveTimer(config, ranks).run()
    except SharedError:
        if ranks.rank == 0:
            raise
        figures = {}
    finally:
        dist.destroy_process_group()
    return figures if ranks.rank == 0 else None


class _CollectiveTimer:
    def __init__(self, config: sweep.SweepConfig, ranks: Ranks) -> None:
        self.config, self.ranks = config, ranks
        self.device = ranks.together(ranks.claim_device)
        self.nodes = ranks.together(lambda: sweep.ranks_by_node(ranks.nodes, config.pairwise))
        self.per_node = ranks.size // len(self.nodes)
        self.sizes = config.sizes(DEFAULT_MAX_BYTES[self.device.type])

    def run(self) -> dict[str, Any]:
        return {
            "backend": self.ranks.backend,
            "hardware": hardware_name(self.device),
            "torch": str(torch.__version__),
            "hosts": list(self.nodes),
            "ranks_per_node": self.per_node,
            "rows": [] if self.config.pairwise else list(self._sweep()),
            "pairs": list(self._pairs()) if self.config.pairwise else [],
        }

    def _sweep(self) -> Iterator[dict[str, Any]]:
        for scope, groups in sweep.scopes(list(self.nodes.values())).items():
            with self._own_group(groups) as group:
                for name in self.config.collectives:
                    for size in self.sizes:
                        row = self._time(name, size, group, groups, list(range(self.ranks.size)))
                        yield {"scope": scope, "groups": len(groups)} | row[0]

    def _pairs(self) -> Iterator[dict[str, Any]]:
        for pairs in sweep.pairings(list(self.nodes)):
            members = [[self.nodes[host] for host in pair] for pair in pairs]
            groups = [list(rail) for both in members for rail in zip(*both, strict=True)]
            with self._own_group(groups) as group:
                timed = [first + second for first, second in members]
                rows = self._time("all-reduce", self.sizes[-1], group, groups, *timed)
            for pair, row in zip(pairs, rows, strict=True):
                yield {"hosts": list(pair), "groups": self.per_node} | row

    @contextlib.contextmanager
    def _own_group(self, groups: list[list[int]]) -> Iterator[Any]:
        """Yield this rank's group or None, then destroy it, since NCCL groups hold GPU memory."""
        own = None
        for members in groups:
            group = dist.new_group(members, timeout=TIMEOUT)
            if self.ranks.rank in members:
                own = group
        yield own
        self.ranks.barrier()
        if own is not None:
            dist.destroy_process_group(own)

    def _time(
        self, name: str, size: int, group: Any, groups: list[list[int]], *timed: list[int]
    ) -> list[dict[str, Any]]:
        """Time a collective, and return a row for each list of ranks in `timed`.

        A round takes as long as its slowest rank.
        """
        count = len(groups[0])
        shard_size = max(1, size // 4 // count)
        call = self.ranks.together(
            lambda: (lambda: None) if group is None else self._checked(name, shard_size, group)
        )
        slowest = max(self.ranks.gather(self._seconds(call, 1)))
        calls = max(1, min(MOST_CALLS, int(ROUND_SECONDS / slowest)))
        times = self.ranks.gather([self._seconds(call, calls) for _ in range(self.config.rounds)])
        rows = []
        for members in timed:
            rounds = zip(*(times[rank] for rank in members), strict=True)
            seconds = statistics.median(map(max, rounds))
            rows.append(sweep.rates(name, count, 4 * shard_size * count, seconds))
        return rows

    def _checked(self, name: str, shard_size: int, group: Any) -> Callable[[], object]:
        """Build a collective's call, and check its result once, which also opens connections."""
        count, own = dist.get_world_size(group), dist.get_rank(group) + 1.0
        whole = torch.full((count * shard_size,), own, device=self.device)
        shard = torch.full((shard_size,), own, device=self.device)
        call = {
            "all-reduce": functools.partial(dist.all_reduce, whole, group=group),
            "all-gather": functools.partial(_all_gather, whole, shard, group=group),
            "reduce-scatter": functools.partial(_reduce_scatter, shard, whole, group=group),
        }[name]
        call()
        if name == "all-gather":
            right = torch.arange(1, count + 1, device=self.device) == whole.view(count, -1).T
        else:
            right = (whole if name == "all-reduce" else shard) == count * (count + 1) / 2
        if not right.all():
            host = self.ranks.nodes[self.ranks.rank][0]
            raise UsageError(f"{name} gave wrong values on {host}: check its devices and links")
        whole.zero_()  # repeated sums would overflow
        return call

    def _seconds(self, call: Callable[[], object], calls: int) -> float:
        """Time one call. NCCL returns once it is queued, so synchronize before and after."""
        synchronize(self.device)
        self.ranks.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(self.device)
        return (time.perf_counter() - start) / calls


def _main() -> None:
    """Measure, and print the figures on standard output, which needs no shared file system."""
    with open(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        try:
            figures = measure(sweep.SweepConfig(**json.loads(sys.argv[1])))
        except UsageError as error:
            figures = {"error": str(error)}
        if figures:
            print(sweep.ANSWER + json.dumps(figures), file=answer)


if __name__ == "__main__":
    _main()
