"""`sagpt.json`, which says what a checkpoint holds. docs/checkpoints.md has the schema.

The keys are spelt out here, so that renaming a field elsewhere never changes the format.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.checkpoint.folders import MANIFEST, find_checkpoint, saved_steps
from megatron_ext.config.shape import Shape
from megatron_ext.objectives.base import Objective, find_objective
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned, write_versioned

FORMAT_VERSION = 2


def _schema(keys: str, **renamed: str) -> dict[str, str]:
    """From each stored key to its field, which has the same name unless `renamed` says so."""
    return {key: renamed.get(key, key) for key in keys.split()}


_SHAPE = _schema(
    """num_layers hidden_size num_attention_heads vocab_size max_position_embeddings ffn_hidden_size
    kv_channels num_query_groups position_embedding_type rotary_base rotary_percent
    rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling rope_scaling_factor
    normalization layernorm_epsilon add_bias_linear add_qkv_bias qk_layernorm
    apply_residual_connection_post_layernorm untie_embeddings_and_output_weights swiglu squared_relu
    openai_gelu"""
)
_TRAINING = _schema(
    """preset data_order corpus global_batch_size consumed_samples scheduled_samples optimizer
    updates loss_scaler choices settings"""
)
_LINEAGE = _schema("origin origin_step back_to")


class Lineage(NamedTuple):
    """The flags that a run has obeyed once, so that a requeued job does not obey them again."""

    origin: str | None = None  # the run or model that this run began from
    origin_step: int | None = None
    back_to: list[Any] | None = None  # the latest --ckpt-step in this run, and the steps it skipped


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
    lineage: Lineage = field(default_factory=Lineage)


@dataclass(frozen=True)
class Manifest:
    shape: Shape
    objective: Objective
    end_token_id: int | None
    step: int = 0
    training: TrainingRecord | None = None  # None for weights alone
    files: dict[str, int] = field(default_factory=dict)  # sizes in bytes


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Add the manifest to a folder that holds everything else, with the size of each file."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    training = manifest.training
    content = {
        "architecture": manifest.shape.architecture,
        "shape": _stored(manifest.shape, _SHAPE),
        "objective": {"name": manifest.objective.name} | manifest.objective.record(),
        "end_token_id": manifest.end_token_id,
        "step": manifest.step,
        "training": training and _stored(training, _TRAINING) | _stored(training.lineage, _LINEAGE),
        "files": {str(path.relative_to(folder)): path.stat().st_size for path in files},
    }
    write_versioned(folder / MANIFEST, FORMAT_VERSION, content)


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest of any released version. Version 1 knew one architecture and objective."""
    content = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    try:
        architecture, objective = content.get("architecture", "decoder"), content["objective"]
        if training := content["training"]:
            lineage = Lineage(**_fields(training, _LINEAGE))
            training = TrainingRecord(**_fields(training, _TRAINING), lineage=lineage)
        return Manifest(
            Shape(**_fields(content["shape"], _SHAPE), architecture=architecture),
            find_objective(objective.get("name", "prefix")).from_record(objective),
            content["end_token_id"],
            content["step"],
            training,
            content["files"],
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder / MANIFEST} is damaged: {error!r}") from None


def open_checkpoint(path: str | Path) -> tuple[Path, Manifest]:
    """Find the checkpoint under `path`, read its manifest, and check that its files are whole."""
    folder = find_checkpoint(path)
    manifest = read_manifest(folder)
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
    return folder, manifest


def _stored(value: Any, schema: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(value, name) for key, name in schema.items()}


def _fields(stored: dict[str, Any], schema: dict[str, str]) -> dict[str, Any]:
    return {name: stored[key] for key, name in schema.items() if key in stored}
