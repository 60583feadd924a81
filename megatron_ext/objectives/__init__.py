"""An objective turns the corpus into what a run trains on. Each has a file of its own here."""

from megatron_ext.objectives.custom import CustomObjective, Row

__all__ = ["CustomObjective", "Row"]
