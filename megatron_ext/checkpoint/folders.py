"""Find a run's checkpoint folders, mark them, set them aside and prune them, without torch."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_ext.util import metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import read_events, whole_records
from megatron_ext.util.files import STAGING_SUFFIX, staging_path, write_atomically

MANIFEST = "sagpt.json"
TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # stock Megatron's name for a folder of weights without a step
STEP_FILES = (".metadata", "*.distcp", "mp_rank_*", "*/.zarray")  # in any of Megatron's formats
SUSPECT_SUFFIX = ".damaged"
CONFIRMING_STEPS = 10  # the calm steps after a state that make it healthy
RUINOUS_SCORE = 5  # of a spike that was under way at a save: its high steps less its calm ones


def step_folder(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def folder_step(folder: Path) -> int | None:
    name = re.fullmatch(r"iter_(\d{7,})", folder.name)
    return int(name[1]) if name else None


def saved_steps(root: Path) -> list[int]:
    """List the steps of the complete checkpoints.

    A folder gets its name only once it is complete.
    """
    return sorted(step for step in map(folder_step, root.glob("iter_*")) if step is not None)


def healthy_step(root: Path, trusted_step: int) -> int | None:
    """Return the newest checkpoint's step among those up to `trusted_step`, which are healthy."""
    return max((step for step in saved_steps(root) if step <= trusted_step), default=None)


def best_checkpoint(root: Path, metrics_file: Path) -> tuple[int, float] | tuple[None, None]:
    """Return the step and the loss of the checkpoint that validated best, if any was validated."""
    steps, found = saved_steps(root), []
    with contextlib.suppress(FileNotFoundError), metrics_file.open("rb") as file:
        lines = (line for line in file if b'"valid_loss"' in line)  # of perhaps a million
        for record in whole_records(metrics_file, lines, metrics.FORMAT_VERSION):
            if record.get("step") in steps and isinstance(record.get("valid_loss"), float):
                found.append((record["step"], record["valid_loss"]))
    return min(reversed(found), key=lambda each: each[1], default=(None, None))


def latest_checkpoint(root: Path) -> Path | None:
    """Return the checkpoint that the tracker file names or, without that file, the newest one."""
    tracker = root / TRACKER
    if not tracker.exists():
        steps = saved_steps(root)
        return step_folder(root, steps[-1]) if steps else None
    text = tracker.read_text(errors="replace").strip()
    if text == RELEASE and (root / RELEASE).is_dir():
        return root / RELEASE
    if not text.isdecimal() or not step_folder(root, int(text)).is_dir():
        raise UsageError(
            f"{tracker} holds {text[:20]!r}, but the saved steps are {saved_steps(root)}: "
            "write one of them into it"
        )
    return step_folder(root, int(text))


def find_checkpoint(path: str | Path, accepts_diverged: bool = False) -> Path:
    """Find the checkpoint in a run folder, its `checkpoints`, a step's folder or a model's.

    The latest of a run that has diverged is refused, unless its own folder is named.
    """
    path = Path(path)
    if (path / MANIFEST).exists() or _has_any(path, STEP_FILES):
        return path
    if found := latest_checkpoint(path / "checkpoints") or latest_checkpoint(path):
        if not accepts_diverged:
            _refuse_diverged(found)
        return found
    raise UsageError(
        f"there is no checkpoint in {path}" + ("" if path.exists() else ": it does not exist")
    )


def stored_judge(folder: Path) -> dict[str, Any]:
    """Return what a checkpoint knows of its run's health. Whoever opens it reports any damage."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads((folder / MANIFEST).read_text())["training"]["health"]["judge"])
    return {}


def _refuse_diverged(latest: Path) -> None:
    root, step, judge = latest.parent, folder_step(latest) or 0, stored_judge(latest)
    spike, trusted = judge.get("spike") or {}, judge.get("trusted_step", -1)
    is_ruined = spike.get("has_diverged") or spike.get("score", 0) >= RUINOUS_SCORE
    events = read_events(root) or read_events(root.parent)
    last = [x for x in events if x["event"] in ("divergence", "rollback", "recovery", "save")][-1:]
    if last and last[0]["event"] == "divergence":  # the harm comes some steps before the spike
        trusted = last[0].get("trusted_step", trusted)
        is_ruined = step > trusted
    if is_ruined:
        healthy = healthy_step(root, trusted)
        way = "it has no healthy one"
        if healthy is not None:
            way = f"the last healthy one is {step_folder(root, healthy)}"
        raise UsageError(
            f"{latest} was saved while its run diverged, and {way}: name the folder of the step "
            "that you want"
        )


def holds_megatron(path: Path) -> bool:
    """Tell whether `path` is like Megatron's `--save` folder, or the folder of one of its steps."""
    return not (path / "config.json").exists() and _has_any(path, (TRACKER, "iter_*", *STEP_FILES))


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def mark_latest(root: Path, step: int) -> None:
    write_atomically(root / TRACKER, str(step))


def mark_suspect(path: Path) -> None:
    """Note that a file failed its check, so that the next start need not search for it."""
    with contextlib.suppress(OSError):  # the damage is the error to report
        path.with_name(path.name + SUSPECT_SUFFIX).touch()


def suspects(folder: Path) -> list[str]:
    """List the names of the files in `folder` that `mark_suspect` has marked."""
    return [mark.stem for mark in folder.glob(f"*{SUSPECT_SUFFIX}")]


def aside_name(folder: Path, stem: str, suffix: str = "") -> Path:
    """Choose an unused name for something that is set aside."""
    name = f"{stem}_set_aside_{time.strftime('%Y%m%d_%H%M%S')}"
    while (folder / (name + suffix)).exists():
        name += "_"
    return folder / (name + suffix)


def remove_staging(root: Path) -> None:
    for staging in root.glob(f"iter_*{STAGING_SUFFIX}"):
        shutil.rmtree(staging)


def set_aside_after(root: Path, step: int) -> Path | None:
    """Move the checkpoints after `step`, if there are any, into a new folder, and return it."""
    later = [saved for saved in saved_steps(root) if saved > step]
    if not later:
        return None
    if step_folder(root, step).is_dir():
        mark_latest(root, step)
    else:  # the run goes back to its beginning
        (root / TRACKER).unlink(missing_ok=True)
    aside = aside_name(root, f"after_{step}")
    aside.mkdir()
    for saved in later:
        step_folder(root, saved).rename(step_folder(aside, saved))
    return aside


def prune(root: Path, keep: int, is_spared: Callable[[int], bool]) -> None:
    """Delete all checkpoints but the last `keep` and those of the spared steps."""
    for step in saved_steps(root)[:-keep]:
        if not is_spared(step):
            # The folder is renamed first, so that a half-deleted checkpoint never looks complete.
            step_folder(root, step).rename(staging_path(step_folder(root, step)))
    remove_staging(root)
