"""Import optional dependencies."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from megatron_ext.util.errors import UsageError


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or name the extra that installs it."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise UsageError(
            f"this needs {package}, from the {extra} extra: in megatron-ext's folder, run "
            f"pip install '.[{extra}]'"
        )
    return importlib.import_module(module)
