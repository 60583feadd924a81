"""This module expands files, folders and patterns into one list, the same on every machine."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_ext.data.corpus import FILES, has_manifest
from megatron_ext.data.data_sets import left_out
from megatron_ext.data.documents import FORMATS
from megatron_ext.data.records import extension
from megatron_ext.util.errors import UsageError


def find_files(inputs: Sequence[str | Path]) -> tuple[list[Path], dict[Path, str]]:
    """List the files to read, and say what each of the folders' other files is."""
    files: list[Path] = []
    ignored: dict[Path, str] = {}
    for name in inputs:
        before = len(files)
        for path in _matches(os.path.expanduser(name)):
            if path.is_dir():
                found = list(_walk(path))
                others = {x: "of unknown extension" for x in found if extension(x) not in FORMATS}
                others |= left_out(path, [file for file in found if file not in others])
                files += [file for file in found if file not in others]
                ignored |= others
            elif path.is_file():
                files.append(path)
            else:
                raise UsageError(f"{path} is a pipe, a device or a broken link: give a plain file")
        if len(files) == before and (held_out := [x for x in ignored if "split" in ignored[x]]):
            raise UsageError(f"{name} has no train split: name the files, such as {held_out[0]}")
        if len(files) == before and has_manifest(Path(name)):
            raise UsageError(f"{name} is a prepared corpus already: train on it with --corpus")
        if len(files) == before:
            raise UsageError(
                f"{name} holds no text, JSON or CSV file (.txt, .md, .rst, .jsonl, .json, .csv, "
                ".tsv), nor Parquet or Arrow: give files of other names one by one, or by a pattern"
            )
    # A pattern such as `data/**` matches a file and each folder above it.
    chosen = {file.resolve(): file for file in files}
    return list(chosen.values()), {
        x: why for x, why in ignored.items() if x.resolve() not in chosen
    }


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
