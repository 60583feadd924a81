"""Predict a run's memory and speed, and search layouts. No torch. See docs/planning.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_ext.planner.calibration import calibrate
    from megatron_ext.planner.cluster_file import load_cluster
    from megatron_ext.planner.layouts import search
    from megatron_ext.planner.plan import Plan
    from megatron_ext.planner.question import Question
    from megatron_ext.planner.runs import predict_runs
    from megatron_ext.planner.sweeps import fewest_nodes, largest_model

__all__ = [
    "Plan",
    "Question",
    "calibrate",
    "fewest_nodes",
    "largest_model",
    "load_cluster",
    "predict_runs",
    "search",
]
_MODULES = {
    "Plan": "plan",
    "Question": "question",
    "calibrate": "calibration",
    "fewest_nodes": "sweeps",
    "largest_model": "sweeps",
    "load_cluster": "cluster_file",
    "predict_runs": "runs",
    "search": "layouts",
}


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, since the trainer needs the memory model alone."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
