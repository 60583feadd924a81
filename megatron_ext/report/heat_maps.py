"""Draw one norm over layers and time, as an SVG with a picture of a fixed size inside it."""

from __future__ import annotations

import itertools

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from megatron_ext.report import charts
from megatron_ext.report.layers import LayerTable
from megatron_ext.report.runs import LoggedRun

LABELLED_ROWS = 16  # beyond this, only some layers have a label
NOT_FINITE = "#e4002b"
LABELS = {
    "output_layer": "head",
    "decoder.final_layernorm": "final norm",
    "encoder.final_layernorm": "encoder norm",
    "encoder_bias": "encoder bias",
    "decoder_bias": "decoder bias",
}


def draw(table: LayerTable, run: LoggedRun, span: tuple[float, float], axis: str, salt: str) -> str:
    """Draw the table over a `span` of the axis, with the marks of `run`."""
    heights = _heights(table.parts)
    cells = columns(table, *span).repeat(heights, axis=1).T
    with charts.style(salt), matplotlib.rc_context({"axes.grid": False}):
        figure = Figure(figsize=(4.4, 3.6 if len(table.parts) > LABELLED_ROWS else 2.6))
        bottom = 0.46 / figure.get_figheight()
        axes = figure.add_axes((0.215, bottom, 0.62, 0.96 - bottom))
        scale = _scale(cells)
        palette = matplotlib.colormaps["viridis"].with_extremes(bad="white")
        picture = palette(scale(np.maximum(cells, scale.vmin or 0)))
        picture[np.isinf(cells)] = colors.to_rgba(NOT_FINITE)
        extent = (*span, 0, len(cells))
        axes.imshow(picture, origin="lower", aspect="auto", interpolation="none", extent=extent)
        charts.mark_events(axes, run, span, "#222222", on_picture=True)
        charts.label_steps(axes, span, axis, ticks=5)
        _label_parts(axes, table.parts, heights)
        _legend(figure.add_axes((0.85, bottom, 0.025, 0.96 - bottom)), scale, palette)
        return charts.to_svg(figure)


def columns(table: LayerTable, first: float, last: float) -> np.ndarray:
    """Return `[BINS, parts]`: the max of each bin, so that no spike is lost.

    A value lasts until the next one, and the last one for as long as any before it.
    """
    width = charts.BINS
    # A step fills the unit that ends at it, as far as that can be seen.
    shares = (table.steps - 1 - first) / (last - first)
    bins = np.clip((shares * width).astype(int), 0, width - 1)
    cells = np.full((width, len(table.parts)), np.nan)
    np.fmax.at(cells, bins, table.values)
    end = bins[-1] + (np.diff(bins).max() if len(bins) > 1 else width)
    empty = np.setdiff1d(np.arange(bins[0], min(end, width)), bins)
    cells[empty] = table.values[np.searchsorted(bins, empty) - 1]
    return cells


def _is_layer(part: str) -> bool:
    return part.rpartition(".")[2].isdecimal()


def _heights(parts: list[str]) -> np.ndarray:
    """Give the parts that are not layers room for their labels, however deep the model is."""
    tall = -(-sum(map(_is_layer, parts)) // LABELLED_ROWS)
    return np.array([1 if _is_layer(part) else max(1, tall) for part in parts])


def _label_parts(axes: Axes, parts: list[str], heights: np.ndarray) -> None:
    """Label the other parts, and as many layers as fit between them."""
    centres, gap = heights.cumsum() - heights / 2, heights.sum() / (LABELLED_ROWS + 8)
    named = [centre for part, centre in zip(parts, centres, strict=True) if not _is_layer(part)]
    count = sum(map(_is_layer, parts))
    every = next(2**n for n in itertools.count() if count <= LABELLED_ROWS * 2**n)
    has_encoder = any(part.startswith("encoder.") for part in parts)
    labels = {}
    for part, centre in zip(parts, centres, strict=True):
        stack, _, number = part.rpartition(".")
        if not _is_layer(part):
            labels[centre] = LABELS.get(part, part)
        elif int(number) % every == 0 and all(abs(centre - other) >= gap for other in named):
            labels[centre] = f"{stack if has_encoder else 'layer'} {number}"
    axes.set_yticks(list(labels), list(labels.values()), parse_math=False, fontsize=8)


def _scale(cells: np.ndarray) -> colors.Normalize:
    """Span the values, on a log scale unless they lie close together."""
    values = cells[np.isfinite(cells) & (cells > 0)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if low and high > 10 * low:
        return colors.LogNorm(low, high)
    return colors.Normalize(low, max(high, 1.001 * low))


def _legend(axes: Axes, scale: colors.Normalize, palette: colors.Colormap) -> None:
    bar = axes.figure.colorbar(matplotlib.cm.ScalarMappable(scale, palette), cax=axes)
    bar.formatter = ticker.StrMethodFormatter("{x:.5g}")
    if isinstance(scale, colors.LogNorm) and (scale.vmax or 0) < 1000 * (scale.vmin or 0):
        bar.locator = ticker.LogLocator(subs=(1, 3))
    bar.minorticks_off()
    axes.spines["outline"].set_visible(False)
    axes.tick_params(labelsize=8)
