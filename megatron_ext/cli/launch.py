"""`sagpt launch` trains on every node of a Slurm job. An sbatch file calls it."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "launch",
        help="train on every node of a Slurm job, and requeue it",
        description="Start one torchrun a node. Every flag not listed here is a training flag.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--script", type=Path, metavar="FILE", help="your copy of examples/pretrain_sagpt.py")
    add("--nproc-per-node", type=int, metavar="N", help="default: the job's GPUs on a node")
    add("--max-crashes", type=int, default=3, metavar="N", help="requeues without progress (3)")
    parser.set_defaults(passed_on=[])


def run(args: argparse.Namespace) -> int:
    from megatron_ext.slurm.requeue import supervise

    return supervise(args.passed_on, args.script, args.nproc_per_node, args.max_crashes)
