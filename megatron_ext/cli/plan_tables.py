"""Format the planner's figures as text."""

from __future__ import annotations

import itertools
import shlex
import textwrap

from megatron_ext.cli.output import Cell, Figures, figure_table, format_cell, paragraphs, printable
from megatron_ext.planner.memory import DOES_NOT_FIT
from megatron_ext.planner.saving import SavePlan, describe_saves

WIDTH = 100


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _large(value: float) -> str:
    unit, suffix = next(
        pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1, "")) if value >= pair[0] - 1
    )
    return f"{value / unit:,.4g}{suffix}" if suffix else _number(value)


# Shown as columns where the rows differ in them, and otherwise once, above the table.
CONTEXT: dict[str, Cell] = {
    "cluster": "{cluster}",
    "strategy": "{strategy}",
    "parameters": lambda plan: _large(plan["parameters"]),
    "length": "{seq_length}",
    "nodes": "{nodes}",
    "GPUs": "{gpus}",
    "Gbit/s": lambda plan: _number(plan["network_gbit"]) if plan["nodes"] > 1 else "",
    "tokens": lambda plan: _large(plan["tokens"]),
    "loss": "{loss:.3f}",
}
LAYOUT = {
    "TP": "{tp}",
    "CP": "{cp}",
    "PP": "{pp}",
    "chunks": "{chunks}",
    "DP": "{dp}",
    "sharding": "{sharding}",
    "recompute": "{recompute}",
    "kernel": "{attention_kernel}",
    "micro": "{micro_batch_size}",
    "batch": "{global_batch_size}",
    "GiB": "{allocated_gib:.1f}",
    "memory": "{verdict}",
}
SPEED = {heading: f"{{{heading}}}" for heading in ("tokens/s", "days", "range", "GPU-hours")}
RUNS: dict[str, Cell] = {
    "run": "{id}",
    "seconds": "{step_seconds:.3f}",
    "measured s": "{measured_step_seconds:.3f}",
    "time error": "{step_error:+.1%}",
    "GiB": "{peak_mem_gb:.2f}",
    "measured GiB": "{measured_peak_mem_gb:.2f}",
    "memory error": "{memory_error:+.1%}",
    "memory": "{verdict}",
    "fitted": lambda run: "yes" if run["measured_fits"] else "no",
}


def describe(figures: Figures) -> str:
    """Format predicted layouts as a table, followed by their assumptions."""
    plans = figures["plans"]
    cells = {name: {format_cell(cell, plan) for plan in plans} for name, cell in CONTEXT.items()}
    varying = {name: CONTEXT[name] for name in cells if len(cells[name]) > 1}
    shared = {name: cells[name].pop() for name in cells if name not in varying}
    rows = [plan | _speed(plan) for plan in plans]
    has_cp = any(plan["cp"] > 1 for plan in plans)
    layout = {name: cell for name, cell in LAYOUT.items() if name != "CP" or has_cp}
    parts = [
        "Predicted for " + ", ".join(f"{name} {cell}" for name, cell in shared.items() if cell),
        figure_table(
            {**varying, **layout, **SPEED}, rows, left=len({"cluster", "strategy"} & set(varying))
        ),
    ]
    if all(plan["verdict"] == DOES_NOT_FIT for plan in plans):
        missing = min(plan["missing_gib"] for plan in plans)
        parts.append(f"Nothing fits: the closest layout needs {missing:,.2f} GiB more on a GPU.")
    if len(plans) == 1 or figures["question"] == "search":
        parts.append(_breakdown(plans[0]))
        if plans[0]["verdict"] != DOES_NOT_FIT:
            parts.append(textwrap.fill(describe_saves(SavePlan(**plans[0]["checkpoints"])), WIDTH))
            parts.append(f"Training flags:\n  {shlex.join(plans[0]['flags'])}")
    if figures.get("dry_run"):
        parts.append(f"Dry run of the real trainer, with no GPU:\n  {figures['dry_run']}")
    if figures.get("rehearsal"):
        parts.append(f"Rehearsal on this machine's CPU:\n  {figures['rehearsal']}")
    if figures.get("written"):
        parts.append(f"Wrote {printable(shlex.join(figures['written']))}")
    parts.append("\n".join(_bullet(line) for line in figures["assumptions"]))
    if not_modelled := figures["not_modelled"]:
        bullets = [_bullet(f"{flag}: {assumed}.") for flag, assumed in not_modelled.items()]
        parts.append("\n".join(["Not modelled:", *bullets]))
    return "\n\n".join(parts)


def _bullet(line: str) -> str:
    return textwrap.fill(printable(line), WIDTH, initial_indent="- ", subsequent_indent="  ")


def _speed(plan: Figures) -> dict[str, str]:
    if plan["verdict"] == DOES_NOT_FIT:
        return {"tokens/s": f"{plan['missing_gib']:,.1f} GiB short", "days": ""}
    return {
        "tokens/s": _number(plan["tokens_per_second"]),
        "days": _number(plan["days"]),
        "range": "-".join(map(_number, plan["days_range"])),
        "GPU-hours": _number(plan["gpu_hours"]),
    }


def _breakdown(plan: Figures) -> str:
    seconds = dict(plan["seconds"])
    hidden = seconds.pop("data_parallel_hidden")
    memory = {**plan["memory_gib"], "likely need": sum(plan["memory_gib"].values())}
    memory["worst case"] = plan["worst_case_gib"]
    seconds |= {"step": plan["step_seconds"], "(data parallel, hidden)": hidden}
    left, right = _parts("fullest GPU", "GiB", memory), _parts("step", "seconds", seconds)
    pairs = itertools.zip_longest(left.splitlines(), right.splitlines(), fillvalue="")
    width = len(left.splitlines()[0])
    return "\n".join(f"{a:<{width}}      {b}" for a, b in pairs)


def _parts(whole: str, unit: str, parts: dict[str, float]) -> str:
    rows = [{"name": name.replace("_", " "), "value": value} for name, value in parts.items()]
    return figure_table({whole: "{name}", unit: "{value:.2f}"}, rows)


def describe_runs(figures: Figures) -> str:
    """Format predicted against measured runs, the defaults taken, and the mean errors."""
    defaults = [
        _bullet(f"{run['id']}: {taken}")
        for run in figures["runs"]
        if (taken := ", ".join(f"{name} {value}" for name, value in run["defaults"].items()))
    ]
    summary = figures["summary"]
    lines = [
        f"Mean error of {subject}: {summary[key]:.1%}"
        for subject, key in (("step time", "mean_step_error"), ("true peaks", "mean_memory_error"))
        if summary[key] is not None
    ]
    for outcome, key in (("Ran out of memory", "out_of_memory"), ("Fitted", "fitted")):
        if summary[key]:
            counts = ", ".join(f"{n} {name}" for name, n in summary[f"{key}_verdicts"].items())
            lines.append(f"{outcome}: {summary[key]} runs, predicted as {counts}")
    heading = ["Defaults for empty cells and unknown frameworks:"] if defaults else []
    body = figure_table(RUNS, figures["runs"])
    return paragraphs(body, "\n".join(heading + defaults), "\n".join(lines))
