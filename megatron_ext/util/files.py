"""Lock folders, write files atomically, and read and write our versioned JSON."""

from __future__ import annotations

import errno
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from megatron_ext.util.errors import UsageError

STAGING_SUFFIX = ".partial"


@contextmanager
def locked(folder: Path, *, wait: bool = False, advice: str = "") -> Iterator[list[str]]:
    """Create `folder`, and lock it so that this process is its only writer.

    This yields a list of warnings, which has one if the file system has no locks. The system frees
    the lock of a killed process, whereas a marker file would stay and block a requeue.
    """
    lock, warnings = filelock.FileLock(folder / ".lock", blocking=wait, fallback_to_soft=False), []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"{folder} is in use by another job: wait for it{advice}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UsageError(f"cannot write to {folder}: {error.strerror}{advice}") from None
        warnings.append(f"{folder} cannot be locked, so a second job would not be refused")
    try:
        yield warnings
    finally:
        lock.release()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_path(path: Path) -> Path:
    return path.with_name(path.name + STAGING_SUFFIX)


@contextmanager
def staged(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield a path to write a file or folder at, which becomes `path` only if all goes well."""
    staging = staging or staging_path(path)
    try:
        yield staging
        for written in [*staging.rglob("*"), staging]:
            if written.suffix != ".distcp":  # each rank has flushed its own tensors
                flush_to_disk(written)
        staging.replace(path)
        flush_to_disk(path.parent)
    finally:
        if staging.is_dir():
            shutil.rmtree(staging, ignore_errors=True)
        else:
            staging.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Stage an output folder, which must not hold anything yet."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not empty: choose another --output")
    staging = path.with_name(f".{path.name}{STAGING_SUFFIX}-{os.getpid()}")
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot create {path}: {error.strerror}") from None
    with staged(path, staging):
        yield staging


def read_text(path: Path) -> str:
    """Read a small text file of the user's, in any of Unicode's encodings and line endings."""
    content = path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise UsageError(f"{path} is not Unicode text: save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: save it as plain text, in UTF-8")
    return text


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our JSON files, of a `format_version` up to `newest`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content["format_version"])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from None
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to {newest}: "
            "upgrade megatron-ext"
        )
    return content
