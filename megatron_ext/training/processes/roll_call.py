"""Asking every rank of a failed job how it is, so that one message can name the culprit.

The answers are files in the run folder. A collective would wait for the culprit, and the
rendezvous store may live in the culprit's process.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from pathlib import Path

from megatron_ext.training.processes.blame import Answer, Verdict, judge
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.util.errors import tell_torchrun
from megatron_ext.util.events import Events
from megatron_ext.util.markers import JobMarkers, is_listed, wait_for
from megatron_ext.util.streams import STDERR

FOLDER, VERDICT = "roll_calls", "verdict"
SECONDS_TO_ANNOUNCE = 15  # mostly for the user's --notify command


class RollCall:
    """The first rank to open the roll call collects the answers, and announces the verdict."""

    def __init__(self, ranks: Ranks, run_dir: Path, log: Path, events: Events) -> None:
        """Agree on a place for the answers, before output is sent to the log. Collective."""
        self._ranks, self._run_dir, self._log, self._events = ranks, run_dir, log, events
        self._folder = run_dir / FOLDER / ranks.gather(secrets.token_hex(8))[0]
        self._terminal = os.dup(STDERR)
        self._is_judge = False

    def close(self) -> None:
        os.close(self._terminal)

    def is_open(self) -> bool:
        return is_listed(self._folder)

    def open(self) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
            self._is_judge = True

    def answer(self, answer: Answer, step: int | None, seconds: float) -> None:
        """Answer, and stay for the verdict: a rank that left earlier would seem to have died."""
        verdict = self._folder / VERDICT
        if not is_listed(verdict):
            _write(self._folder / str(self._ranks.rank), json.dumps(answer))
        if self._is_judge:
            self._announce(self._collect(seconds), step)
        if wait_for(lambda: is_listed(verdict), seconds + SECONDS_TO_ANNOUNCE):
            tell_torchrun(verdict.read_text())

    def say(self, message: str) -> None:
        """Write one line to the terminal and to the log."""
        os.write(self._terminal, f"error: {message}\n".encode())
        with contextlib.suppress(OSError), self._log.open("a") as log:
            log.write(f"error: {message}\n")

    def _collect(self, seconds: float) -> Verdict:
        everyone = set(range(self._ranks.size))
        wait_for(lambda: all(map(self._ranks.has_left, everyone - self._answered())), seconds)
        _write(self._folder / "closed", "")  # a change of its own makes NFS read a folder anew
        answers = {}
        for rank in self._answered():
            answers[rank] = Answer(*json.loads((self._folder / str(rank)).read_text()))
            (self._folder / str(rank)).unlink()
        gone = [rank for rank in everyone - set(answers) if self._ranks.has_left(rank)]
        return judge(answers, gone, self._ranks.hosts)

    def _answered(self) -> set[int]:
        return {int(name) for name in os.listdir(self._folder) if name.isdigit()}

    def _announce(self, verdict: Verdict, step: int | None) -> None:
        self.say(verdict.message if step is None else f"at step {step}, {verdict.message}")
        hosts = sorted({self._ranks.hosts[rank] for rank in verdict.ranks})
        self._events.emit(verdict.kind, step, verdict.message, ranks=verdict.ranks, hosts=hosts)
        self._events.close()
        # Both files come last, since they let the other ranks and their launchers end the job.
        JobMarkers(self._run_dir).blame({self._ranks.nodes[rank][1] for rank in verdict.ranks})
        _write(self._folder / VERDICT, verdict.message)


def _write(path: Path, text: str) -> None:
    staging = path.with_suffix(".partial")
    staging.write_text(text)
    staging.rename(path)
