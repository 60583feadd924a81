"""The names of the fast paths. `training/tuning/fast_paths.py` checks them on the device."""

from __future__ import annotations

from collections.abc import Collection

from megatron_ext.config.kernels import find_kernel
from megatron_ext.config.layout import BAND
from megatron_ext.config.run import Run

WITHOUT_COMPILER = ("optimizer", "weight-gradients")
IN_THE_LAYER = ("activation", "norm", "rotary")
EAGER_PATHS = (*WITHOUT_COMPILER, "loss", *IN_THE_LAYER)
FAST_PATHS = (*EAGER_PATHS, "graphs")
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


def graph_obstacle(run: Run, kernel: str, paths: Collection[str]) -> str | None:
    """Say why a run's layers cannot be CUDA graphs, on this kernel and beside these fast paths."""
    facts, layout, engine = find_kernel(kernel), run.layout, run.engine_facts
    draws_again = facts.keeps_scores and run.recompute == "selective" and run.attention_dropout
    obstacles = {
        f"{engine.title} takes each gradient in a host's hook": not engine.has_megatrons_buffers,
        "full sharding gathers the weights at changing addresses": layout.sharding == "full",
        "an encoder-decoder's lengths differ in every micro-batch": run.shape.facts.divides_rows,
        "they need the fast path weight-gradients": "weight-gradients" not in paths,
        f"the {kernel} kernel plans each micro-batch on the host": facts.plans_on_host,
        f"under context parallelism the {kernel} kernel plans its bands on the host": (
            facts.keeps_scores and layout.cp > 1 and run.positions > BAND
        ),
        f"recomputing the {kernel} kernel's dropout rewinds the random state": draws_again,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)
