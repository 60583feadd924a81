"""Hold every change to Megatron's or DeepSpeed's behaviour, one concern to a module.

Each module has an `apply()`. None runs on import. docs/architecture.md lists them.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from collections.abc import Callable

TESTED_VERSIONS = ("0.21.0",)
TESTED_DEEPSPEED = "0.20"


def require_tested_megatron() -> None:
    version = importlib.metadata.version("megatron-core")
    if version.partition("+")[0] not in TESTED_VERSIONS:
        raise RuntimeError(
            f"megatron-ext patches megatron-core {', '.join(TESTED_VERSIONS)} and was not tested "
            f"with the installed {version}: pip install megatron-core=={TESTED_VERSIONS[-1]}"
        )


def require_tested_deepspeed() -> None:
    version = importlib.metadata.version("deepspeed")
    if not version.startswith(f"{TESTED_DEEPSPEED}."):
        raise RuntimeError(
            f"megatron-ext patches DeepSpeed {TESTED_DEEPSPEED} and was not tested with the "
            f"installed {version}: pip install 'deepspeed=={TESTED_DEEPSPEED}.*'"
        )


def apply(*names: str) -> None:
    """Apply these patches, in this order."""
    for name in names:
        importlib.import_module(f"{__name__}.{name}").apply()


def patch(apply: Callable[[], None]) -> Callable[[], None]:
    """Make `apply` check Megatron's version first, and do nothing when called again."""

    @functools.cache
    @functools.wraps(apply)
    def checked() -> None:
        require_tested_megatron()
        apply()

    return checked
