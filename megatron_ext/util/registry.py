"""Finding the members of a seam, so that adding one takes a new file and no edit."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any


@functools.cache
def members(base: Any) -> dict[str, Any]:
    """The subclasses of `base` in the modules of its package, by the `name` that each declares."""
    package, found = base.__module__.rpartition(".")[0], {}
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for value in vars(importlib.import_module(f"{package}.{module.name}")).values():
            if isinstance(value, type) and issubclass(value, base) and "name" in vars(value):
                found[vars(value)["name"]] = value
    return found
