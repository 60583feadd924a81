"""Listing the settings in which a run differs from the stored one, and from Megatron's defaults."""

from __future__ import annotations

from pathlib import Path

from megatron_ext.checkpoint.manifest import TrainingRecord
from megatron_ext.config.flags import Flags
from megatron_ext.optimizers.adam import Adam
from megatron_ext.optimizers.base import optimizer_kinds
from megatron_ext.training.flags.parser import full_parser
from megatron_ext.training.flags.support import matches
from megatron_ext.util.errors import UsageError

# These flags are left out: they say where a run lies or begins, or may not differ at all.
UNLISTED = (
    "run_dir",
    "save",
    "load",
    "pretrained_checkpoint",
    "finetune",
    "ckpt_step",
    "exit_on_missing_checkpoint",
    "corpus",
    "data_path",
    "train_data_path",
    "reweight",
    "notify",  # it may hold a secret
)
# These say where and how a run is computed, watched and saved, and leave its result as it is.
OPERATIONAL = """.*_parallel(_size)? .*pipeline.* .*micro_batch_size sharding engine deepspeed.*
    attention_kernel fast_paths recompute_.* overlap_.* use_.* ddp_.* distributed_.* .*loss_scale.*
    .*_in_fp32 (no_)?(log|save|load|eval|exit|wandb|tensorboard|profile|valid|test)_?.* async_save
    keep_checkpoints num_workers data_cache_path on_divergence spike_patience .*_fusion preset"""
# These flags bear on the result, and have another default here or in a preset.
OTHER_DEFAULTS = (
    "hidden_dropout",
    "attention_dropout",
    "adam_beta2",
    "weight_decay",
    "lr_decay_style",
    "min_lr",
    "lr_warmup_fraction",
)


def describe_defaults(flags: Flags) -> str:
    """List the settings that were not given, where stock Megatron would take another value."""
    default = full_parser().get_default
    names = [*OTHER_DEFAULTS, "initial_loss_scale"] if flags.fp16 else list(OTHER_DEFAULTS)
    kind = optimizer_kinds()[flags.optimizer]
    names = [name for name in names if issubclass(kind, Adam) or not name.startswith("adam_")]
    names += kind.recipe(flags.values)
    listed = [
        f"{name.replace('_', '-')} {_short(flags.values[name])} ({_short(default(name))})"
        for name in names
        if name not in flags.given and flags.values[name] != default(name)
    ]
    if flags.objective == "prefix" and not flags.chosen("objective", "prefix_length"):
        listed.insert(0, "prefix-length uniform (none)")
    return f"here (in Megatron): {', '.join(listed)}" if listed else ""


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def stored_form(flags: Flags) -> dict[str, str]:
    """Return the resolved flags that differ from their defaults, as a checkpoint stores them."""
    defaults = vars(full_parser().parse_args([]))
    return {
        name: str(flags.values[name])
        for name, default in defaults.items()
        if flags.values[name] != default and name not in UNLISTED
    }


def refuse_other_settings(folder: Path, stored: TrainingRecord, flags: Flags) -> None:
    """Refuse a finished run's folder to a command that would have trained another model."""
    if changes := describe_changes(stored, flags, left_out=OPERATIONAL):
        raise UsageError(
            f"{folder} is the end of a run with other settings ({changes}), so nothing would "
            "be trained: give these settings another --run-dir, or lengthen that run"
        )


def describe_changes(stored: TrainingRecord, flags: Flags, left_out: str = "") -> str:
    """List how the flags differ from the stored run's, such as "lr 0.0027 -> 0.0015"."""
    there, here = stored.settings, stored_form(flags)
    default = full_parser().get_default
    pairs = {
        name: [str(each.get(name, default(name))) for each in (there, here)]
        for name in sorted({*there, *(here.keys() & flags.given)} - {*UNLISTED})
    }
    return "; ".join(
        f"{name.replace('_', '-')} {old} -> {new}"
        for name, (old, new) in pairs.items()
        if old != new and not matches(left_out, name)
    )
