"""`sagpt bench` has one subcommand for each benchmark."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from megatron_ext.cli import bench_cluster
from megatron_ext.cli import bench_tables as tables
from megatron_ext.cli.output import Figures, add_json_flag, report
from megatron_ext.util.errors import UsageError


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("bench", help="measure speed on this machine")
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for add in (_add_softmax, _add_attention, _add_layer, _add_step, _add_loader):
        add(benchmarks)
    _add_learning(benchmarks)
    _add_generate(benchmarks)
    _add_save(benchmarks)
    _add_save_plan(benchmarks)
    bench_cluster.add_benchmarks(benchmarks)


def run(args: argparse.Namespace) -> int:
    """Run a benchmark and print its figures. The status is 1 if one of its trials failed."""
    figures: Figures = {}

    def work() -> Figures:
        figures.update(args.measure(args))
        return figures

    report(work, args.describe, args.json)
    failed = any(row.get("outcome") == "failed" for row in figures.get("rows", []))
    return int(failed or figures.get("limited_by") == "failure")


def _add_benchmark(
    benchmarks: argparse._SubParsersAction, name: str, summary: str, rounds: int
) -> argparse.ArgumentParser:
    parser = benchmarks.add_parser(name, help=summary, description=f"Time {summary}.")
    parser.add_argument(
        "--rounds", type=int, default=rounds, help="timings to take the median of (%(default)s)"
    )
    add_json_flag(parser)
    return parser


def _add_softmax(benchmarks: argparse._SubParsersAction) -> None:
    summary = "the fused softmax against Megatron's torch path and torch.compile of it"
    parser = _add_benchmark(benchmarks, "softmax", summary, rounds=15)
    _add_shape(parser, BATCH=4, HEADS=12, QUERIES=1024, KEYS=1024)
    parser.set_defaults(measure=_measure_softmax, describe=tables.softmax)


def _add_attention(benchmarks: argparse._SubParsersAction) -> None:
    summary = "attention against torch's and Megatron's under a dense mask"
    parser = _add_benchmark(benchmarks, "attention", summary, rounds=7)
    _add_shape(parser, BATCH=4, HEADS=12, LENGTH=1024, HEAD_DIM=64)
    parser.set_defaults(measure=_measure_attention, describe=tables.attention)


def _add_layer(benchmarks: argparse._SubParsersAction) -> None:
    summary = "the host's work for one layer and micro-batch, and count its operators"
    parser = _add_benchmark(benchmarks, "layer", summary, rounds=9)
    parser.set_defaults(measure=_measure_layer, describe=tables.layer)


def _add_step(benchmarks: argparse._SubParsersAction) -> None:
    summary = "a training step against stock Megatron, transformers and compiled PyTorch"
    parser = _add_benchmark(benchmarks, "step", summary, rounds=3)
    add = parser.add_argument
    add("--preset", default="gpt3-125m", help="default: gpt3-125m")
    add("--seq-length", type=int, metavar="N", help="default: the preset's")
    add(
        "--micro-batch-size",
        type=int,
        metavar="N",
        help="default: 2 on a CPU; on a GPU 8, and for the whole step the trainer's choice",
    )
    add("--global-batch-size", type=int, metavar="N", help="default: the preset's on a GPU")
    add("--fp8-format", choices=("e4m3", "hybrid"), help="for the trainer; the peer stays in bf16")
    add("--only", choices=("passes", "whole-step"), help="one of the two comparisons")
    add("--prefix-length", default="uniform", metavar="uniform|none|N", help="default: uniform")
    add(
        "--engine", choices=("megatron", "deepspeed"), default="megatron", help="ZeRO-3 on one rank"
    )
    parser.set_defaults(measure=_measure_step, describe=tables.step)


def _add_loader(benchmarks: argparse._SubParsersAction) -> None:
    parser = _add_benchmark(benchmarks, "loader", "each objective's loader on one core", rounds=5)
    parser.add_argument("--seq-length", type=int, default=2048, metavar="N", help="default: 2048")
    parser.set_defaults(measure=_measure_loader, describe=tables.loader)


def _add_learning(benchmarks: argparse._SubParsersAction) -> None:
    summary = "the steps and seconds in which each recipe reaches the baseline's loss"
    parser = benchmarks.add_parser(
        "learning", help=summary, description=f"Measure {summary}. Other flags go to the trainer."
    )
    add = parser.add_argument
    add("--corpus", type=Path, metavar="DIR", help="default: the built-in text")
    add("--steps", type=int, metavar="N", help="of the baseline (default: 2400, and 160 on a CPU)")
    add("--lr", type=float, default=2e-3, help="the first rate to try (default: %(default)s)")
    add("--work-dir", type=Path, metavar="DIR", help="keeps each run's figures, to go on from them")
    add_json_flag(parser)
    parser.set_defaults(measure=_measure_learning, describe=tables.learning, passed_on=[])


def _add_generate(benchmarks: argparse._SubParsersAction) -> None:
    parser = _add_benchmark(benchmarks, "generate", "decoding against transformers", rounds=3)
    add = parser.add_argument
    add("folder", nargs="?", metavar="RUN", help="a trained model, which needs --input")
    add("--input", metavar="FILE", help="its first 16 prompts are answered")
    add("--preset", help="with random weights (default: llama3-8b, and gpt3-125m on a CPU)")
    add("--prompt-length", type=int, default=256, metavar="N", help="default: 256")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--batch-size", type=int, default=1, metavar="N", help="default: 1")
    parser.set_defaults(measure=_measure_generate, describe=tables.generate)


def _measure_generate(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import generate, timing

    if bool(args.folder) != bool(args.input) or (args.folder and args.preset):
        raise UsageError("give a RUN with --input, or else a --preset")
    usual = "llama3-8b" if timing.default_device().type == "cuda" else "gpt3-125m"
    sizes = (args.prompt_length, args.max_new_tokens, args.batch_size, args.rounds)
    return generate.run(args.folder or args.preset or usual, args.input, *sizes)


def _add_save(benchmarks: argparse._SubParsersAction) -> None:
    summary = "the pause of a background save against that of a blocking one"
    parser = _add_benchmark(benchmarks, "save", summary, rounds=3)
    add = parser.add_argument
    add("--preset", default="gpt3-350m", help="default: gpt3-350m")
    add("--num-layers", type=int, default=20, metavar="N", help="default: 20, for 300M parameters")
    add("--folder", type=Path, default=Path(), help="on the disk to measure (default: this one)")
    parser.set_defaults(measure=_measure_save, describe=tables.save)


def _add_save_plan(benchmarks: argparse._SubParsersAction) -> None:
    summary = "rank 0's planning of a save, for simulated ranks"
    parser = _add_benchmark(benchmarks, "save-plan", summary, rounds=3)
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[64, 640], metavar="N", help="default: 64 640")
    add("--num-layers", type=int, default=40, metavar="N", help="of GPT-3 13B's width (40)")
    parser.set_defaults(measure=_measure_save_plan, describe=tables.save_plan)


def _add_shape(parser: argparse.ArgumentParser, **sizes: int) -> None:
    add, shape = parser.add_argument, tuple(sizes.values())
    add("--shape", type=int, nargs=4, default=shape, metavar=tuple(sizes), help=f"default: {shape}")


def _measure_attention(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import attention

    return attention.run(tuple(args.shape), args.rounds)


def _measure_layer(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import layer

    return layer.run(args.rounds)


def _measure_learning(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import learning

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.work_dir or Path(scratch)
        return learning.run(args.corpus, args.steps, args.lr, folder, args.passed_on)


def _measure_loader(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import loader

    return loader.run(args.seq_length, args.rounds)


def _measure_save(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import save

    return save.run(args.preset, args.num_layers, args.rounds, args.folder)


def _measure_save_plan(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import save_plan

    return save_plan.run(args.ranks, args.num_layers, args.rounds)


def _measure_step(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import step
    from megatron_ext.objectives.prefix import parse_prefix_length

    sizes = (args.seq_length, args.micro_batch_size, parse_prefix_length(args.prefix_length))
    return step.run(
        args.preset,
        *sizes,
        args.rounds,
        args.engine,
        args.global_batch_size,
        args.only,
        args.fp8_format,
    )


def _measure_softmax(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import softmax

    return softmax.run(tuple(args.shape), args.rounds)
