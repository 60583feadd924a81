"""What a run trains on: one objective to a file."""

from megatron_ext.objectives.custom import CustomObjective, Row

__all__ = ["CustomObjective", "Row"]
