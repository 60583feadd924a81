"""`sagpt launch` trains on every node of a Slurm job. An sbatch file calls it."""

from __future__ import annotations

import argparse
from pathlib import Path

from megatron_ext.cli.numbers import count
from megatron_ext.util.errors import UsageError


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
    add = parser.add_argument_group("a dry run, which needs no GPU and no Slurm").add_argument
    add("--dry-run", action="store_true", help="report the job's memory, traffic and problems")
    add("--cluster", metavar="NAME", help="a profile or a file, as for `sagpt plan`")
    add("--nodes", type=count, metavar="N", help="default: those of the job's sbatch file")
    add("--json", action="store_true", help="print JSON, and nothing else, on standard output")
    parser.set_defaults(passed_on=[])


def run(args: argparse.Namespace) -> int:
    if args.dry_run:
        from megatron_ext.cli import dry_run

        return dry_run.run(args)
    for flag in ("cluster", "nodes", "json"):
        if getattr(args, flag):
            raise UsageError(f"--{flag} needs --dry-run: a real job gets its nodes from sbatch")
    from megatron_ext.slurm.requeue import supervise

    return supervise(args.passed_on, args.script, args.nproc_per_node, args.max_crashes)
