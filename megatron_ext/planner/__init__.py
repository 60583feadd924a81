"""Predict a run's memory and speed, and search layouts. No torch. See docs/planning.md."""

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
