"""Read and write `layers.jsonl`, which has each layer's norms for some steps.

Its lines are lines of metrics, in which each of `NORMS` maps the parts of the model to a number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from megatron_ext.util import metrics

FILE = "layers.jsonl"
ABANDONED_FILE = "layers-abandoned.jsonl"
NORMS = ("grad_norm", "weight_norm", "activation_rms")


def append_norms(run_dir: Path, step: int, norms: Mapping[str, Mapping[str, float]]) -> None:
    """Add a step's line, with null for a value that is not finite."""
    record: metrics.Record = {"step": step}
    for name in NORMS:
        values = norms[name]
        record[name] = {part: _rounded(values[part]) for part in sorted(values, key=depth)}
    metrics.append_metrics(run_dir / FILE, record)


def go_back(run_dir: Path, step: int) -> None:
    """Move the lines after `step` to the abandoned ones, since they may explain a divergence."""
    path, abandoned = run_dir / FILE, run_dir / ABANDONED_FILE
    if not path.exists():
        return
    later = [record for record in metrics.iter_metrics(path) if record["step"] > step]
    if later and abandoned.exists():
        with abandoned.open("rb+") as file:  # a crash may have left half a line
            file.truncate(file.read().rfind(b"\n") + 1)
    for record in later:
        metrics.append_metrics(abandoned, record | {"to_step": step})
    metrics.cut_metrics(path, step)


def depth(part: str) -> tuple[int, float, str]:
    """Sort the parts of a model from its input to its output."""
    stack, _, rest = part.partition(".")
    place = {"embedding": 0, "encoder": 2, "decoder": 3, "output_layer": 4}.get(stack, 1)
    return place, int(rest) if rest.isdecimal() else math.inf, part


def _rounded(value: float) -> float | None:
    return float(f"{value:.7g}") if math.isfinite(value) else None
