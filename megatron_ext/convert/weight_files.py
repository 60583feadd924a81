"""A transformers model's safetensors files, read and written a few tensors at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


def find_file(source: str, name: str) -> Path | None:
    """Find a file in a folder or a model on the Hub, and download it if need be."""
    cached_file = require("transformers.utils", "hf").cached_file
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


class WeightFiles:
    """The tensors of a folder or a model on the Hub, by name. No pickle is ever read."""

    def __init__(self, source: str, base_module: str) -> None:
        self._base_module = base_module
        self.aliases: dict[str, str] = {}
        self.paths: dict[str, Path] = {}
        for path in _weight_paths(source):
            with _open(path) as file:
                self.paths |= dict.fromkeys(file.keys(), path)
        self.unread = set(self.paths)

    def stored_name(self, name: str) -> str | None:
        """Find a tensor's stored name. A model that was saved without its head has shorter ones."""
        names = (self.aliases.get(name, name), name.removeprefix(f"{self._base_module}."))
        return next((each for each in names if each in self.paths), None)

    def read(self, name: str) -> torch.Tensor:
        """Map a tensor into memory, for as long as it is used."""
        if not (stored := self.stored_name(name)):
            raise UsageError(f"it lacks the weights {name}")
        self.unread.discard(stored)
        with _open(self.paths[stored]) as file:
            return file.get_tensor(stored)


def _weight_paths(source: str) -> list[Path]:
    if path := find_file(source, SINGLE_FILE):
        return [path]
    if not (index := find_file(source, INDEX)):
        raise UsageError(
            f"it has no {SINGLE_FILE}, and pickled weights are never read: "
            "save it again with transformers' save_pretrained"
        )
    paths = []
    for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        if not (path := find_file(source, name)):
            raise UsageError(f"{name}, which {INDEX} lists, is missing")
        paths.append(path)
    return paths


def _open(path: Path) -> Any:
    safetensors = require("safetensors", "hf")
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path.name} is damaged or incomplete: {error}") from None


def write_weight_files(
    folder: Path, parts: Iterable[dict[str, torch.Tensor]], file_bytes: int
) -> None:
    """Write the parts as they come, closing a file once it has `file_bytes`."""
    files: dict[str, str] = {}
    total_size = 0
    for number, tensors in enumerate(_gathered(parts, file_bytes), 1):
        name = f"model-{number:05d}.safetensors"
        save_weights(tensors, folder / name)
        files |= dict.fromkeys(tensors, name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    if number == 1:
        (folder / name).rename(folder / SINGLE_FILE)
    else:
        index = {"metadata": {"total_size": total_size}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def save_weights(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Write a safetensors file that whoever reads its folder can read, such as a server."""
    require("safetensors.torch", "hf").save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone


def _gathered(parts: Iterable[dict], file_bytes: int) -> Iterable[dict[str, torch.Tensor]]:
    pending: dict[str, torch.Tensor] = {}
    for part in parts:
        pending |= part
        del part
        if sum(tensor.nbytes for tensor in pending.values()) >= file_bytes:
            yield pending
            pending = {}
    if pending:
        yield pending
