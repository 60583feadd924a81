"""Draw curves as inline SVG. Users' text stays out, as matplotlib would read `$` as math."""

from __future__ import annotations

import colorsys
import io
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager

import matplotlib.style
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from megatron_ext.report.runs import Curve, LoggedRun

BINS = 400  # about one bin for each pixel
WIDE_RANGE = 30  # beyond this ratio, one spike would flatten the rest of a linear axis
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "grid.color": "#ececec",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
    "axes.labelcolor": "#555555",
}

Span = tuple[float, float]


def color(index: int) -> str:
    if index < len(PALETTE):
        return PALETTE[index]
    return colors.to_hex(colorsys.hsv_to_rgb(index * 0.618 % 1, 0.8, 0.65))


def extremes(curve: Curve) -> Curve:
    """Keep the min and max of each bin, and both ends, so that no spike is lost."""
    keep = {0, len(curve.steps) - 1}
    for part in _bins(curve.steps):
        values = curve.values[part]
        keep |= {part.start + int(values.argmin()), part.start + int(values.argmax())}
    return Curve(curve.steps[sorted(keep)], curve.values[sorted(keep)])


def medians(curve: Curve) -> Curve:
    parts = _bins(curve.steps)
    return Curve(
        np.array([np.median(curve.steps[part]) for part in parts]),
        np.array([np.median(curve.values[part]) for part in parts]),
    )


def _bins(steps: np.ndarray) -> list[slice]:
    """Split a curve into bins of equal width in steps, since the log interval may change."""
    edges = np.searchsorted(steps, np.linspace(steps[0], steps[-1], BINS, endpoint=False))
    return [slice(a, b) for a, b in itertools.pairwise([*edges, len(steps)]) if a < b]


def draw(runs: Sequence[LoggedRun], name: str, axis: str = "step") -> str:
    """Draw one metric of all runs as SVG."""
    with style(name):
        figure = Figure(figsize=(5.6, 3.1))
        axes = figure.add_axes((0.135, 0.15, 0.845, 0.81))
        last = last_step(runs)
        curves = [run.curves.get(name, Curve(np.zeros(0), np.zeros(0))) for run in runs]
        for index, (run, curve) in enumerate(zip(runs, curves, strict=True)):
            tint = color(index)
            _line(axes, curve.finite, tint)
            _marks(axes, curve.steps[~np.isfinite(curve.values)], (0, last), 1, "x", tint)
            mark_events(axes, run, (0, last), tint)
        _scale(axes, name, np.concatenate([curve.finite.values for curve in curves]))
        label_steps(axes, (-0.02 * last, 1.02 * last), axis)
        return to_svg(figure)


def style(salt: str) -> AbstractContextManager[None]:
    """Return the context to draw in. The salt keeps the ids of a page's charts apart."""
    return matplotlib.style.context(["default", STYLE | {"svg.hashsalt": salt}])


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def label_steps(axes: Axes, limits: Span, axis: str, ticks: int = 7) -> None:
    axes.set(
        xlim=limits, xlabel="seconds of training" if axis == "time" else axis.replace("-", " ")
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_tick)


def last_step(runs: Sequence[LoggedRun]) -> float:
    """Find the last step of any run. All charts share it, so that events line up."""
    ends = [c.steps[-1] for run in runs for c in run.curves.values() if len(c.steps)]
    ends += [start.step for run in runs for start in run.starts]
    ends += [max(each.step, each.skipped[1]) for run in runs for each in run.incidents]
    ends += [run.layers.end for run in runs if run.layers]
    return float(max([1, *ends]))


def mark_events(
    axes: Axes, run: LoggedRun, span: Span, tint: str, on_picture: bool = False
) -> None:
    """Mark spikes and divergences along the top, and restarts and rollbacks along the bottom."""
    rollbacks = [each for each in run.incidents if each.kind == "rollback"]
    _marks(axes, [start.step for start in run.starts[1:]], span, 0, "^", tint)
    _marks(axes, [each.to_step for each in rollbacks], span, 0, "<", tint)
    for kind, marker, fill in (("spike", "o", "white"), ("divergence", "D", tint)):
        steps = [each.step for each in run.incidents if each.kind == kind]
        _marks(axes, steps, span, 1, marker, tint, fill)
    # The last counts, since a run that went back may have passed an earlier one.
    for each in [each for each in run.incidents if each.kind == "prefix"][-1:]:
        if span[0] <= each.step <= span[1]:
            axes.axvline(each.step, color=tint, linestyle=":", linewidth=1)
    if bands := _bands([each.skipped for each in rollbacks], span):
        paint, alpha = ("#dddddd", 1.0) if on_picture else (tint, 0.15)
        place = axes.get_xaxis_transform()
        axes.broken_barh(bands, (0, 1), transform=place, facecolor=paint, alpha=alpha)


def _bands(stretches: Sequence[Span], span: Span) -> list[Span]:
    """Return the start and width of the stretches, each at least a bin wide and none touching."""
    bands: list[Span] = []
    least = (span[1] - span[0]) / BINS
    for start, end in sorted(stretches):
        if bands and start <= sum(bands[-1]) + least:
            end = max(end, sum(bands[-1]))
            start = bands.pop()[0]
        bands.append((start, max(least, end - start)))
    return bands


def _line(axes: Axes, curve: Curve, tint: str) -> None:
    if len(curve.steps) > 2 * BINS:
        outline, curve = extremes(curve), medians(curve)
        axes.plot(outline.steps, outline.values, color=tint, linewidth=0.7, alpha=0.5)
    marker = "o" if len(curve.steps) <= 40 else ""
    axes.plot(curve.steps, curve.values, color=tint, linewidth=1.1, marker=marker, markersize=3)


def _marks(
    axes: Axes,
    steps: ArrayLike,
    span: Span,
    edge: int,
    marker: str,
    tint: str,
    fill: str | None = None,
) -> None:
    """Draw markers along the bottom (0) or the top (1), at most one to a bin."""
    places = np.asarray(steps, float)
    places = places[(span[0] <= places) & (places <= span[1])]
    _, first = np.unique((places / (span[1] - span[0]) * BINS).round(), return_index=True)
    if len(first):
        axes.plot(
            places[first],
            np.full(len(first), edge),
            marker,
            color=tint,
            markerfacecolor=fill or tint,
            markersize=5,
            transform=axes.get_xaxis_transform(),
            clip_on=False,
            zorder=3,
        )


def _scale(axes: Axes, name: str, values: np.ndarray) -> None:
    if not len(values):
        axes.set_yticks([])
        return
    low, high = float(values.min()), float(values.max())
    if name in ("tokens_per_second", "lr"):
        axes.set_ylim(0, 1.08 * high if high > 0 else 1)
    elif low > 0 and name == "loss_scale":
        axes.set_yscale("log", base=2)
        axes.set_ylim(low / 2, high * 2)
    elif low > 0 and high > WIDE_RANGE * low:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        axes.set_ylabel("log scale")
    axes.yaxis.set_major_formatter(_tick if name != "loss_scale" else "{x:.8g}")


def _tick(value: float, position: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if 1e9 > abs(value) >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"
