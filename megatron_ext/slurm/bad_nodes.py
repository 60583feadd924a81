"""Keep a requeued job away from the nodes that have failed it."""

from __future__ import annotations

import contextlib
import json
from collections import Counter

from megatron_ext.slurm import commands as slurm
from megatron_ext.util.events import Events
from megatron_ext.util.markers import JobMarkers, is_listed

FAILURES_TO_EXCLUDE = 2
USABLE_STATES = "idle,mixed,allocated,completing"


def count_failure(markers: JobMarkers, events: Events, step: int) -> None:
    """Count a crash against the node that caused it, if one node alone did."""
    nodes = slurm.allocated_nodes()
    if is_listed(markers.blamed):
        blamed = markers.blamed.read_text().split()
    else:
        blamed = _blame_by_endings(markers, len(nodes), events, step)
    if len(blamed) == 1:  # the same fault on several nodes is more likely the software's
        with markers.failed_nodes.open("a") as file:
            file.write(f"{nodes[int(blamed[0])]}\n")


def _blame_by_endings(markers: JobMarkers, nodes: int, events: Events, step: int) -> list[str]:
    """Blame the one node that failed while the others ran, as before the ranks have met."""
    failed = [node for node in map(str, range(nodes)) if is_listed(markers.ending(node))]
    if len(failed) == 1 < nodes:
        with contextlib.suppress(ValueError):  # a full disk leaves the file empty
            rank, host, how = json.loads(markers.ending(failed[0]).read_text())
            message = f"rank {rank} on {host} died with {how}. The other nodes only waited for it"
            print(f"error: {message}", flush=True)
            events.emit("crash", step, message, ranks=[rank], hosts=[host])
            return failed
    return []


def choose_exclusions(markers: JobMarkers, job: str) -> list[str]:
    """Return the nodes to exclude from now on, and warn of one that the job cannot do without."""
    failed = markers.failed_nodes.read_text().split() if markers.failed_nodes.exists() else []
    nodes = slurm.allocated_nodes()
    chosen: list[str] = []
    for node, count in Counter(failed).items():
        if count < FAILURES_TO_EXCLUDE or node not in nodes:
            continue
        if obstacle := _obstacle(job, node, len(nodes), chosen):
            print(f"warning: {node} has failed {count} times, and stays: {obstacle}", flush=True)
        else:
            chosen.append(node)
    return chosen


def _obstacle(job: str, node: str, needed: int, chosen: list[str]) -> str | None:
    """Say why the job could not start again without this node, if so."""
    if node in _listed(job, "ReqNodeList"):
        return "the job asks for it with --nodelist"
    partition = slurm.field("job", job, "Partition")
    query = ("--noheader", "--Node", "--format=%N", f"--partition={partition}")
    usable = set(slurm.ask("sinfo", *query, f"--states={USABLE_STATES}").split())
    usable -= set(slurm.ask("sinfo", *query, "--states=drain,no_respond").split())
    left = usable - {node, *chosen, *_listed(job, "ExcNodeList")}
    if len(left) < needed:
        return (
            f"the job needs {needed} of partition {partition}'s nodes, and would have {len(left)}"
        )
    return None


def exclusion_command(job: str, nodes: list[str]) -> list[str]:
    """Build the command that adds `nodes` to those that the job excludes already."""
    excluded = ",".join([*_listed(job, "ExcNodeList"), *nodes])
    return ["scontrol", "update", f"JobId={job}", f"ExcNodeList={excluded}"]


def _listed(job: str, key: str) -> list[str]:
    nodes = slurm.field("job", job, key)
    return [] if nodes in ("", "(null)") else slurm.hostnames(nodes)
