"""Where a run starts from, and whether the flags agree with what is stored there."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.folders import (
    find_checkpoint,
    folder_step,
    latest_checkpoint,
    saved_steps,
    step_folder,
)
from megatron_ext.checkpoint.lora import AdaptedBase, find_base
from megatron_ext.checkpoint.manifest import (
    Lineage,
    Manifest,
    TrainingRecord,
    is_good,
    last_good_step,
    open_checkpoint,
    read_manifest,
)
from megatron_ext.checkpoint.origin import Origin, find_origin
from megatron_ext.checkpoint.stock import StockCheckpoint, is_stock
from megatron_ext.checkpoint.stock_shape import stock_manifest
from megatron_ext.config.flags import Flags
from megatron_ext.config.shape import SHAPE_FIELDS
from megatron_ext.training.resolving.migration import migrated
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class StartingPoint:
    folder: Path
    manifest: Manifest
    resumes: bool  # False where only the weights are taken
    lineage: Lineage
    imported: Origin | None = None  # the settings of the imported model that it descends from
    base: AdaptedBase | None = None  # of a checkpoint that holds LoRA's matrices
    added_rows: int = 0  # of the manifest's vocabulary, which the stored weights lack

    @property
    def step(self) -> int:
        return self.manifest.step if self.resumes else 0

    @property
    def training(self) -> TrainingRecord | None:
        return self.manifest.training if self.resumes else None


def find_start(flags: Flags, own: Path) -> StartingPoint | None:
    """Find the checkpoint to start from. The run's own win, so that a requeued job goes on."""
    latest = latest_checkpoint(own)
    source = flags.load or flags.pretrained_checkpoint
    origin, step = _asked(flags, own)
    if latest is None:
        if source is None and flags.ckpt_step is None:
            if flags.exit_on_missing_checkpoint:
                raise UsageError(
                    f"--exit-on-missing-checkpoint: there is no checkpoint to resume in {own}: "
                    "check --run-dir, or drop the flag to start a new run"
                )
            return None
        found = find_checkpoint(source or own, accepts_diverged=flags.ckpt_step is not None)
        folder = _at_step(found, flags.ckpt_step)
        lineage = Lineage(origin, step, None, _seen_from(own, origin))
        resumes = bool(flags.load) and not flags.finetune
        if not resumes and is_stock(folder):
            return StartingPoint(folder, _stock_manifest(folder, flags), False, lineage)
        return _open(folder, resumes, lineage, flags)

    lineage = _lineage(latest)
    is_origins_step = origin is not None and step == lineage.origin_step
    back_to = [step, sorted(flags.iterations_to_skip)]
    was_obeyed = is_origins_step or back_to == lineage.back_to
    if step is not None and (not was_obeyed or _is_way_back(latest, step)):
        latest = _at_step(latest, step)
        lineage = _lineage(latest)._replace(back_to=back_to)
    if origin is not None and _has_moved(lineage, origin, own):
        lineage = lineage._replace(origin=origin, origin_from_here=_seen_from(own, origin))
    if origin not in (None, lineage.origin):
        open_checkpoint(latest)  # damage may be why the origin is not known
        raise UsageError(
            f"{own} already has checkpoints that did not come from {source}: "
            "choose another --run-dir, or drop that flag to resume them"
        )
    return _open(latest, True, lineage, flags)


def _seen_from(own: Path, origin: str | None) -> str | None:
    return origin and os.path.relpath(origin, own.resolve())


def _has_moved(lineage: Lineage, origin: str, own: Path) -> bool:
    """Tell whether `origin` is the run's own: moved with the run, or alone under its name."""
    if lineage.origin is None:
        return False
    is_gone, names = (
        not Path(lineage.origin).exists(),
        (Path(lineage.origin).name, Path(origin).name),
    )
    return lineage.origin_from_here == _seen_from(own, origin) or (is_gone and len(set(names)) == 1)


def _asked(flags: Flags, own: Path) -> tuple[str | None, int | None]:
    """Return the other run that the flags start from, if any, and the step."""
    source = flags.load or flags.pretrained_checkpoint
    if source is None:
        return None, flags.ckpt_step
    path, own = Path(source).resolve(), own.resolve()
    if path.parent == own and (step := folder_step(path)) is not None:
        return None, step if flags.ckpt_step is None else flags.ckpt_step
    return None if own in (path, path / "checkpoints") else str(path), flags.ckpt_step


def refuse_differences(
    start: StartingPoint, stored: dict[str, Any], asked: dict[str, Any], advice: str = ""
) -> None:
    """Raise one error that lists each `asked` value which differs from the `stored` one."""
    differences = [
        f"{name.replace('_', '-')} is {stored.get(name, 'not set')} there and {value} here"
        for name, value in asked.items()
        if stored.get(name) != value
    ]
    if differences:
        fix = "repeat its flags" + advice
        if start.resumes:
            fix += (
                ", or start anew in another --run-dir (--pretrained-checkpoint takes the weights)"
            )
        raise UsageError(f"cannot continue from {start.folder}: {'; '.join(differences)}: {fix}")


def _is_way_back(latest: Path, step: int) -> bool:
    """Tell whether every checkpoint after `step` is damaged, so that no progress is given up."""
    return (
        step in saved_steps(latest.parent)
        and not is_good(latest)
        and step == last_good_step(latest)
    )


def _lineage(folder: Path) -> Lineage:
    """Return the newest readable lineage up to this step. Damage must not block going back."""
    own = folder_step(folder) or 0
    for step in reversed([step for step in saved_steps(folder.parent) if step <= own]):
        with contextlib.suppress(UsageError):
            training = read_manifest(step_folder(folder.parent, step)).training
            return training.lineage if training else Lineage()
    return Lineage()


def _at_step(folder: Path, step: int | None) -> Path:
    if step is None:
        return folder
    steps = saved_steps(folder.parent)
    if step not in steps:
        raise UsageError(f"--ckpt-step {step}: {folder.parent} has the steps {steps}")
    return step_folder(folder.parent, step)


def _stock_manifest(folder: Path, flags: Flags) -> Manifest:
    given = flags.chosen(*SHAPE_FIELDS)
    if flags.use_rotary_position_embeddings:
        given["position_embedding_type"] = "rope"
    return stock_manifest(StockCheckpoint(folder), given)


def _open(folder: Path, resumes: bool, lineage: Lineage, flags: Flags) -> StartingPoint:
    manifest = migrated(*open_checkpoint(folder), flags)
    if resumes and manifest.training is None:
        raise UsageError(f"{folder} holds weights alone: pass it as --pretrained-checkpoint")
    origin, base = find_origin(folder, manifest), find_base(folder)
    return StartingPoint(folder, manifest, resumes, lineage, origin, base)
