"""Read a run's layer norms into tables, and its spikes and rollbacks into a list."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megatron_ext.util import layer_log, metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import read_events

KINDS = ("spike", "recovery", "divergence", "rollback", "prefix")

Rescale = Callable[[np.ndarray], np.ndarray]  # from steps to another axis


@dataclass(frozen=True)
class Incident:
    """One event of `KINDS`."""

    kind: str
    step: float
    time: str
    message: str
    to_step: float = 0  # of a rollback, as is the next
    skipped: tuple[float, float] = (0, 0)  # after the first of these steps, up to the second

    def rescaled(self, rescale: Rescale) -> Incident:
        step, to_step, *skipped = rescale(np.array([self.step, self.to_step, *self.skipped]))
        return replace(self, step=step, to_step=to_step, skipped=(skipped[0], skipped[1]))


@dataclass(frozen=True)
class LayerTable:
    """One norm by step and part. NaN means not logged, and infinity means not finite."""

    steps: np.ndarray  # `[steps]`, ascending
    parts: list[str]  # from the model's input to its output
    values: np.ndarray  # `[steps, parts]`


@dataclass(frozen=True)
class LayerHistory:
    """The tables of a stretch of steps that follows `start`, by the name of their norm."""

    start: int
    tables: dict[str, LayerTable]

    @property
    def end(self) -> float:
        return float(max(table.steps[-1] for table in self.tables.values()))

    def rescaled(self, rescale: Rescale) -> LayerHistory:
        tables = {name: replace(x, steps=rescale(x.steps)) for name, x in self.tables.items()}
        return LayerHistory(int(rescale(np.array(self.start))), tables)


def read_incidents(folder: Path) -> list[Incident]:
    incidents = []
    for event in read_events(folder):
        if (kind := event.get("event")) not in KINDS:
            continue
        try:
            found = Incident(kind, int(event["step"]), str(event["time"]), str(event["message"]))
            if kind == "rollback":
                skipped = (int(event["first_skipped"]) - 1, int(event["last_skipped"]))
                found = replace(found, to_step=int(event["to_step"]), skipped=skipped)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"the events of {folder} have a damaged {kind} ({error!r}): delete that line"
            ) from None
        incidents.append(found)
    return incidents


def read_layers(folder: Path) -> LayerHistory | None:
    path = folder / layer_log.FILE
    return _history(path, 0, metrics.iter_metrics(path))


def read_abandoned(folder: Path) -> list[LayerHistory]:
    """Return the stretches that rollbacks and resumes have abandoned, oldest first."""
    path = folder / layer_log.ABANDONED_FILE
    stretches = itertools.groupby(_numbered(path), key=lambda each: each[0])
    found = (_history(path, start, (x for _, x in lines)) for (_, start), lines in stretches)
    return [history for history in found if history]


def _numbered(path: Path) -> Iterator[tuple[tuple[int, int], metrics.Record]]:
    """Yield each line after the number of its stretch and the step that the run went back to."""
    number, previous = 0, 0
    for record in metrics.iter_metrics(path):
        if type(record.get("to_step")) is not int:
            raise UsageError(f"{path}, step {record['step']}, has no to_step: move the file away")
        number, previous = number + (record["step"] <= previous), record["step"]
        yield (number, record["to_step"]), record


def _history(path: Path, start: int, records: Iterable[metrics.Record]) -> LayerHistory | None:
    """Pack each line as it is read, since a run of months has millions of values."""
    steps: list[int] = []
    rows: dict[str, list[np.ndarray]] = {name: [] for name in layer_log.NORMS}
    parts: dict[str, dict[str, None]] = {name: {} for name in layer_log.NORMS}
    for record in records:
        steps.append(record["step"])
        for name, known in parts.items():
            try:
                known |= dict.fromkeys(record[name].keys())
                values = (record[name].get(part, math.nan) for part in known)
                rows[name].append(np.array([math.inf if x is None else float(x) for x in values]))
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                raise UsageError(
                    f"{path}, step {record['step']}: {name} must give a number or null for each "
                    "layer. Move the file away to see the curves"
                ) from None
    tables = {name: _table(steps, list(parts[name]), rows[name]) for name in parts if parts[name]}
    return LayerHistory(start, tables) if tables else None


def _table(steps: list[int], parts: list[str], rows: list[np.ndarray]) -> LayerTable:
    values = np.full((len(rows), len(parts)), np.nan)
    for target, row in zip(values, rows, strict=True):
        target[: len(row)] = row  # an early line may have had fewer parts
    order, names = np.argsort(steps, kind="stable"), sorted(parts, key=layer_log.depth)
    columns = [parts.index(name) for name in names]
    return LayerTable(np.array(steps, float)[order], names, values[np.ix_(order, columns)])
