"""Redirect standard output and error by descriptor, so that native code follows too."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

STDOUT, STDERR = 1, 2


@contextmanager
def redirected(descriptor: int, to: int) -> Iterator[int]:
    """Point `descriptor` at `to` for a while, and yield a copy of the original."""
    _flush()
    original = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield original
    finally:
        _flush()
        os.dup2(original, descriptor)
        os.close(original)


@contextmanager
def without_gloo_banners() -> Iterator[None]:
    """Hide the line that gloo's C++ prints for every new process group in torch 2.10."""
    with open(os.devnull, "w") as nowhere, redirected(STDOUT, nowhere.fileno()):
        yield


def announce_start(doing: str, file: TextIO) -> None:
    """Say what is about to happen, if it begins with the long wait for torch's import."""
    if "torch" not in sys.modules and os.environ.get("RANK", "0") == "0":
        print(f"Loading torch and Megatron, then {doing} ...", file=file, flush=True)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
