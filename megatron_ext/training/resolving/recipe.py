"""The defaults of a run's schedule and optimizer, which follow from its preset."""

from __future__ import annotations

from typing import Any

from megatron_ext.config.describe import usual_prefix_from
from megatron_ext.config.flags import Flags
from megatron_ext.config.presets import Preset
from megatron_ext.config.shape import Shape
from megatron_ext.optimizers.base import optimizer_kinds


def usual_recipe(flags: Flags, preset: Preset, step_tokens: int) -> dict[str, Any]:
    """Return the defaults that differ from Megatron's. They follow Appendix B of GPT-3's paper."""
    recipe = {
        "lr": preset.lr,
        "min_lr": (preset.lr if flags.lr is None else flags.lr) / 10,
        "lr_decay_style": "cosine",
        "adam_beta2": 0.95,
        "weight_decay": 0.1,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "eval_iters": 4,
        "log_interval": preset.log_interval,
        "eval_interval": preset.eval_interval,
        "save_interval": preset.save_interval,
    }
    recipe |= optimizer_kinds()[flags.optimizer].recipe(flags.values)
    if not flags.train_samples:
        recipe["train_iters"] = max(1, preset.train_tokens // step_tokens)
    if not flags.chosen("lr_warmup_iters", "lr_warmup_samples"):
        recipe["lr_warmup_fraction"] = preset.lr_warmup_fraction
    if flags.recompute_granularity == "full":
        recipe |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    return recipe


def late_recipe(flags: Flags, shape: Shape) -> dict[str, Any]:
    """Return the defaults of a new run whose flags say nothing of prefixes."""
    if "prefix_from" in flags.given or not (share := usual_prefix_from(flags, shape)):
        return {}
    schedule = {"lr_decay_style": "WSD", "lr_wsd_decay_style": "linear"}
    return {"prefix_from": share} | (
        {} if flags.chosen("lr_decay_style", "max_steps") else schedule
    )
