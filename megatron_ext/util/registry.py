"""Finding the members of a seam, so that adding one takes a new file and no edit."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from megatron_ext.util.errors import UsageError


@functools.cache
def members(base: Any) -> dict[str, Any]:
    """The subclasses of `base` in the modules of its package, by the `name` that each declares."""
    package, found = base.__module__.rpartition(".")[0], {}
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for value in vars(importlib.import_module(f"{package}.{module.name}")).values():
            if isinstance(value, type) and issubclass(value, base) and "name" in vars(value):
                found[vars(value)["name"]] = value
    return found


def find_member[T](kind: str, name: str, built_in: Mapping[str, T], seam: str) -> T:
    """Look up the facts of a seam's member, without importing torch for one that is built in.

    `seam` names the function that lists all members, as `module:function`.
    """
    known = built_in if name in built_in else pkgutil.resolve_name(seam)()
    if name not in known:
        raise UsageError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    return known[name]
