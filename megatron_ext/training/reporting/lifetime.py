"""Show that a job lives while it holds its run folder, and record how it ends."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator

import torch.distributed as dist

from megatron_ext.training.processes.blame import Answer
from megatron_ext.training.processes.out_of_memory import is_out_of_memory
from megatron_ext.training.processes.ranks import SharedError
from megatron_ext.training.reporting.console import Console
from megatron_ext.util.errors import UsageError, describe
from megatron_ext.util.events import Events, say_on_stderr
from megatron_ext.util.heartbeat import Heartbeat
from megatron_ext.util.notify import CLOSE_SECONDS

FAILURES, TOLD = "failures", "failure told"  # counters in the store
MAX_MESSAGE = 2000  # characters


class Lifetime:
    """Keeps the heartbeat going, and gives the job one `finish`, `stop` or `failure` event."""

    def __init__(self, events: Events, heartbeat: Heartbeat, rank: int, store: dist.Store) -> None:
        self._events, self._heartbeat, self._rank, self._store = events, heartbeat, rank, store

    @contextlib.contextmanager
    def watched(self, trains: bool) -> Iterator[None]:
        """Enter this on every rank, once rank 0 has locked the run folder."""
        if trains and self._rank == 0:
            self._heartbeat.start()
        try:
            yield
        except BaseException as error:
            # The loss of a partner is left to the watchdog, which names that partner.
            if trains and (is_out_of_memory(error) or not Answer.after(error).is_waiting):
                self._report(error)
            raise
        finally:
            self._heartbeat.stop()
            self._events.close()

    @contextlib.contextmanager
    def warning_through(self, console: Console) -> Iterator[None]:
        """Show warnings on the terminal, while standard error goes to the log."""
        self._events.say = console.say
        try:
            yield
        finally:
            self._events.say = say_on_stderr

    def end(self, outcome: str) -> None:
        """Record an orderly end: "finished", "paused" or "stopped". Only rank 0 calls this."""
        step = self._heartbeat.beat.step
        if outcome == "finished":
            self._events.emit("finish", step, "finished")
        else:
            message = "paused by a signal" if outcome == "paused" else "stopped"
            self._events.emit("stop", step, f"{message}: the same command resumes", outcome=outcome)

    def _report(self, error: BaseException) -> None:
        """Record the error, unless another rank has failed first."""
        is_shared = isinstance(error, SharedError)
        if not (self._rank == 0 if is_shared else self._is_first()):
            if not is_shared:  # after a shared error they wait in a barrier
                self._wait_until_told()
            return
        step = self._heartbeat.beat.step
        if isinstance(error, KeyboardInterrupt):
            self._events.emit("stop", step, "interrupted", outcome="stopped")
        elif is_shared:
            self._events.emit("failure", step, str(error)[:MAX_MESSAGE])
        else:
            rank, host = self._rank, socket.gethostname()
            message = f"rank {rank} on {host} {_what_happened(error)}"[:MAX_MESSAGE]
            self._events.emit("failure", step, message, rank=rank, host=host)
        self._events.close()
        with contextlib.suppress(dist.DistError):
            self._store.add(TOLD, 1)

    def _is_first(self) -> bool:
        try:
            return self._store.add(FAILURES, 1) == 1
        except dist.DistError:  # the store's host has died
            return self._rank == 0

    def _wait_until_told(self) -> None:
        """Stay for the rank that reports, since torchrun ends all as soon as one has left."""
        deadline = time.monotonic() + CLOSE_SECONDS + 1
        with contextlib.suppress(dist.DistError):
            while not self._store.add(TOLD, 0) and time.monotonic() < deadline:
                time.sleep(0.05)


def _what_happened(error: BaseException) -> str:
    if isinstance(error, UsageError | OSError):
        return f"failed: {describe(error)}"
    verb = "ran out of memory" if is_out_of_memory(error) else "failed"
    return f"{verb}: {type(error).__name__}: {error}".removesuffix(": ")
