"""The user's `--deepspeed-config`: reading it, and refusing what this engine cannot honour."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_ext.util.errors import UsageError, did_you_mean

LARGEST_FILE = 2**20  # bytes

# DeepSpeed ignores a section that it does not know, and many that it knows need its own model,
# data loader or checkpoints. These work with ours, or are compared with the flags.
SECTIONS = (
    "zero_optimization",
    "fp16",
    "bf16",
    "data_types",
    "communication_data_type",
    "prescale_gradients",
    "gradient_predivide_factor",
    "gradient_clipping",
    "gradient_accumulation_steps",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "optimizer",
    "scheduler",
    "tensor_parallel",
    "activation_checkpointing",
    "disable_allgather",
    "disable_python_gc",
    "zero_allow_untested_optimizer",
    "steps_per_print",
    "log_level",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "timers",
    "comms_logger",
    "flops_profiler",
    "tensorboard",
    "csv_monitor",
    "wandb",
    "comet",
)
# Each would keep weights or moments where checkpoints do not find them, or change the gradient or
# hide its norm. The value is the one that works.
ONLY = {
    "zero_optimization.zenflow": None,
    "zero_optimization.reflow": None,
    "zero_optimization.compute_grad_norm": True,
    "zero_optimization.round_robin_gradients": False,
    "zero_optimization.legacy_stage1": False,
    "zero_optimization.zero_quantized_gradients": False,
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.zero_quantized_weights": False,
    "zero_optimization.offload_optimizer.ratio": 1,
    "zero_optimization.offload_optimizer.super_offload": False,
    "fp16.fp16_master_weights_and_grads": False,
    "bf16.bf16_master_weights_and_grads": False,
    "data_types.param_dtype": None,
}


def read_settings(path: Path | None) -> dict[str, Any]:
    """Read the file into dotted keys, without the values left to the flags as "auto"."""
    if path is None:
        return {}
    if path.stat().st_size > LARGEST_FILE:
        raise UsageError(
            f"{path} has over {LARGEST_FILE:,} bytes, too many for DeepSpeed's settings"
        )
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        entries = list(_walk(content)) if isinstance(content, dict) else []
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one JSON object")
    for name in content:
        if name not in SECTIONS:
            hint = did_you_mean(name, SECTIONS)
            raise UsageError(f"the DeepSpeed engine does not support {name!r} in {path}{hint}")
    for name in ("zero_optimization", "fp16", "bf16", "data_types"):
        if not isinstance(content.get(name, {}), dict):
            raise UsageError(f"{name} in {path} must be an object, in braces")
    settings = {}
    for key, value in entries:
        if value == "auto":
            continue
        if value == "nvme" or value != ONLY.get(key, value):
            raise UsageError(
                f"the DeepSpeed engine does not support {key} = {json.dumps(value)} in {path}"
            )
        if not isinstance(value, dict):
            settings[key] = value
    return settings


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if "." in key or key in section:
            raise ValueError(f"the key {key!r} is repeated, or has a dot in place of a section")
        section[key] = value
    return section


def _walk(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from _walk(value, f"{prefix}{key}.")
