"""Predict a run's memory and speed, and search layouts. No torch. See docs/planning.md."""

import importlib
from typing import Any

_MODULES = {"Question": "question", "load_cluster": "cluster_file", "search": "layouts"}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, since the trainer needs the memory model alone."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
