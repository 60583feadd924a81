"""Moving standard output and error by descriptor, so that native code follows too."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STDOUT, STDERR = 1, 2


@contextmanager
def redirected(descriptor: int, to: int) -> Iterator[int]:
    """Yields a descriptor for where it pointed before."""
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
    """In torch 2.10, gloo's C++ prints a line on standard output for every new group."""
    with open(os.devnull, "w") as nowhere, redirected(STDOUT, nowhere.fileno()):
        yield


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
