"""Run checks under time limits, and keep a report on disk that is true at every moment."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from megatron_ext.util.files import write_atomically

ROOT = Path(__file__).parents[1]
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
SHOWN_CHARACTERS = 4000  # of a failed command's output
Verdicts = Iterable[tuple[bool, str]]  # whether each target was met, and what was found


class CommandError(Exception):
    """A command failed. The message is the end of its output."""


class OutOfTimeError(CommandError):
    """A command was ended at its check's deadline."""


class Commands:
    """Runs Python commands until a deadline, which the runner sets for each check."""

    def __init__(self) -> None:
        self.deadline = 0.0

    def python(self, *arguments: object) -> tuple[str, str]:
        """Run `python ARGUMENTS` in the checkout, and return its standard output and error."""
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError("No time was left to start the command.")
        # The output goes to files, since reading a pipe would wait for every descendant that still
        # holds it.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                preexec_fn=_end_with_parent,
            )
            try:
                status = child.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                status = None
            finally:
                if child.poll() is None:
                    _kill_tree(child.pid)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(1)  # a process that hangs in the GPU's driver may never end
            output = _text(stdout), _text(stderr)
        if status != 0:
            error = OutOfTimeError if status is None else CommandError
            raise error("".join(output)[-SHOWN_CHARACTERS:].strip())
        return output


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _end_with_parent() -> None:
    """Have Linux send this child SIGTERM if its parent is killed."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _kill_tree(pid: int) -> None:
    """Kill a process and its descendants. torchrun's workers are not in its process group."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)  # so that it starts no more of them
        for status in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                    _kill_tree(int(status.parent.name))
        os.kill(pid, signal.SIGKILL)


@dataclass(frozen=True)
class Check:
    title: str
    run: Callable[[], Verdicts]
    seconds: float


class Runner:
    """Runs checks, and writes the whole report before each check and after each verdict."""

    def __init__(
        self, checks: Sequence[Check], commands: Commands, path: Path, heading: str
    ) -> None:
        self._commands, self._path, self._heading = commands, path, heading
        self._sections = {check.title: f"## {check.title}\n\n- not run\n" for check in checks}
        self._passed = dict.fromkeys(self._sections, False)
        self._write()

    @property
    def passed(self) -> bool:
        return all(self._passed.values())

    def run_on_schedule(self, checks: Sequence[Check], began: float) -> list[Check]:
        """Run the checks in order, and return those that ran out of time.

        Each gets its own seconds and those left by earlier ones. So all of them end within the sum
        of their seconds after `began`, on the monotonic clock.
        """
        deadline, late = began, []
        for check in checks:
            deadline += check.seconds
            if not self.run(check, deadline):
                late.append(check)
        return late

    def run(self, check: Check, deadline: float) -> bool:
        """Run one check, and tell whether it ended before the deadline."""
        began, in_time = time.monotonic(), True
        self._commands.deadline = deadline
        verdicts: list[tuple[bool, str]] = []
        # A SIGKILL leaves no time to write, so the report says beforehand what would then be true.
        self._record(check, verdicts, "did not finish")
        try:
            for verdict in check.run():
                verdicts.append(verdict)
                self._record(check, verdicts, "did not finish")
        except OutOfTimeError as error:
            verdicts.append((False, f"out of time\n\n```\n{error}\n```"))
            in_time = False
        except Exception as error:  # one broken check must not cost the others their turn
            verdicts.append((False, f"failed\n\n```\n{type(error).__name__}: {error}\n```"))
        self._passed[check.title] = all(met for met, _ in verdicts)
        self._record(check, verdicts, f"{time.monotonic() - began:.0f} s")
        print(self._sections[check.title], flush=True)
        return in_time

    def _record(self, check: Check, verdicts: Verdicts, state: str) -> None:
        lines = "".join(f"- {'ok' if met else '**MISSED**'}: {text}\n" for met, text in verdicts)
        self._sections[check.title] = f"## {check.title} ({state})\n\n{lines}"
        self._write()

    def _write(self) -> None:
        write_atomically(self._path, "\n".join([f"# {self._heading}\n", *self._sections.values()]))


def exit_on_signals() -> None:
    """Turn the signals that end a job into an exit, which ends the running command on its way."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
