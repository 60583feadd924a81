"""`sagpt launch --dry-run`: start the dry run in a process of its own, and print its report."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_ext.cli.output import paragraphs, table
from megatron_ext.dry_run.request import Request, gpus_per_node, sbatch_option, warning_seconds
from megatron_ext.planner.cluster_file import load_cluster
from megatron_ext.util.errors import UsageError
from megatron_ext.util.process import set_cuda_queues

JOB_FILE = "SAGPT_JOB_FILE"  # which our sbatch files export
Figures = dict[str, Any]


def run(args: argparse.Namespace) -> int:
    """Print the report. The status is 0 only if the job fits and has no problem."""
    request = _request(args)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    set_cuda_queues(request.words, environment)
    print("dry run: loading Megatron, and checking the flags and the data", file=sys.stderr)
    child = subprocess.run(
        [sys.executable, "-m", "megatron_ext.dry_run"],
        input=json.dumps(asdict(request)),
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
    )
    if child.returncode:
        raise UsageError(f"the dry run ended with status {child.returncode}, as shown above")
    figures = json.loads(child.stdout)
    print(json.dumps(figures, indent=2) if args.json else describe(figures))
    return 2 if figures["problems"] else 0


def _request(args: argparse.Namespace) -> Request:
    job_file = Path(os.environ[JOB_FILE]) if JOB_FILE in os.environ else None
    in_file = sbatch_option(job_file, "--nodes", "-N") or "" if job_file else ""
    nodes = args.nodes or (int(in_file) if in_file.isdecimal() else None)
    if not (args.cluster and nodes):
        raise UsageError("--dry-run needs the machines, as in --cluster v100-32gb-x4 --nodes 128")
    if args.script:
        raise UsageError("a dry run cannot simulate --script: drop it to try the flags alone")
    cluster = load_cluster(args.cluster)
    if not cluster.has_gpus:
        raise UsageError(f"a dry run simulates GPUs, and {args.cluster} has none")
    per_node = args.nproc_per_node
    if per_node is None and job_file:
        per_node = gpus_per_node(job_file)
    if per_node is not None and not 1 <= per_node <= cluster.gpus_per_node:
        raise UsageError(
            f"the job takes {per_node} GPUs of a node, and {args.cluster} has "
            f"{cluster.gpus_per_node}: change --cluster, --nproc-per-node or the job's --gres"
        )
    warning = warning_seconds(job_file) if job_file else None
    return Request(args.passed_on, args.cluster, nodes, per_node, warning)


def describe(figures: Figures) -> str:
    """Word the figures as a report, which ends with the problems."""
    parts = [f"A dry run on {figures['nodes']} nodes of {figures['cluster']}"]
    if figures["stages"]:
        summary = figures["summary"] | {"kernel": figures["kernel"]}
        parts += ["\n".join(f"{name:<10} {text}" for name, text in summary.items())]
        parts += [_memory(figures["stages"]), _verdict(figures), _traffic(figures["stages"])]
    problems = [
        f"{each['kind']}: {each['message']}".replace("\n", "\n    ") for each in figures["problems"]
    ]
    ending = "\n- ".join(["Problems:", *problems]) if problems else "No problems found."
    return paragraphs(*parts, "\n".join(figures["notes"]), ending)


def _memory(stages: list[Figures]) -> str:
    def rows(key: str, label: str) -> list[list[str]]:
        names = dict.fromkeys(name for stage in stages for name in stage[key])
        return [[label.format(n), *(f"{s[key].get(n, 0):.2f}" for s in stages)] for n in names]

    heading = ["GiB allocated on a GPU", *(f"stage {stage['stage']}" for stage in stages)]
    peak = ["peak", *(f"{stage['peak_gib']:.2f}" for stage in stages)]
    planned = [f"{stage['planner_gib']:.2f}" if stage["planner_gib"] else "" for stage in stages]
    by_phase = rows("phases_gib", "most in the {}")
    return table(
        [heading, peak, *rows("parts_gib", "  {}"), ["planner's peak", *planned], *by_phase]
    )


def _verdict(figures: Figures) -> str:
    verdict = "is tight" if figures["verdict"] == "tight" else figures["verdict"]
    copy = figures["host_copy_gib"]
    when = f", of which --async-save keeps {copy:.1f}" if copy else " during a save"
    return (
        f"The job {verdict}: with the allocator's and NCCL's share it needs "
        f"{figures['needed_gib']:.1f} of {figures['capacity_gib']:.1f} GiB, in a micro-batch with "
        f"{figures['scored_share']:.0%} of its positions scored.\n"
        f"A node needs up to {figures['host_gib']:.0f} GiB of host memory{when}."
    )


def _traffic(stages: list[Figures]) -> str:
    rows = [["GB that a GPU sends in a step", *(f"stage {stage['stage']}" for stage in stages)]]
    for where, label in {"inside_node": "inside a node", "between_nodes": "between nodes"}.items():
        for kind in sorted({kind for stage in stages for kind in stage["sent_bytes"][where]}):
            sizes = (stage["sent_bytes"][where].get(kind, 0) / 1e9 for stage in stages)
            rows.append([f"{kind} {label}", *(f"{size:,.3f}" for size in sizes)])
    return table(rows) if rows[1:] else ""
