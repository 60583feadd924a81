"""Define the flags of `sagpt bench allreduce`, `scaling`, `max-model` and `availability`."""

from __future__ import annotations

import argparse
from pathlib import Path

from megatron_ext.bench.cluster import allreduce, availability, max_model, scaling
from megatron_ext.bench.cluster.sweep import PASSES, SweepConfig
from megatron_ext.bench.cluster.trials import Trials
from megatron_ext.cli import bench_tables as tables
from megatron_ext.cli.numbers import count, positive, size
from megatron_ext.cli.output import Figures, add_json_flag

TO_TRAINER = "Every flag not listed here is a training flag; --preset is gpt3-125m by default."


def add_benchmarks(benchmarks: argparse._SubParsersAction) -> None:
    for add in (_add_allreduce, _add_scaling, _add_max_model, _add_availability):
        add(benchmarks)


def _add(
    benchmarks: argparse._SubParsersAction, name: str, summary: str, more: str
) -> argparse.ArgumentParser:
    description = f"Measure {summary}. {more}"
    parser = benchmarks.add_parser(name, help=summary, description=description, allow_abbrev=False)
    add_json_flag(parser)
    return parser


def _add_allreduce(benchmarks: argparse._SubParsersAction) -> None:
    more = "Starts its own ranks, unless torchrun or srun has."
    parser = _add(benchmarks, "allreduce", "the bandwidth inside and between nodes", more)
    add = parser.add_argument
    add("--nominal-gbit", type=positive, metavar="RATE", help="Gbit/s of a node's links together")
    add("--pairwise", action="store_true", help="time pairs of nodes, and name the slow ones")
    add("--collectives", nargs="+", choices=list(PASSES), default=list(PASSES), help="default: all")
    add("--min-bytes", type=size, metavar="SIZE", help="default: 1K")
    add("--max-bytes", type=size, metavar="SIZE", help="default: 1G on GPUs, 16M on CPUs")
    add("--rounds", type=count, default=5, metavar="N", help="timings to take the median of (5)")
    add("--nproc-per-node", type=count, metavar="N", help="default: one for each GPU")
    parser.set_defaults(measure=_measure_allreduce, describe=tables.allreduce)


def _add_scaling(benchmarks: argparse._SubParsersAction) -> None:
    parser = _add(benchmarks, "scaling", "training speed on 1, 2, 4, ... nodes", TO_TRAINER)
    parser.add_argument("--nodes", type=count, nargs="+", metavar="N", help="default: 1 2 4 ...")
    _add_trial_flags(parser, steps=8, micro_batches=4)
    parser.set_defaults(measure=_measure_scaling, describe=tables.scaling)


def _add_max_model(benchmarks: argparse._SubParsersAction) -> None:
    more = f"{TO_TRAINER} With --hidden-size, only the depth grows."
    parser = _add(benchmarks, "max-model", "the largest model that trains here", more)
    add = parser.add_argument
    add("--memory-cap-gib", type=positive, metavar="GIB", help="for each rank; needed on CPUs")
    add("--max-layers", type=count, default=256, metavar="N", help="where to stop (256)")
    _add_trial_flags(parser, steps=2, micro_batches=2)
    parser.set_defaults(measure=_measure_max_model, describe=tables.max_model)


def _add_availability(benchmarks: argparse._SubParsersAction) -> None:
    more = "Every flag not listed here goes to `sbatch --test-only`, such as --time and --gres."
    parser = _add(benchmarks, "availability", "free nodes, and when a job would start", more)
    parser.add_argument("-p", "--partition", metavar="NAME", help="default: Slurm's")
    parser.add_argument(
        "-N", "--nodes", type=count, nargs="+", metavar="N", help="default: 1 2 4 ..."
    )
    parser.set_defaults(measure=_measure_availability, describe=tables.availability, passed_on=[])


def _add_trial_flags(parser: argparse.ArgumentParser, steps: int, micro_batches: int) -> None:
    add = parser.add_argument
    add("--steps", type=count, default=steps, metavar="N", help="after warming up (%(default)s)")
    add(
        "--micro-batches",
        type=count,
        default=micro_batches,
        metavar="N",
        help="a step, for each pipeline stage, unless --global-batch-size is given (%(default)s)",
    )
    add("--nproc-per-node", type=count, metavar="N", help="default: one for each GPU")
    add("--work-dir", type=Path, default="runs", metavar="DIR", help="seen by every node (runs)")
    parser.set_defaults(passed_on=[])


def _measure_allreduce(args: argparse.Namespace) -> Figures:
    config = SweepConfig(
        args.collectives, args.min_bytes, args.max_bytes, args.rounds, args.pairwise
    )
    figures = allreduce.run(config, args.nproc_per_node, args.nominal_gbit)
    if figures is None:
        raise SystemExit(0)  # rank 0 prints
    return figures


def _measure_scaling(args: argparse.Namespace) -> Figures:
    return scaling.run(_trials(args, warm_up=2), args.nodes)


def _measure_max_model(args: argparse.Namespace) -> Figures:
    return max_model.run(_trials(args, warm_up=1, cap=args.memory_cap_gib), args.max_layers)


def _measure_availability(args: argparse.Namespace) -> Figures:
    return availability.run(args.partition, args.nodes, args.passed_on)


def _trials(args: argparse.Namespace, warm_up: int, cap: float | None = None) -> Trials:
    sizes = (args.steps, warm_up, args.micro_batches, args.nproc_per_node)
    return Trials(args.passed_on, args.work_dir, *sizes, cap)
