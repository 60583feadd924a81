"""Read and write `metrics.jsonl`, which has one JSON object on each line."""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import write_atomically

FORMAT_VERSION = 1
FILE = "metrics.jsonl"

Record = dict[str, Any]


def read_metrics(path: Path) -> list[Record]:
    return list(iter_metrics(path))


def iter_metrics(path: Path) -> Iterator[Record]:
    """Yield the records, except a last one that is still being written or was cut by a crash."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if not text:
                continue
            try:
                record = json.loads(text.decode())
                is_newer = record.get("format_version", 1) > FORMAT_VERSION
                step = record.get("step")
                is_valid = type(step) is int or (type(step) is float and step.is_integer())
            except (ValueError, TypeError, AttributeError, RecursionError):
                if _is_cut_short(line, text, number):
                    return
                is_newer = is_valid = False
            if is_newer:
                raise UsageError(f"{path} was written by a later release: upgrade megatron-ext")
            if not is_valid:
                raise UsageError(
                    f"{path}, line {number}, is not a line of metrics: "
                    'each is one JSON object in UTF-8, with a whole number as its "step"'
                )
            yield record


def _is_cut_short(line: bytes, text: bytes, number: int) -> bool:
    """Tell an unfinished last line from a whole file in another format or with other line ends."""
    starts_well = number > 1 or text.startswith((b"{", b"\0"))  # a crash may leave zeros
    return starts_well and not line.endswith(b"\n") and b"\r" not in text


def append_metrics(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))


def cut_metrics(path: Path, step: int) -> list[Record]:
    """Drop the steps after `step`, which are about to be run again, and return what stays."""
    records = [record for record in read_metrics(path) if record["step"] <= step]
    write_atomically(path, "".join(map(_line, records)))
    return records


def _line(record: Record) -> str:
    """Serialise a record. JSON has no NaN or infinity, so those become null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite | {"format_version": FORMAT_VERSION}) + "\n"
