"""DeepSpeed's configuration, from the flags and the user's file."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megatron_ext.config.flags import Flags
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.training.engines.deepspeed.config_file import read_settings
from megatron_ext.util.errors import UsageError

STAGES = {"none": 0, "optimizer": 1, "full": 3}
DECIDED_BY = {
    "optimizer": "--lr, --weight-decay and the --adam flags",
    "scheduler": "--lr-decay-style and the warm-up flags",
    "tensor_parallel": "--tensor-model-parallel-size",
    "activation_checkpointing": "--recompute-granularity",
    "train_batch_size": "--global-batch-size",
    "gradient_accumulation_steps": "--global-batch-size",
    "train_micro_batch_size_per_gpu": "--micro-batch-size",
    "gradient_clipping": "--clip-grad",
    "zero_optimization.stage": "--sharding",
    "bf16.enabled": "--bf16",
    "fp16.enabled": "--fp16",
    "fp16.loss_scale": "--loss-scale",
    "fp16.initial_scale_power": "--initial-loss-scale",
    "fp16.loss_scale_window": "--loss-scale-window",
    "fp16.hysteresis": "--hysteresis",
    "fp16.min_loss_scale": "--min-loss-scale",
}
# The file's number counts where the flag was not given.
STAND_INS: dict[str, Callable[[Any], float]] = {
    "train_batch_size": int,
    "train_micro_batch_size_per_gpu": int,
    "gradient_clipping": float,
    "fp16.loss_scale": float,
    "fp16.initial_scale_power": lambda power: 2.0**power,
    "fp16.loss_scale_window": int,
    "fp16.hysteresis": int,
    "fp16.min_loss_scale": float,
}


def with_file_settings(flags: Flags) -> Flags:
    """Refuse what this engine cannot do, and take the file's numbers as if they were flags."""
    if flags.engine not in find_optimizer(flags.optimizer).engines:
        raise UsageError(f"the DeepSpeed engine does not support --optimizer {flags.optimizer}")
    if flags.qk_layernorm and flags.tensor_model_parallel_size > 1:
        raise UsageError("the DeepSpeed engine does not support --qk-layernorm with TP")
    theirs = read_settings(flags.deepspeed_config)
    values: dict[str, Any] = {"deepspeed_settings": theirs}
    # Even ZeRO-3 sums in the model's dtype unless the file says otherwise.
    values["engine_sums_in_fp32"] = theirs.get("data_types.grad_accum_dtype") == "fp32"
    sources = {}
    for sharding, stage in STAGES.items():
        if stage == theirs.get("zero_optimization.stage"):
            values["sharding"] = sharding
            sources["sharding"] = f"the stage in {flags.deepspeed_config}"
    for key in STAND_INS.keys() & theirs.keys():
        name, value = DECIDED_BY[key].removeprefix("--").replace("-", "_"), theirs[key]
        where = f"{key} in {flags.deepspeed_config}"
        if not (isinstance(value, int | float) and 0 <= value < (128 if "power" in key else 2**63)):
            raise UsageError(f"{where} cannot be {json.dumps(value)}: give a number from 0 up")
        values[name], sources[name] = STAND_INS[key](value), where
    return replace(flags.filled(values, {}), given=sources | dict(flags.given))


def deepspeed_config(flags: Flags, micro_batches: int) -> dict[str, Any]:
    """Translate the resolved flags, and refuse a setting of the file that contradicts one."""
    theirs = flags.deepspeed_settings
    is_stage_two = flags.sharding == "optimizer" and theirs.get("zero_optimization.stage") == 2
    ours = {
        "train_batch_size": flags.global_batch_size,
        "train_micro_batch_size_per_gpu": flags.micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": flags.clip_grad,
        "zero_optimization.stage": 2 if is_stage_two else STAGES[flags.sharding],
        "bf16.enabled": flags.bf16,
        "fp16.enabled": flags.fp16,
        "fp16.loss_scale": flags.loss_scale or 0,
        "fp16.initial_scale_power": round(math.log2(flags.initial_loss_scale)),
        "fp16.loss_scale_window": int(flags.loss_scale_window),
        "fp16.hysteresis": flags.hysteresis,
        "fp16.min_loss_scale": flags.min_loss_scale,
    }
    for key, value in theirs.items():
        flag = DECIDED_BY.get(key) or DECIDED_BY.get(key.partition(".")[0])
        if flag and value != ours.get(key):
            raise UsageError(
                f"{key} is {json.dumps(value)} in {flags.deepspeed_config}, "
                f"which conflicts with {flag}"
            )
    layer = 12 * flags.hidden_size**2 // flags.tensor_model_parallel_size
    defaults = {
        # torch's AdamW also serves offloading, and needs no compiler on the compute nodes.
        "zero_force_ds_cpu_optimizer": False,
        # DeepSpeed's own size would hold all the gradients of a small model on every rank.
        "zero_optimization.reduce_bucket_size": min(layer, 500_000_000),
    }
    config: dict[str, Any] = {}
    for key, value in (defaults | theirs | ours).items():
        *sections, name = key.split(".")
        place = config
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return config
