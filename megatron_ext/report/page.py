"""Render the report as HTML. Users' text enters it only through `escape`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from html import escape
from pathlib import Path

import numpy as np

from megatron_ext.checkpoint.folders import MANIFEST, TRACKER
from megatron_ext.report import charts, heat_maps
from megatron_ext.report.comparing import comparison_warnings
from megatron_ext.report.layers import LayerHistory
from megatron_ext.report.runs import PARTS, RUN_FILES, Curve, LoggedRun, LoggedStart, read_runs
from megatron_ext.util import events, layer_log
from megatron_ext.util.errors import UsageError
from megatron_ext.util.outputs import require_replaceable

TITLES = {
    "loss": "Training loss",
    "valid_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "tokens_per_second": "Throughput, tokens a second",
    "lr": "Learning rate",
}
NORM_TITLES = {
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "activation_rms": "Activation RMS",
}
OWN_FILES = (*RUN_FILES, MANIFEST, TRACKER, events.FILE, layer_log.FILE, layer_log.ABANDONED_FILE)
# Only the latest of a run are shown, which bounds the page's size.
SHOWN_INCIDENTS, SHOWN_STRETCHES = 100, 3
ABSENT = "\N{EN DASH}"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 1200px; margin: 0 auto; padding: 1rem 1.25rem 3rem }
h1 { font-size: 1.5rem; margin-bottom: 0 } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
p { color: #555; margin: .4rem 0 } figure { margin: 0 } figcaption { font-weight: 600 }
svg { width: 100%; height: auto } svg text { font-family: inherit !important }
.key { position: sticky; top: 0; background: #fff; padding: .4rem 0; display: flex;
  flex-wrap: wrap; gap: 0 1.25rem }
.key, summary { overflow-wrap: anywhere } summary { cursor: pointer; margin-top: .8rem }
.charts { display: grid; gap: 1rem 1.5rem;
  grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
.maps { grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: .5rem }
h3 { font-size: 1rem; font-weight: 400; margin: 1.2rem 0 .4rem; overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem;
  border-bottom: 1px solid #e4e4e4; font-variant-numeric: tabular-nums }
td { overflow-wrap: anywhere; min-width: 5rem } thead th { border-color: #999 }
.settings td { min-width: 11rem }
tbody th { font-weight: 400; white-space: nowrap } .differs { background: #fff6dd }
i { display: inline-block; width: .75em; height: .75em; border-radius: 2px; margin-right: .4em }
"""


def write_report(folders: Sequence[Path], output: Path, axis: str = "step") -> list[str]:
    """Write the page, and return the warnings that it shows."""
    if output.name in OWN_FILES or output.is_dir():
        kind = "a folder" if output.is_dir() else "the name of a run's own file"
        raise UsageError(f"--output {output} is {kind}: give a file such as report.html")
    require_replaceable(output, "--output", "a report", b"<h1>Training report</h1>", b"<p>As of 2")
    runs = read_runs(folders)
    page = render(runs, axis)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8", errors="replace")  # a path need not be UTF-8
    return comparison_warnings(runs, axis)


