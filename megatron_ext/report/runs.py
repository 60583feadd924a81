"""Read run folders into curves, even while they are being written."""

from __future__ import annotations

import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from megatron_ext.report.layers import (
    Incident,
    LayerHistory,
    read_abandoned,
    read_incidents,
    read_layers,
)
from megatron_ext.util import metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned

FIGURES = ("loss", "valid_loss", "grad_norm", "loss_scale", "tokens_per_second", "lr")
# The figure of each step that an axis sums. Time is that of the tokens, at the step's speed.
AXES = {"scored-tokens": "target_tokens", "operations": "operations", "time": "tokens"}
PARTS = ("loss/", "valid_loss/")  # by denoiser or corpus
STARTS = "run.json"
RUN_FILES = (metrics.FILE, STARTS, "train.log")


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray  # ascending
    values: np.ndarray  # NaN where the run logged null

    @property
    def finite(self) -> Curve:
        keep = np.isfinite(self.values)
        return Curve(self.steps[keep], self.values[keep])


@dataclass(frozen=True)
class LoggedStart:
    time: str
    step: int
    summary: dict[str, str]
    flags: dict[str, str]
    hosts: list[str]


@dataclass(frozen=True)
class LoggedRun:
    name: str
    curves: dict[str, Curve]
    starts: list[LoggedStart]
    incidents: list[Incident] = field(default_factory=list)
    layers: LayerHistory | None = None
    abandoned: list[LayerHistory] = field(default_factory=list)  # always by step

    def summed(self, axis: str, steps: np.ndarray) -> np.ndarray:
        """Sum an axis up to each step. Steps that were not logged count as the next one."""
        logged, speed = self.curves[AXES[axis]], self.curves["tokens_per_second"]
        if axis == "time" and len(logged.steps):
            seconds = logged.values / np.interp(logged.steps, speed.steps, speed.values)
            logged = Curve(logged.steps, seconds)
        if not len((logged := logged.finite).steps):
            if not np.any(steps):
                return steps
            raise UsageError(f"{self.name} has logged no {AXES[axis]}: use --x-axis step")
        totals = (np.diff(logged.steps, prepend=0) * logged.values).cumsum()
        beyond = np.maximum(0, steps - logged.steps[-1]) * logged.values[-1]
        return np.interp(steps, [0, *logged.steps], [0, *totals]) + beyond

    def along(self, axis: str) -> LoggedRun:
        """Return the same run with this axis in place of steps."""
        if axis == "step":
            return self
        count = partial(self.summed, axis)
        curves = {name: Curve(count(c.steps), c.values) for name, c in self.curves.items()}
        starts = [replace(each, step=int(count(np.array(each.step)))) for each in self.starts]
        incidents = [each.rescaled(count) for each in self.incidents]
        layers = self.layers.rescaled(count) if self.layers else None
        return replace(self, curves=curves, starts=starts, incidents=incidents, layers=layers)


def read_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Read run folders. One that is named twice, as through a link, is read once."""
    folders: dict[Path, Path] = {}
    for folder in map(_folder, paths):
        folders.setdefault(folder.resolve(), folder)
    return [_run(_name(folder, list(folders.values())), folder) for folder in folders.values()]


def _run(name: str, folder: Path) -> LoggedRun:
    health = read_incidents(folder), read_layers(folder), read_abandoned(folder)
    return LoggedRun(name, _curves(folder), _starts(folder), *health)


def _folder(path: Path) -> Path:
    folder = path.parent if path.name == metrics.FILE and path.is_file() else path
    if not any((folder / name).exists() for name in RUN_FILES):
        cause = f"has no {metrics.FILE}" if folder.exists() else "does not exist"
        raise UsageError(f"{path} {cause}: name a folder that was given to --run-dir")
    return folder.resolve() if ".." in folder.parts else folder.absolute()


def _name(folder: Path, folders: list[Path]) -> str:
    """Name a run by the shortest end of its path that no other run shares."""
    for length in range(1, len(folder.parts)):
        end = folder.parts[-length:]
        if sum(other.parts[-length:] == end for other in folders) == 1:
            return os.path.join(*end)
    return str(folder)


def _curves(folder: Path) -> dict[str, Curve]:
    """Read the metrics into packed arrays: a million dictionaries would take a gigabyte."""
    path = folder / metrics.FILE
    columns = {name: (array("d"), array("d")) for name in (*FIGURES, *AXES.values())}
    for record in metrics.iter_metrics(path):
        for name, value in record.items():
            if name not in columns and name.startswith(PARTS):
                columns[name] = (array("d"), array("d"))
            if name in columns:
                steps, values = columns[name]
                try:
                    steps.append(record["step"])
                    values.append(math.nan if value is None else value)
                except (TypeError, OverflowError):
                    raise UsageError(
                        f"{path}, step {record['step']}: {name} must be a number or null, "
                        f"not {value!r:.40}"
                    ) from None
    return {name: _in_order(np.asarray(x), np.asarray(y)) for name, (x, y) in columns.items()}


def _in_order(steps: np.ndarray, values: np.ndarray) -> Curve:
    order = np.argsort(steps, kind="stable")
    return Curve(steps[order], values[order])


def _starts(folder: Path) -> list[LoggedStart]:
    path = folder / STARTS
    if not path.exists():
        return []
    content = read_versioned(path, 1)
    try:
        return [
            LoggedStart(
                str(start["time"]),
                int(start["step"]),
                {name: str(text) for name, text in start["summary"].items()},
                {flag: str(value) for flag, value in start["flags"].items()},
                [str(host) for host in start["hosts"]],
            )
            for start in content["starts"]
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}): move it away to see the curves") from None
