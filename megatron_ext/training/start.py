"""Where a run starts from, and whether the flags agree with what is stored there."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.checkpoint import store as checkpoint
from megatron_ext.checkpoint.store import Manifest
from megatron_ext.training.flags import Flags
from megatron_ext.util.errors import UsageError


class Lineage(NamedTuple):
    """Every checkpoint passes it on, so that a requeued job does not obey the same flags twice."""

    origin: str | None = None  # the run or model that this run began from
    origin_step: int | None = None
    back_to: list[Any] | None = None  # the latest --ckpt-step in this run, and the steps it skipped


@dataclass(frozen=True)
class Start:
    folder: Path
    manifest: Manifest
    resumes: bool  # False where only the weights are taken
    lineage: Lineage

    @property
    def step(self) -> int:
        return self.manifest.step if self.resumes else 0

    @property
    def training(self) -> dict[str, Any]:
        return (self.manifest.training or {}) if self.resumes else {}


def find_start(flags: Flags, own: Path) -> Start | None:
    """The run's own checkpoints win, so that a requeued job goes on where it stopped."""
    latest = checkpoint.latest_checkpoint(own)
    source = flags.load or flags.pretrained_checkpoint
    origin, step = _asked(flags, own)
    if latest is None:
        if source is None and flags.ckpt_step is None:
            return None
        folder = _at_step(checkpoint.find_checkpoint(source or own), flags.ckpt_step)
        resumes = bool(flags.load) and not flags.finetune
        return _open(folder, resumes, Lineage(origin, step))

    lineage = _lineage(latest)
    is_origins_step = origin is not None and step == lineage.origin_step
    back_to = [step, sorted(flags.iterations_to_skip)]
    if step is not None and not is_origins_step and back_to != lineage.back_to:
        latest = _at_step(latest, step)
        lineage = _lineage(latest)._replace(back_to=back_to)
    if origin not in (None, lineage.origin):
        raise UsageError(
            f"{own} already has checkpoints that did not come from {source}: "
            "choose another --run-dir, or drop that flag to resume them"
        )
    return _open(latest, True, lineage)


def _asked(flags: Flags, own: Path) -> tuple[str | None, int | None]:
    """The other run that the flags start from, if any, and the step."""
    source = flags.load or flags.pretrained_checkpoint
    if source is None:
        return None, flags.ckpt_step
    path, own = Path(source).resolve(), own.resolve()
    if path.parent == own and (path / checkpoint.MANIFEST).exists():
        return None, checkpoint.read_manifest(path).step
    return None if own in (path, path / "checkpoints") else str(path), flags.ckpt_step


def refuse_differences(start: Start, stored: dict[str, Any], asked: dict[str, Any]) -> None:
    differences = [
        f"{name.replace('_', '-')} is {stored[name]} there and {value} here"
        for name, value in asked.items()
        if stored[name] != value
    ]
    if differences:
        fix = "repeat its flags"
        if start.resumes:
            fix += (
                ", or start anew in another --run-dir (--pretrained-checkpoint takes the weights)"
            )
        raise UsageError(f"cannot continue from {start.folder}: {'; '.join(differences)}: {fix}")


def _lineage(folder: Path) -> Lineage:
    if not (folder / checkpoint.MANIFEST).exists():
        return Lineage()  # going back past a damaged checkpoint must remain possible
    stored = checkpoint.read_manifest(folder).training or {}
    return Lineage(*map(stored.get, Lineage._fields))


def _at_step(folder: Path, step: int | None) -> Path:
    if step is None:
        return folder
    steps = checkpoint.saved_steps(folder.parent)
    if step not in steps:
        raise UsageError(f"--ckpt-step {step}: {folder.parent} has the steps {steps}")
    return checkpoint.step_folder(folder.parent, step)


def _open(folder: Path, resumes: bool, lineage: Lineage) -> Start:
    manifest = checkpoint.read_manifest(folder)
    checkpoint.check_files(folder, manifest)
    if resumes and manifest.training is None:
        raise UsageError(f"{folder} holds weights alone: pass it as --pretrained-checkpoint")
    return Start(folder, manifest, resumes, lineage)
