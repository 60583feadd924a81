"""`sagpt bench`: one subcommand for each benchmark."""

from __future__ import annotations

import argparse

from megatron_ext.cli import bench_cluster
from megatron_ext.cli.output import Figures, add_json_flag, report, table


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("bench", help="measure speed on this machine")
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for add in (_add_softmax, _add_attention, _add_layer, _add_step, bench_cluster.add_benchmarks):
        add(benchmarks)


def run(args: argparse.Namespace) -> None:
    report(lambda: args.measure(args), args.describe, args.json)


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
    parser.set_defaults(measure=_measure_softmax, describe=_describe_softmax)


def _add_attention(benchmarks: argparse._SubParsersAction) -> None:
    summary = "attention against torch's and Megatron's under a dense mask"
    parser = _add_benchmark(benchmarks, "attention", summary, rounds=7)
    _add_shape(parser, BATCH=4, HEADS=12, LENGTH=1024, HEAD_DIM=64)
    parser.set_defaults(measure=_measure_attention, describe=_describe_attention)


def _add_layer(benchmarks: argparse._SubParsersAction) -> None:
    summary = "the host's work for one layer and micro-batch, and count its operators"
    parser = _add_benchmark(benchmarks, "layer", summary, rounds=9)
    parser.set_defaults(measure=_measure_layer, describe=_describe_layer)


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
    add("--only", choices=("passes", "whole-step"), help="one of the two comparisons")
    add("--prefix-length", default="uniform", metavar="uniform|none|N", help="default: uniform")
    add(
        "--engine", choices=("megatron", "deepspeed"), default="megatron", help="ZeRO-3 on one rank"
    )
    parser.set_defaults(measure=_measure_step, describe=_describe_step)


def _add_shape(parser: argparse.ArgumentParser, **sizes: int) -> None:
    default = tuple(sizes.values())
    parser.add_argument(
        "--shape",
        type=int,
        nargs=4,
        default=default,
        metavar=tuple(sizes),
        help=f"default: {default}",
    )


def _measure_attention(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import attention

    return attention.run(tuple(args.shape), args.rounds)


def _measure_layer(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import layer

    return layer.run(args.rounds)


def _measure_step(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import step
    from megatron_ext.objectives.prefix import parse_prefix_length

    sizes = (args.seq_length, args.micro_batch_size, parse_prefix_length(args.prefix_length))
    return step.run(
        args.preset, *sizes, args.rounds, args.engine, args.global_batch_size, args.only
    )


def _measure_softmax(args: argparse.Namespace) -> Figures:
    from megatron_ext.bench import softmax

    return softmax.run(tuple(args.shape), args.rounds)


def _describe_softmax(figures: Figures) -> str:
    header = ["mask", "dtype", "visible", "fused ms", "Megatron ms", "compiled ms"]
    header += ["vs Megatron", "vs compiled", "of copy rate"]
    rows = [
        [
            row["mask"],
            row["dtype"],
            f"{row['visible_share']:.0%}",
            *(f"{row[f'{name}_ms']:.3f}" for name in ("fused", "megatron", "compiled")),
            *(f"{row[f'speedup_over_{name}']:.1f}x" for name in ("megatron", "compiled")),
            f"{row['copy_bandwidth_share']:.0%}",
        ]
        for row in figures["rows"]
    ]
    footer = "{kernel} kernel, copy rate {copy_gb_per_second:.1f} GB/s".format(**figures)
    return _page("Softmax", figures, table([header, *rows], left=2), footer)


def _describe_attention(figures: Figures) -> str:
    rows = [["mask", "dtype", "contender", "ms", "auto is faster by", "of product rate"]]
    for row in figures["rows"]:
        for name, time in row["milliseconds"].items():
            is_auto = name == row["kernel"]
            speedup = "auto" if is_auto else f"{time / row['milliseconds'][row['kernel']]:.2f}x"
            share = f"{row['product_rate_share']:.0%}" if is_auto else ""
            rows.append([row["mask"], row["dtype"], name, f"{time:.2f}", speedup, share])
    memory = ", ".join("{peak_mib:.1f} MiB at {length}".format(**row) for row in figures["memory"])
    return _page("Attention", figures, table(rows, left=3), f"Peak memory of tiled: {memory}")


def _describe_layer(figures: Figures) -> str:
    rows = [
        [row["layer"], str(row["operators"]), f"{row['host_ms']:.2f}"] for row in figures["rows"]
    ]
    body = table([["layer", "operators", "host ms"], *rows])
    return _page("One layer's", figures, body, "The kernel is that of `auto` in every row.")


def _describe_step(figures: Figures) -> str:
    parts = [_describe_passes(figures)] if "milliseconds" in figures else []
    if whole := figures.get("whole_step"):
        rows = [
            [name, str(whole["micro_batch_size"][name]), f"{speed:,.0f}"]
            for name, speed in whole["tokens_per_second"].items()
        ]
        parts += [
            "The whole step of {global_batch_size} rows, with its optimizer".format(**whole),
            table([["contender", "micro-batch", "tokens/s"], *rows]),
            "Ours is faster by {speedup:.2f}x\nkernel {kernel}\nfast paths: {fast_paths}".format(
                **whole
            ),
        ]
    return "\n\n".join(parts)


def _describe_passes(figures: Figures) -> str:
    rows = [["contender", "ms", "ours is faster by", "peak MiB"]]
    for name, time in figures["milliseconds"].items():
        speedup, memory = figures["speedups"].get(name), figures["peak_mib"].get(name)
        rows.append(
            [
                name,
                f"{time:.1f}",
                f"{speedup:.2f}x" if speedup else "",
                f"{memory:.0f}" if memory else "",
            ]
        )
    footer = (
        "{dtype}, prefix {prefix_length}, {scored_share:.0%} scored, {kernel} kernel, "
        "{tflops:.3g} TFLOP/s, which is {product_rate_share:.0%} of the product rate"
    )
    return _page(figures["preset"], figures, table(rows), footer.format(**figures))


def _page(subject: str, figures: Figures, body: str, footer: str) -> str:
    heading = (
        "{subject} forward plus backward at {shape}, median of {rounds} rounds\n"
        "{hardware}, {threads} threads, torch {torch}"
    ).format(subject=subject, **figures)
    return f"{heading}\n\n{body}\n\n{footer}"
