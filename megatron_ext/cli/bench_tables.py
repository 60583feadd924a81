"""Format the figures of each `sagpt bench` subcommand as text."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from megatron_ext.cli.output import Figures, figure_table, paragraphs

RATES = {
    "bytes": "{bytes:,}",
    "ms": "{milliseconds:.3f}",
    "algbw GB/s": "{algorithm_gb_per_second:.4f}",
    "busbw GB/s": "{bus_gb_per_second:.4f}",
    "link Gbit/s": "{link_gbit_per_second:.3f}",
    "of nominal": "{nominal_share:.1%}",
}
SPEED = {"tokens/s": "{tokens_per_second:,.0f}", "TFLOP/s a rank": "{tflops_per_rank:.3g}"}
MEMORY = {"peak GiB": "{peak_memory_gib:.2f}"}
CASE = {"mask": "{mask}", "dtype": "{dtype}"}


def softmax(figures: Figures) -> str:
    columns = CASE | {
        "visible": "{visible_share:.0%}",
        "fused ms": "{fused_ms:.3f}",
        "Megatron ms": "{megatron_ms:.3f}",
        "compiled ms": "{compiled_ms:.3f}",
        "vs Megatron": "{speedup_over_megatron:.1f}x",
        "vs compiled": "{speedup_over_compiled:.1f}x",
        "of copy rate": "{copy_bandwidth_share:.0%}",
    }
    footer = "{kernel} kernel, copy rate {copy_gb_per_second:.1f} GB/s".format(**figures)
    body = figure_table(columns, figures["rows"], left=2)
    return paragraphs(_heading("Softmax", figures), body, footer)


def loader(figures: Figures) -> str:
    columns = {
        "objective": "{objective}",
        "tokens a document": "{tokens_a_document:,.0f}",
        "tokens/s": "{tokens_per_second:,.0f}",
    }
    head = f"One core, micro-batches of {figures['micro_batch_size']} x {figures['seq_length']}"
    return f"{head}\n\n{figure_table(columns, figures['rows'])}"


def save(figures: Figures) -> str:
    names = {"blocking": "blocking", "first": "background, first", "later": "background, later"}
    rows = [row | {"save": names[row["save"]]} for row in figures["rows"]]
    columns = {"save": "{save}", "pause in s": "{pause_seconds:.2f}"}
    columns |= {"of blocking": "{share_of_blocking:.0%}"}
    heading = "Saving {parameters:,} parameters with Adam's state, {gb:.3g} GB, on {hardware}"
    ending = "A step takes {step_seconds:.2f} s, and {step_slowdown:.2f}x that during a write."
    return paragraphs(
        heading.format(**figures, gb=figures["checkpoint_bytes"] / 1e9),
        figure_table(columns, rows),
        ending.format(**figures),
    )


def save_plan(figures: Figures) -> str:
    columns = {"ranks": "{ranks}", "shards": "{shards:,}", "seconds": "{seconds:.2f}"}
    columns |= {"us a shard": "{microseconds_per_shard:.1f}"}
    heading = "Planning a save of {layers} layers at TP {tp}, on {hardware}".format(**figures)
    return paragraphs(heading, figure_table(columns, figures["rows"], left=0))


def attention(figures: Figures) -> str:
    columns = CASE | {"contender": "{name}", "ms": "{ms:.2f}", "auto is faster by": "{speedup}"}
    columns |= {"of matmul rate": "{share:.0%}"}
    rows = []
    for row in figures["rows"]:
        for name, time in row["milliseconds"].items():
            versus = {"speedup": f"{time / row['milliseconds'][row['kernel']]:.2f}x"}
            if name == row["kernel"]:
                versus = {"speedup": "auto", "share": row["product_rate_share"]}
            rows.append(row | {"name": name, "ms": time} | versus)
    memory = ", ".join("{peak_mib:.1f} MiB at {length}".format(**row) for row in figures["memory"])
    body = figure_table(columns, rows, left=3)
    return paragraphs(_heading("Attention", figures), body, f"Peak memory of tiled: {memory}")


def layer(figures: Figures) -> str:
    columns = {"layer": "{layer}", "operators": "{operators}", "host ms": "{host_ms:.2f}"}
    cases = {"GPU": "{gpu}", "kernel": "{kernel}", "model": "{model}", "mask": "{mask}"}
    counts = {"no fast paths": "{plain_operators}", "fast paths": "{operators}"}
    return paragraphs(
        _heading("One layer's", figures),
        figure_table(columns, figures["rows"]),
        "The kernel is that of `auto` in every row.",
        "Operators on simulated GPUs, without views. A compiled call counts as one.",
        figure_table(cases | counts, figures["simulated_gpus"], left=len(cases)),
    )


def step(figures: Figures) -> str:
    passes = _passes(figures) if "milliseconds" in figures else ""
    if not (whole := figures.get("whole_step")):
        return passes
    columns = {"micro-batch": "{micro_batch_size}", "tokens/s": "{tokens_per_second:,.0f}"}
    footer = "Ours is faster by {speedup:.2f}x\nkernel {kernel}\nfast paths: {fast_paths}"
    return paragraphs(
        passes,
        "The whole step of {global_batch_size} rows, with its optimizer".format(**whole),
        _by_contender(columns, whole, "tokens_per_second", "micro_batch_size"),
        footer.format(**whole),
    )


def _passes(figures: Figures) -> str:
    columns = {"ms": "{milliseconds:.1f}", "ours is faster by": "{speedups:.2f}x"}
    columns |= {"peak MiB": "{peak_mib:.0f}"}
    footer = (
        "{dtype}, prefix {prefix_length}, {scored_share:.0%} scored, {kernel} kernel, "
        "{tflops:.3g} TFLOP/s, which is {product_rate_share:.0%} of the matmul rate"
    )
    body = _by_contender(columns, figures, "milliseconds", "speedups", "peak_mib")
    return paragraphs(_heading(figures["preset"], figures), body, footer.format(**figures))


def _by_contender(columns: dict[str, str], figures: Figures, *keys: str) -> str:
    """Format a row for each contender. Each of `keys` maps contenders to one figure."""
    names = figures[keys[0]]
    rows = [{"name": name} | {key: figures[key].get(name) for key in keys} for name in names]
    return figure_table({"contender": "{name}"} | columns, rows)


def _heading(subject: str, figures: Figures) -> str:
    return (
        "{subject} forward plus backward at {shape}, median of {rounds} rounds\n"
        "{hardware}, {threads} threads, torch {torch}"
    ).format(subject=subject, **figures)


def allreduce(figures: Figures) -> str:
    heading = (
        "{count} x {ranks_per_node} ranks over {backend}, median of {rounds} rounds\n"
        "{hardware}, torch {torch}"
    ).format(count=len(figures["hosts"]), **figures)
    rows = [
        row | {"milliseconds": 1000 * row["seconds"]} for row in figures["pairs"] or figures["rows"]
    ]
    if not figures["pairs"]:
        columns = {"scope": "{scope}", "collective": "{collective}", "ranks": "{ranks}"}
        return paragraphs(heading, figure_table(columns | RATES, rows, left=2))
    slow = figures["slow_hosts"]
    verdict = f"Slow with every partner: {', '.join(slow or ['none'])}"
    if slow is None:
        verdict = "It takes three nodes to tell which end of a link is slow."
    rows.sort(key=lambda row: row["link_gbit_per_second"])
    return paragraphs(
        heading, figure_table({"pair": "{hosts[0]} {hosts[1]}"} | RATES, rows), verdict
    )


def scaling(figures: Figures) -> str:
    rows = _with_settings(figures)
    columns = {"outcome": "{outcome}", "nodes": "{nodes}", "ranks": "{ranks}"}
    columns |= {"batch": "{global_batch_size}", **SPEED, "efficiency": "{efficiency:.0%}"}
    columns |= {"spread": "{spread:.0%}", **MEMORY}
    heading = "{mode} scaling, median of {steps} steps".format(**figures).capitalize()
    reasons = ["--nodes {nodes}: {reason}".format(**row) for row in rows if row["reason"]]
    return paragraphs(heading + _setting(rows), figure_table(columns, rows), "\n".join(reasons))


def max_model(figures: Figures) -> str:
    rows = _with_settings(figures)
    columns = {"outcome": "{outcome}", "layers": "{num_layers}", "hidden": "{hidden_size}"}
    columns |= {"parameters": "{parameters:,}", **SPEED, **MEMORY}
    cap = figures["memory_cap_gib"]
    heading = "Trials" + (f" within {cap:g} GiB a rank" if cap else "") + _setting(rows)
    verdict = "No model trained."
    if largest := figures["largest"]:
        verdict = (
            "Largest: {setting[parameters]:,} parameters, with --num-layers {num_layers} "
            "--hidden-size {hidden_size} --num-attention-heads {num_attention_heads}"
        ).format(**largest)
    if figures["limited_by"] == "failure":
        verdict += f"\nThe search ended on a failure that is not memory: {rows[-1]['reason']}"
    elif figures["limited_by"] == "max-layers":
        verdict += "\nMemory did not run out: raise --max-layers."
    return paragraphs(heading, figure_table(columns, rows), verdict)


def availability(figures: Figures) -> str:
    names = ("partition", "nodes", "free", "partly_used", "busy", "unavailable", "free_gpus")
    columns = {name.replace("_", " ").replace("gpus", "GPUs"): f"{{{name}}}" for name in names}
    rows = [
        row | {"wait": timedelta(seconds=row["wait_seconds"]) if row["start"] else None}
        for row in figures["rows"]
    ]
    starts = {"nodes": "{nodes}", "partition": "{partition}", "would start": "{start}"}
    starts |= {"wait": "{wait}", "refused": "{reason}"}
    return paragraphs(
        figure_table(columns, figures["partitions"]), figure_table(starts, rows, left=len(starts))
    )


def _with_settings(figures: Figures) -> list[Figures]:
    return [(row["setting"] or {}) | row for row in figures["rows"]]


def _setting(rows: Sequence[Figures]) -> str:
    layout = (
        "\n{dtype}, sequence {seq_length}, micro-batch {micro_batch_size}, "
        "TP {tensor_model_parallel_size}, PP {pipeline_model_parallel_size}, sharding {sharding}"
        "\n{hardware}, {ranks_per_node} ranks a node over {backend}, torch {torch}"
    )
    return next((layout.format(**row) for row in rows if row["setting"]), "")


def generate(figures: Figures) -> str:
    columns = {"decoder": "{decoder}", "ms a token": "{ms_per_token:.2f}"}
    columns |= {"tokens a pass": "{tokens_per_pass:.2f}", "speed-up": "{speedup:.2f}x"}
    is_assumed = figures["tokens_per_pass_is_assumed"]
    return paragraphs(
        "{model}, {batch_size} x {new_tokens} new tokens; {hardware}".format(**figures),
        figure_table(columns, figures["rows"]),
        "The weights are random, so the drafts' tokens a pass are assumed." * is_assumed,
    )


def learning(figures: Figures) -> str:
    losses = {"loss, both ways": "{loss:.4f}", "causally": "{causal_loss:.4f}"}
    columns = {"recipe": "{recipe}", "rate": "{lr:g}", "steps": "{steps:,.0f}"}
    columns |= {"seconds": "{seconds:,.0f}"}
    rows = [row | {"speedup": figures["speedups"].get(row["recipe"])} for row in figures["recipes"]]
    return paragraphs(
        "{model}; {targets:,} held-out targets; {device}".format(**figures, **rows[0]),
        figure_table(columns | losses, figures["trials"]),
        "To reach the baseline's loss:",
        figure_table(columns | {"fewer steps": "{speedup:.2f}x"}, rows),
    )
