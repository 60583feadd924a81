"""The terminal. Everything that Megatron, torch and NCCL print goes to the log instead."""

from __future__ import annotations

import logging
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from megatron.training.log_handler import CustomHandler
from tqdm import tqdm

from megatron_ext.util.streams import STDERR, STDOUT, redirected

SECONDS_BETWEEN_LINES = 10


class Console:
    """Writes the run's own lines and its progress bar to the terminal, and the lines to the log."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._bar: tqdm | None = None
        self._last_line = -float("inf")

    def say(self, text: str) -> None:
        tqdm.write(text, file=self._terminal)
        self._terminal.flush()
        print(text, flush=True)

    def progress(self, step: int, steps: int, status: str, step_seconds: float) -> None:
        status = f"{status}  {timedelta(seconds=round(step_seconds * (steps - step)))} left"
        if self._terminal.isatty():
            if self._bar is None:
                layout = "step {n}/{total} |{bar}| {desc}"
                width = os.get_terminal_size(self._terminal.fileno()).columns or 80
                self._bar = tqdm(
                    total=steps, file=self._terminal, bar_format=layout, ncols=width - 1, nrows=20
                )
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif step == steps or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(f"step {step}/{steps}  {status}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def output_to(log: Path) -> Iterator[Console]:
    """Send all output to the log, and yield the one way left to reach the terminal."""
    with (
        log.open("a") as file,
        redirected(STDOUT, file.fileno()) as original,
        redirected(STDERR, file.fileno()),
        open(original, "w", closefd=False) as terminal,
        _megatron_logging(),
    ):
        console = Console(terminal)
        try:
            yield console
        except Exception:
            traceback.print_exc()
            raise
        finally:
            console.close()


@contextmanager
def _megatron_logging() -> Iterator[None]:
    """Log as stock Megatron does from its import on, but only for the length of the run."""
    root, handler = logging.getLogger(), CustomHandler()
    level = root.level
    logging.basicConfig(handlers=[handler], level=logging.INFO)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
