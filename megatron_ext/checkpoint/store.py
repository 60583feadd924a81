"""A checkpoint on disk: Megatron's `torch_dist` tensors, a manifest and the tokenizer.

docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import pickle
import re
import shutil
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch.distributed.checkpoint import CheckpointException

from megatron_ext.config.presets import Shape
from megatron_ext.objectives.prefix import Objective
from megatron_ext.patches import checkpoint_path
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import flush_to_disk, read_versioned, write_atomically, write_versioned

FORMAT_VERSION = 1
MANIFEST = "sagpt.json"
TRACKER = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Manifest:
    shape: Shape
    objective: Objective
    end_token_id: int | None
    step: int = 0
    training: dict[str, Any] | None = None  # what a run needs to go on; None for imported weights
    files: dict[str, int] = field(default_factory=dict)  # sizes in bytes


def step_folder(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def saved_steps(root: Path) -> list[int]:
    """A folder gets its name only once it is complete."""
    names = (re.fullmatch(r"iter_(\d{7,})", path.name) for path in root.glob("iter_*"))
    return sorted(int(name[1]) for name in names if name)


def latest_checkpoint(root: Path) -> Path | None:
    tracker = root / TRACKER
    if not tracker.exists():
        steps = saved_steps(root)
        return step_folder(root, steps[-1]) if steps else None
    text = tracker.read_text(errors="replace").strip()
    if not text.isdecimal() or not step_folder(root, int(text)).is_dir():
        raise UsageError(
            f"{tracker} holds {text[:20]!r}, but the saved steps are {saved_steps(root)}: "
            "write one of them into it"
        )
    return step_folder(root, int(text))


def find_checkpoint(path: str | Path) -> Path:
    """From a run folder, its `checkpoints` folder, one step's folder or an imported model."""
    path = Path(path)
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        return path
    if found := latest_checkpoint(path / "checkpoints") or latest_checkpoint(path):
        return found
    raise UsageError(
        f"there is no checkpoint in {path}" + ("" if path.exists() else ": it does not exist")
    )


def read_manifest(folder: Path) -> Manifest:
    content = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    try:
        content["shape"] = Shape(**content["shape"])
        content["objective"] = Objective(**content["objective"])
        return Manifest(**content)
    except (KeyError, TypeError) as error:
        raise UsageError(f"{folder / MANIFEST} is damaged: {error!r}") from None


def check_files(folder: Path, manifest: Manifest) -> None:
    for name, size in manifest.files.items():
        path = folder / name
        if not path.exists():
            problem = "is missing"
        elif path.stat().st_size != size:
            problem = f"has {path.stat().st_size} bytes instead of {size} (truncated?)"
        else:
            continue
        earlier = [step for step in saved_steps(folder.parent) if step < manifest.step]
        hint = f"; go back with --ckpt-step {earlier[-1]}" if earlier else ""
        raise UsageError(f"the checkpoint is damaged: {path} {problem}{hint}")


def write_tensors(folder: Path, pieces: list[ShardedTensor]) -> None:
    """On every rank. The folder exists and is empty."""
    checkpoint_path.apply()
    try:
        dist_checkpointing.save(_as_state(pieces), str(folder), validate_access_integrity=False)
    except CheckpointException as error:
        # torch's writer hides the system's error behind one of its own.
        free = shutil.disk_usage(folder).free / 1e9
        raise OSError(
            f"cannot write {folder}. Is the disk ({free:.1f} GB free) or a quota full? "
            + _first_cause(error)
        ) from None


def read_tensors(folder: Path, pieces: list[ShardedTensor]) -> None:
    """On every rank. Fills the pieces in place, and reads nothing that they do not cover."""
    try:
        with warnings.catch_warnings():  # both are about how Megatron calls torch
            warnings.filterwarnings("ignore", "The argument order|torch.distributed is disabled")
            TorchDistLoadShardedStrategy().load(_as_state(pieces), folder)
    except CheckpointException as error:
        raise UsageError(f"cannot read {folder}: {_first_cause(error)}") from None
    except (CheckpointingException, pickle.UnpicklingError) as error:
        raise UsageError(f"cannot read {folder}: {error}") from None


def seal(draft: Path, manifest: Manifest) -> None:
    """On one rank, once all have written: add the manifest."""
    files = [path for path in sorted(draft.rglob("*")) if path.is_file()]
    for path in files:
        if path.suffix != ".distcp":  # each rank has flushed its own tensors
            flush_to_disk(path)
    sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
    write_versioned(draft / MANIFEST, FORMAT_VERSION, asdict(manifest) | {"files": sizes})
    flush_to_disk(draft)


def commit(draft: Path, folder: Path, manifest: Manifest) -> None:
    seal(draft, manifest)
    draft.rename(folder)
    flush_to_disk(folder.parent)


def mark_latest(root: Path, step: int) -> None:
    write_atomically(root / TRACKER, str(step))
    flush_to_disk(root)


def _as_state(pieces: list[ShardedTensor]) -> dict[str, ShardedTensor]:
    return {str(index): piece for index, piece in enumerate(pieces)}


def _first_cause(error: CheckpointException) -> str:
    rank, (cause, _trace) = min(error.failures.items())
    return f"{str(cause)[:300]} (rank {rank})"
