"""Draw predicted days and GPU-hours against the number of nodes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from megatron_ext.util.errors import UsageError

FORMATS = (".png", ".svg", ".pdf")
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")


def draw_scaling(plans: Sequence[dict[str, Any]], path: Path) -> None:
    """Draw a line for each cluster, with the error range shaded, and save it at `path`."""
    plans = [plan for plan in plans if plan["fits"]]
    if not plans:
        raise UsageError("nothing fits, so there is nothing to draw: add nodes")
    figure = Figure(figsize=(9, 3.6))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.88, wspace=0.27)
    days, hours = figure.subplots(1, 2)
    for place, name in enumerate(dict.fromkeys(plan["cluster"] for plan in plans)):
        own = sorted((p for p in plans if p["cluster"] == name), key=lambda p: p["nodes"])
        nodes, color = [plan["nodes"] for plan in own], COLORS[place % len(COLORS)]
        for axes, key in ((days, "days"), (hours, "gpu_hours")):
            axes.plot(nodes, [plan[key] for plan in own], "o-", color=color, label=name)
            low, high = ([p[key] * p["days_range"][end] / p["days"] for p in own] for end in (0, 1))
            axes.fill_between(nodes, low, high, color=color, alpha=0.12, linewidth=0)
    for axes, label in ((days, "days"), (hours, "GPU-hours")):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="nodes", ylabel=label)
        axes.set_xticks(_spaced(sorted({plan["nodes"] for plan in plans})))
        tidy(axes)
    hours.set_ylim(0, None)
    days.set_yscale("log")
    days.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    days.yaxis.set_major_formatter("{x:,g}")
    days.minorticks_off()
    hours.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    for text in days.legend(days.lines, [str(line.get_label()) for line in days.lines]).texts:
        text.set_parse_math(False)  # a file's name may hold a dollar sign
    size, tokens = plans[0]["parameters"] / 1e9, plans[0]["tokens"] / 1e9
    figure.suptitle(f"Predicted: {size:.4g}B parameters on {tokens:,.4g}B tokens", size=11)
    save(figure, path)


def _spaced(counts: list[int]) -> list[int]:
    """Keep the tick positions whose labels do not overlap on a logarithmic axis."""
    kept, gap = counts[:1], (counts[-1] / counts[0]) ** (1 / 11)
    for count in counts[1:]:
        if count >= gap * kept[-1]:
            kept.append(count)
    return kept


def tidy(axes: Axes) -> None:
    """Give a panel plain numbers, a light grid and an open frame."""
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#ececec")


def save(figure: Figure, path: Path) -> None:
    """Save a figure in the format that the file's name asks for."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"the chart's name must end in {', '.join(FORMATS)}, unlike {path}")
    figure.savefig(path, dpi=110)
