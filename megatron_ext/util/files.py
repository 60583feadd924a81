"""Writing files so that a crash leaves the old or the new, and reading our versioned JSON."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ext.util.errors import UsageError


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".partial")
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft to fill, which becomes `path` only if all goes well."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not empty: choose another --output")
    draft = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot create {path}: {error.strerror}") from None
    try:
        yield draft
        for file in draft.iterdir():
            flush_to_disk(file)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """The file's content, less its version."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content.pop("format_version"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from None
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to {newest}: "
            "upgrade megatron-ext"
        )
    return content