def render(runs: Sequence[LoggedRun], axis: str = "step") -> str:
    labels = [
        f'<i style="background:{charts.color(index)}"></i>{escape(run.name)}'
        for index, run in enumerate(runs)
    ]
    warnings = (
        f'<p class="differs">Warning: {escape(w)}</p>' for w in comparison_warnings(runs, axis)
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(", ".join(run.name for run in runs))}: training report</title>
<style>{STYLE}</style>
<h1>Training report</h1>
<p>As of {datetime.now(UTC):%Y-%m-%d %H:%M} UTC</p>
{"".join(warnings)}{_overview(runs, labels)}
<h2>Curves</h2>
{_curves(runs, labels, axis)}
<h2>Layers</h2>
{_layers(runs, labels, axis)}
<h2>Spikes, rollbacks and the switch to prefixes</h2>
{"".join(map(_incidents, runs, labels)) or "<p>None are recorded.</p>"}
<h2>Settings</h2>
<div class="settings">{_settings(runs, labels)}</div>
<h2>Starts and restarts</h2>
{"".join(map(_history, runs, labels))}
</html>
"""


def _overview(runs: Sequence[LoggedRun], labels: list[str]) -> str:
    head = ["Run", "Step", "Last loss", "Last validation", "Best validation"]
    head += ["Median tokens/s", "Logged overflows", "Restarts", "Spikes", "Rollbacks"]
    return _table(head, map(_row, labels, map(_figures, runs)))


def _figures(run: LoggedRun) -> list[str]:
    loss, valid, speed = (run.curves[name] for name in ("loss", "valid_loss", "tokens_per_second"))
    speeds = speed.finite.values
    return [
        f"{loss.steps[-1]:,.0f}" if len(loss.steps) else "no step yet",
        _last(loss),
        _last(valid),
        _best(valid.finite),
        f"{np.median(speeds):,.0f}" if len(speeds) else ABSENT,
        f"{np.count_nonzero(~np.isfinite(run.curves['grad_norm'].values)):,}",
        str(len(run.starts) - 1) if run.starts else ABSENT,
        *(str(sum(x.kind == kind for x in run.incidents)) for kind in ("spike", "rollback")),
    ]


def _last(curve: Curve) -> str:
    if not len(curve.values):
        return ABSENT
    return f"{curve.values[-1]:#.5g}" if np.isfinite(curve.values[-1]) else "not finite"


def _best(curve: Curve) -> str:
    if not len(curve.values):
        return ABSENT
    return f"{curve.values.min():#.5g} at {curve.steps[curve.values.argmin()]:,.0f}"


def _curves(runs: Sequence[LoggedRun], labels: list[str], axis: str) -> str:
    titles = TITLES | _part_titles(runs)
    lengths = {
        name: max(len(run.curves[name].steps) for run in runs if name in run.curves)
        for name in titles
    }
    if not any(lengths.values()):
        return "<p>Nothing has been logged yet.</p>"
    note = "&#9650; marks a restart, and &times; a value that was not finite, as in an overflow."
    kinds = {each.kind for run in runs for each in run.incidents}
    if "prefix" in kinds:
        note += " A dotted line marks the switch from causal training to prefixes."
    if kinds - {"prefix"}:
        note += (
            " &#9675; marks a spike, &#9670; a divergence, and &#9664; the step that a rollback"
            " went back to. The steps that it skipped are shaded."
        )
    if max(lengths.values()) > 2 * charts.BINS:
        note += " A long curve shows local medians, and its extremes in a paler line."
    runs = [run.along(axis) for run in runs]
    if axis != "step":
        note += " The axis is exact where every step was logged, and estimated otherwise."
    key = "".join(f"<span>{label}</span>" for label in labels)
    figures = "".join(
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f"{charts.draw(runs, name, axis) if lengths[name] else '<p>Not logged yet.</p>'}</figure>"
        for name, title in titles.items()
    )
    return (
        f'<p>{note}</p><div><div class="key">{key}</div><div class="charts">{figures}</div></div>'
    )


def _part_titles(runs: Sequence[LoggedRun]) -> dict[str, str]:
    """Name the losses that runs have logged for each denoiser or corpus."""
    names = sorted({name for run in runs for name in run.curves if name.startswith(PARTS)})
    parts = (name.split("/", 1) for name in names)
    return {f"{whole}/{part}": f"{TITLES[whole]}: {part}" for whole, part in parts}


def _layers(runs: Sequence[LoggedRun], labels: list[str], axis: str) -> str:
    if not any(run.layers or run.abandoned for run in runs):
        return "<p>No norms of layers are logged. See <code>--log-layers-interval</code>.</p>"
    parts = [
        "<p>Gradients are before clipping. A value lasts until the next logged step, and a column"
        " with several shows their max. Red is not finite, white was not logged, and grey steps"
        " were skipped.</p>"
    ]
    drawn = [run.along(axis) for run in runs]
    for index, (run, on_axis, label) in enumerate(zip(runs, drawn, labels, strict=True)):
        if on_axis.layers:
            maps = _maps(on_axis.layers, on_axis, charts.last_step(drawn), axis, f"run {index}")
            parts.append(f"<h3>{label}</h3>{maps}")
        parts += _abandoned(run, label, f"abandoned {index}")
    return "".join(parts)


def _abandoned(run: LoggedRun, label: str, salt: str) -> list[str]:
    """Draw the latest abandoned stretches that a spike or a divergence fell in."""
    alarms = [each for each in run.incidents if each.kind in ("spike", "divergence")]
    marked = replace(run, starts=[], incidents=alarms)
    stretches = [x for x in run.abandoned if any(x.start < each.step <= x.end for each in alarms)]
    return [
        f"<h3>{label}: steps {x.start + 1:,} to {x.end:,.0f}, which it abandoned</h3>"
        + _maps(x, marked, x.end, "step", f"{salt} {number}")
        for number, x in enumerate(stretches[-SHOWN_STRETCHES:])
    ]


def _maps(history: LayerHistory, run: LoggedRun, end: float, axis: str, salt: str) -> str:
    figures = "".join(
        f"<figure><figcaption>{NORM_TITLES[name]}</figcaption>"
        f"{heat_maps.draw(table, run, (history.start, end), axis, f'{salt} {name}')}</figure>"
        for name, table in history.tables.items()
    )
    return f'<div class="charts maps">{figures}</div>'


def _incidents(run: LoggedRun, label: str) -> str:
    count, shown = len(run.incidents), run.incidents[-SHOWN_INCIDENTS:]
    if not count:
        return ""
    rows = [_row(escape(each.time), [f"{each.step:,}", each.message]) for each in shown]
    size = f"the last {len(shown)} of {count:,}" if count > len(shown) else count
    return (
        f"<details{' open' if count <= 10 else ''}><summary>{label} ({size})</summary>"
        f"{_table(['Time', 'Step', 'What happened'], rows)}</details>"
    )


def _settings(runs: Sequence[LoggedRun], labels: list[str]) -> str:
    latest = [run.starts[-1] if run.starts else LoggedStart("", 0, {}, {}, []) for run in runs]
    rows = []
    for group in ([start.summary for start in latest], [start.flags for start in latest]):
        for name in dict.fromkeys(itertools.chain(*group)):
            cells = [settings.get(name, ABSENT) for settings in group]
            known = {cell for cell, run in zip(cells, runs, strict=True) if run.starts}
            rows.append(_row(escape(name), cells, differs=len(known) > 1))
    if not rows:
        return "<p>None are recorded yet.</p>"
    shading = " Rows that differ are shaded." if len(runs) > 1 else ""
    return f"<p>As of each run's latest start.{shading}</p>{_table(['', *labels], rows)}"


def _history(run: LoggedRun, label: str) -> str:
    rows = [
        _row(escape(start.time), [f"{start.step:,}", _hosts(start), _changes(before, start)])
        for before, start in zip([*run.starts[:1], *run.starts], run.starts, strict=False)
    ]
    head = ["Time", "From step", "Hosts", "Changed flags"]
    return (
        f"<details{' open' if len(rows) <= 10 else ''}><summary>{label} ({len(rows)})</summary>"
        f"{_table(head, rows) if rows else '<p>None are recorded yet.</p>'}</details>"
    )


def _hosts(start: LoggedStart) -> str:
    hosts = list(dict.fromkeys(start.hosts))
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if len(hosts) > 4 else "")


def _changes(before: LoggedStart, after: LoggedStart) -> str:
    return "; ".join(
        f"{flag} {before.flags.get(flag, 'unset')} \N{RIGHTWARDS ARROW} "
        f"{after.flags.get(flag, 'unset')}"
        for flag in before.flags | after.flags
        if before.flags.get(flag) != after.flags.get(flag)
    )


def _row(heading_html: str, texts: Iterable[str], differs: bool = False) -> str:
    cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
    return f"<tr{' class="differs"' if differs else ''}><th>{heading_html}</th>{cells}</tr>\n"


def _table(headings_html: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings_html)
    return (
        f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )
