"""`sagpt.json`, which says what a checkpoint holds. docs/checkpoints.md has the schema.

The keys are spelt out here, so that renaming a field elsewhere never changes the format.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.checkpoint.checksums import (
    CHANGED,
    INDEX,
    SHARD_SUFFIX,
    DamageError,
    check_shard_files,
    checksum,
    read_index,
)
from megatron_ext.checkpoint.folders import (
    MANIFEST,
    find_checkpoint,
    folder_step,
    saved_steps,
    step_folder,
    suspects,
)
from megatron_ext.config.architectures import (
    BUILT_IN_ARCHITECTURES,
    ArchitectureFacts,
    find_architecture,
)
from megatron_ext.config.course import Course
from megatron_ext.config.shape import Shape
from megatron_ext.objectives.base import Objective, find_objective
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned, write_versioned

FORMAT_VERSION = 3
WHOLE_CHECK_BYTES = 2 << 30  # what one process checks in a few seconds


# Each key is stored from the field of the same name. An architecture adds its own to the shape's.
_SHAPE = (
    "num_layers", "hidden_size", "num_attention_heads", "vocab_size", "max_position_embeddings",
    "ffn_hidden_size", "kv_channels", "num_query_groups", "position_embedding_type", "rotary_base",
    "rotary_percent", "rotary_interleaved", "rotary_seq_len_interpolation_factor",
    "use_rope_scaling", "rope_scaling_factor", "normalization", "layernorm_epsilon",
    "add_bias_linear", "add_qkv_bias", "qk_layernorm", "apply_residual_connection_post_layernorm",
    "untie_embeddings_and_output_weights", "swiglu", "squared_relu", "openai_gelu",
)  # fmt: skip
_TRAINING = (
    "preset", "data_order", "corpus", "global_batch_size", "consumed_samples", "scheduled_samples",
    "optimizer", "updates", "loss_scaler", "choices", "settings", "mixture", "validation",
    "health", "fp8_maxima", "corpus_names", "fine_tuning",
)  # fmt: skip
_LINEAGE = ("origin", "origin_step", "back_to", "origin_from_here")


class Lineage(NamedTuple):
    """The flags that a run has obeyed once, so that a requeued job does not obey them again."""

    origin: str | None = None  # the run or model that this run began from
    origin_step: int | None = None
    back_to: list[Any] | None = None  # the latest --ckpt-step in this run, and the steps it skipped
    origin_from_here: str | None = None  # its path from the checkpoints, which a common move keeps


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """What a run needs to go on, beside its tensors."""

    preset: str
    data_order: dict[str, Any]  # what decides which sample an index stands for
    corpus: str | None  # relative to the checkpoints' folder, if it lies inside the run
    global_batch_size: int
    consumed_samples: int
    scheduled_samples: int  # the learning rate's place in its schedule
    optimizer: str | None  # None where its state was not saved
    updates: int  # steps that changed the weights
    loss_scaler: dict[str, Any]
    choices: dict[str, Any] = field(default_factory=dict)  # the micro-batch and kernel of a GPU
    settings: dict[str, str] = field(default_factory=dict)  # by flag, to list what a resume changes
    mixture: dict[str, Any] = field(default_factory=dict)  # how far each corpus has been read
    validation: list[dict[str, Any]] = field(default_factory=list)  # the held-out corpora
    health: dict[str, Any] = field(default_factory=dict)  # recent losses, and the rollbacks
    corpus_names: list[str] = field(default_factory=list)  # of all that it has trained on
    fp8_maxima: list[float] = field(default_factory=list)  # from which the next scales follow
    fine_tuning: dict[str, Any] = field(default_factory=dict)  # the defaults that were chosen
    lineage: Lineage = field(default_factory=Lineage)
    course: Course | None = None  # from format version 3 on


@dataclass(frozen=True)
class Manifest:
    shape: Shape
    objective: Objective  # as the weights read: causal before a late prefix, an adapter's base's
    end_token_id: int | None
    step: int = 0
    training: TrainingRecord | None = None  # None for weights alone
    files: dict[str, int] = field(default_factory=dict)  # sizes in bytes
    checksums: dict[str, str] = field(default_factory=dict)  # of files that carry none themselves

    @property
    def final_objective(self) -> Objective:
        """The objective that the run ends with."""
        course = self.training.course if self.training else None
        if course and course.objective:
            return find_objective(course.objective["name"]).from_record(course.objective)
        return self.objective


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Add the manifest to a folder that holds everything else, with sizes and checksums."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {str(path.relative_to(folder)): path for path in paths if path != folder / MANIFEST}
    training = manifest.training
    content = {
        "architecture": manifest.shape.architecture,
        "shape": _stored(manifest.shape, _shape_keys(manifest.shape.facts)),
        "objective": {"name": manifest.objective.name} | manifest.objective.record(),
        "end_token_id": manifest.end_token_id,
        "step": manifest.step,
        "training": training and _stored_training(training),
        "files": {name: path.stat().st_size for name, path in files.items()},
        "checksums": {
            name: checksum(path.read_bytes())
            for name, path in files.items()
            if path.suffix != SHARD_SUFFIX
        },
    }
    content["checksum"] = _own_checksum(content)
    write_versioned(folder / MANIFEST, FORMAT_VERSION, content)


def _stored_training(training: TrainingRecord) -> dict[str, Any]:
    course = {"course": training.course and asdict(training.course)}
    return _stored(training, _TRAINING) | _stored(training.lineage, _LINEAGE) | course


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest of any released version. Version 1 knew one architecture and objective."""
    content = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    has_checksum = content["format_version"] != 1 or "checksum" in content
    if has_checksum and content.get("checksum") != _own_checksum(content):
        raise UsageError(f"{folder / MANIFEST} is damaged: it {CHANGED}")
    try:
        architecture, objective = content.get("architecture", "decoder"), content["objective"]
        if training := content["training"]:
            lineage = Lineage(**_fields(training, _LINEAGE))
            course = training.get("course") and Course(**training["course"])
            training = TrainingRecord(
                **_fields(training, _TRAINING), lineage=lineage, course=course
            )
        return Manifest(
            _read_shape(folder, architecture, content["shape"]),
            find_objective(objective.get("name", "prefix")).from_record(objective),
            content["end_token_id"],
            content["step"],
            training,
            content["files"],
            content.get("checksums", {}),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder / MANIFEST} is damaged: {error!r}") from None


def _shape_keys(facts: type[ArchitectureFacts]) -> tuple[str, ...]:
    return (*_SHAPE, *facts.optional_fields, *facts.own_fields())


def _read_shape(folder: Path, architecture: str, stored: dict[str, Any]) -> Shape:
    """Rebuild the stored shape. An own field that was not stored takes its default."""
    advice = "add the file that it was trained with to megatron_ext/models"
    try:
        keys = _shape_keys(find_architecture(architecture))
    except UsageError:
        raise UsageError(
            f"{folder} holds a model of the unknown architecture {architecture!r}: {advice}"
        ) from None
    lost = [key for key in stored if key not in keys]
    if lost and architecture not in BUILT_IN_ARCHITECTURES:
        raise UsageError(
            f"{folder} stores {', '.join(lost)}, which the architecture {architecture!r} "
            f"does not declare: {advice}"
        )
    return Shape.from_fields(_fields(stored, keys) | {"architecture": architecture})


def open_checkpoint(path: str | Path) -> tuple[Path, Manifest]:
    """Find the checkpoint under `path`, read its manifest, and check its files.

    Of the tensors' files only the size is checked: `read_tensors` checks what it reads.
    """
    folder = find_checkpoint(path)
    if not (folder / MANIFEST).exists():
        _refuse_stock(folder)
    try:
        manifest = read_manifest(folder)
    except UsageError as error:
        raise UsageError(f"{error}{way_back(folder)}") from None
    try:
        _check_files(folder, manifest)
    except DamageError as error:
        raise UsageError(f"the checkpoint is damaged: {error}{way_back(folder)}") from None
    return folder, manifest


def _refuse_stock(folder: Path) -> None:
    from megatron_ext.checkpoint.stock import is_stock  # it imports Megatron

    if is_stock(folder):
        raise UsageError(
            f"{folder} is a checkpoint of stock Megatron: take its weights with `sagpt import`, "
            "or with --pretrained-checkpoint and a --run-dir of its own"
        )


def way_back(folder: Path) -> str:
    """Say which checkpoint to use instead of a damaged one, as the end of a message."""
    if (step := last_good_step(folder)) is None:
        return ""
    earlier = step_folder(folder.parent, step)
    return f". The last good step is {step}: train on with --ckpt-step {step}, or open {earlier}"


def last_good_step(folder: Path) -> int | None:
    """Find the newest step before this one whose checkpoint shows no damage."""
    own = folder_step(folder) or 0
    earlier = (step for step in reversed(saved_steps(folder.parent)) if step < own)
    return next((step for step in earlier if is_good(step_folder(folder.parent, step))), None)


def is_good(folder: Path) -> bool:
    """Check a checkpoint from one process: a large one's tensors only where a load has failed."""
    try:
        manifest = read_manifest(folder)
        _check_files(folder, manifest)
        is_small = sum(manifest.files.values()) <= WHOLE_CHECK_BYTES
        check_shard_files(folder, manifest.files if is_small else suspects(folder))
    except (UsageError, OSError):
        return False
    return True


def _check_files(folder: Path, manifest: Manifest) -> None:
    for name, size in manifest.files.items():
        path = folder / name
        if not path.exists():
            raise DamageError(path, "is missing")
        if (found := path.stat().st_size) != size:
            raise DamageError(path, f"has {found} bytes instead of {size} (truncated?)")
        if name in manifest.checksums and checksum(path.read_bytes()) != manifest.checksums[name]:
            raise DamageError(path, CHANGED)
    if INDEX in manifest.files and INDEX not in manifest.checksums:
        read_index(folder, check_coverage=True)


def _own_checksum(content: dict[str, Any]) -> str:
    """Return the checksum of a manifest's values, however they are spaced."""
    values = {key: content[key] for key in content if key not in ("format_version", "checksum")}
    return checksum(json.dumps(values).encode())


def _stored(value: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(value, key) for key in keys}


def _fields(stored: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: stored[key] for key in keys if key in stored}
