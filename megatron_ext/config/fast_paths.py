"""The names of the fast paths. `training/tuning/fast_paths.py` checks them on the device."""

from __future__ import annotations

from collections.abc import Collection

WITHOUT_COMPILER = ("optimizer", "weight-gradients")
IN_THE_LAYER = ("activation", "norm", "rotary")
FAST_PATHS = (*WITHOUT_COMPILER, "loss", *IN_THE_LAYER)
# Megatron's `--no-...-fusion` flags, by the name that it stores them under.
SWITCHES = {
    "gradient_accumulation_fusion": "weight-gradients",
    "bias_gelu_fusion": "activation",
    "bias_swiglu_fusion": "activation",
    "bias_dropout_fusion": "norm",
    "apply_rope_fusion": "rotary",
}


def asked_paths(asked: Collection[str], offered: Collection[str]) -> list[str]:
    """Return the fast paths that `--fast-paths` names. A GPU's `auto` is all that it `offered`."""
    if "auto" in asked and offered:
        return list(offered)
    return [name for name in FAST_PATHS if name in asked or "all" in asked]
