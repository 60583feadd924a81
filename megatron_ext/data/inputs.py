"""This module expands files, folders and patterns into one list, the same on every machine."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_ext.data.corpus import FILES, has_manifest
from megatron_ext.data.documents import FORMATS, extension
from megatron_ext.util.errors import UsageError


def find_files(inputs: Sequence[str | Path]) -> tuple[list[Path], list[Path]]:
    """List the files to read, and the files of unknown kind that the folders also hold."""
    files: list[Path] = []
    ignored: list[Path] = []
    for name in inputs:
        before = len(files)
        for path in _matches(os.path.expanduser(name)):
            if path.is_dir():
                for file in _walk(path):
                    (files if extension(file) in FORMATS else ignored).append(file)
            elif path.is_file():
                files.append(path)
            else:
                raise UsageError(f"{path} is a pipe, a device or a broken link: give a plain file")
        if len(files) == before and has_manifest(Path(name)):
            raise UsageError(f"{name} is a prepared corpus already: train on it with --corpus")
        if len(files) == before:
            raise UsageError(
                f"{name} holds no text or JSON Lines file (.txt, .md, .rst, .jsonl, .json), nor "
                "Parquet or Arrow: give files of other names one by one, or with a pattern"
            )
    chosen = _distinct(files)
    return list(chosen.values()), [f for key, f in _distinct(ignored).items() if key not in chosen]


def _distinct(files: list[Path]) -> dict[Path, Path]:
    """Drop repeats: a pattern such as `data/**` matches a file and each folder above it."""
    return {file.resolve(): file for file in files}


def _matches(name: str) -> list[Path]:
    if os.path.lexists(name):
        return [Path(name)]
    if not (paths := sorted(map(Path, glob.glob(name, recursive=True)))):
        raise UsageError(f"there is no file or folder that matches {name}")
    return [path for path in paths if not _is_skipped(path)]


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    if (folder / "dataset_dict.json").is_file():
        splits = [str(path) for path in sorted(folder.iterdir()) if path.is_dir()]
        if len(splits) > 1:  # reading them all would train on the test set
            raise UsageError(
                f"{folder} holds several splits of an Arrow data set: name those to read, "
                f"of {', '.join(splits)}"
            )
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or _is_skipped(path):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real))
        else:
            yield path


def _is_skipped(path: Path) -> bool:
    """Tell whether a file belongs to a prepared corpus, or is the datasets library's metadata."""
    if path.name in FILES:
        return has_manifest(path.parent)
    if path.name in ("dataset_info.json", "state.json") or path.match("cache-*.arrow"):
        return (path.parent / "dataset_info.json").is_file() and any(path.parent.glob("*.arrow"))
    return path.name == "dataset_dict.json"
