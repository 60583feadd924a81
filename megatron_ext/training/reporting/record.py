"""What a run tells its user and writes down. Every rank calls it, and rank 0 writes."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint import folders
from megatron_ext.data.tracing import Reading
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.reporting.console import Console
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.settings import Schedule
from megatron_ext.training.step import Totals
from megatron_ext.util import metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import Events
from megatron_ext.util.files import read_versioned, write_versioned
from megatron_ext.util.heartbeat import Heartbeat

RUN_FORMAT_VERSION = 1  # of run.json


class Recorder:
    """Writes the summary, the metrics, the events and `run.json`, and feeds the heartbeat."""

    def __init__(
        self,
        folder: RunFolder,
        schedule: Schedule,
        ranks: Ranks,
        console: Console,
        events: Events,
        heartbeat: Heartbeat,
        find_trusted_step: Callable[[], int],
    ) -> None:
        self._heartbeat, self._find_trusted_step = heartbeat, find_trusted_step
        self._folder, self._schedule, self._events = folder, schedule, events
        self._ranks, self._console, self._is_writer = ranks, console, ranks.rank == 0
        self._evaluated: set[tuple[str, int]] = set()
        self._began, self._first_step = time.monotonic(), schedule.first_step

    def begin(
        self,
        summary: dict[str, str],
        warnings: list[str],
        given: dict[str, str],
        reading: Reading | None,
    ) -> None:
        """Print the summary and take over the run folder, which nothing has changed before this."""
        for name, text in summary.items():
            self.say(f"{name:<10} {text}")
        for warning in warnings:
            self.say(f"warning: {warning}")
        if not (self._is_writer and self._schedule.trains):
            return
        folder, step = self._folder, self._schedule.first_step
        self._heartbeat.require_no_rival()
        folders.remove_staging(folder.checkpoints)
        if not folders.saved_steps(folder.checkpoints):
            self._keep_earlier_metrics()
        self.go_back(step, deletes=False)
        self._note_start(summary, given, reading)
        self._announce_start()
        if step >= self._schedule.last_step:
            self.say(f"step {step} is already reached: raise --train-iters to go on")

    def go_back(self, step: int, deletes: bool) -> None:
        """Clear away the checkpoints and metrics after `step`, since those steps run again.

        A rollback `deletes` them where the run prunes, or every one would take more of the disk.
        """
        folder, self._first_step = self._folder, step
        last_step = self._schedule.last_step
        self._heartbeat.update(step=step, last_step=last_step, loss=None, tokens_per_second=None)
        self._heartbeat.hurry()
        if not self._is_writer:
            return
        if aside := folders.set_aside_after(folder.checkpoints, step):
            if folder.metrics.exists():
                shutil.copy(folder.metrics, aside)
            for later in folders.saved_steps(aside) if deletes else ():
                shutil.rmtree(folders.step_folder(aside, later))
            self.say(f"later checkpoints were {'deleted' if deletes else f'moved to {aside}'}")
        kept = metrics.cut_metrics(folder.metrics, step)
        self._evaluated = {(name, record["step"]) for record in kept for name in record}

    def note_renumbering(self, step: int) -> None:
        """Record that the steps after this one follow the present course, as after a rollback."""
        if self._is_writer and (reading := self._starts[-1]["reading"]):
            reading["after_step"] = min(step, reading["after_step"])
            reading["last_step"] = self._schedule.last_step
            reading["stretches"] = self._schedule.course.stretches
            self._write_starts()

    def event(self, kind: str, step: int, message: str, **details: Any) -> None:
        """Say what has happened, and record it."""
        self.say(f"step {step}  {message}")
        self.note(kind, step, message, **details)

    def note(self, kind: str, step: int, message: str, **details: Any) -> None:
        """Record an event without saying it."""
        if self._is_writer:
            self._events.emit(kind, step, message, **details)

    def saved(self, step: int) -> None:
        checkpoint = folders.step_folder(self._folder.checkpoints, step).resolve()
        self.event("save", step, "saved", checkpoint=str(checkpoint))

    def reached(self, step: int) -> None:
        """Note that a step is over, whether it was trained on or skipped."""
        self._heartbeat.update(step=step, step_time=time.time())

    def say(self, text: str) -> None:
        if self._is_writer:
            self._console.say(text)

    def stepped(
        self, step: int, totals: Totals, seconds: float, **figures: float | None
    ) -> metrics.Record:
        """Log a training step, and return its line of metrics."""
        schedule, tokens = self._schedule, totals.positions
        record: metrics.Record = {
            "step": step,
            "loss": totals.loss,
            **totals.parts("loss"),
            **figures,
            "target_tokens": totals.targets,
            "tokens": tokens,
            "operations": totals.flops,
            "tokens_per_second": tokens / seconds,
            "tflops_per_rank": totals.flops / seconds / self._ranks.size / 1e12,
        }
        if self._is_writer:
            if step % schedule.log_interval == 0 or step == schedule.last_step:
                metrics.append_metrics(self._folder.metrics, record)
            if step == self._first_step + 1:  # start-up is no guide to the rest
                self._began = time.monotonic() - seconds
            pace = (time.monotonic() - self._began) / (step - self._first_step)
            status = f"loss {totals.loss:.4f}  {tokens / seconds:,.0f} tokens/s"
            self._console.progress(step, schedule.last_step, status, pace)
            speed = record["tokens_per_second"]
            self._heartbeat.update(loss=totals.loss, tokens_per_second=speed, seconds_per_step=pace)
        return record

    def evaluated(self, step: int, name: str, losses: dict[str, float]) -> None:
        """Log a validation or test loss and its parts, once: Megatron may repeat the last."""
        if self._is_writer and (name, step) not in self._evaluated:
            self._evaluated.add((name, step))
            if self._schedule.trains:
                metrics.append_metrics(self._folder.metrics, {"step": step, **losses})
            kind = "validation" if name == "valid_loss" else "test"
            parts = [f"  {k.partition('/')[2]} {v:.4f}" for k, v in losses.items() if k != name]
            self.say(f"step {step}  {kind} loss {losses[name]:.4f}{''.join(parts)}")

    def _announce_start(self) -> None:
        run, checkpoints = self._folder.path.resolve(), self._folder.checkpoints.resolve()
        if checkpoints.is_relative_to(run):  # so that the folder can be moved
            checkpoints = checkpoints.relative_to(run)
        step, last_step = self._schedule.first_step, self._schedule.last_step
        self._heartbeat.find_trusted_step = self._find_trusted_step
        self._heartbeat.update(
            checkpoints=str(checkpoints), last_step=last_step, step_time=None, seconds_per_step=None
        )
        self._heartbeat.hurry()
        self.note("start", step, "resumed" if step else "started", last_step=last_step)

    def _note_start(
        self, summary: dict[str, str], given: dict[str, str], reading: Reading | None
    ) -> None:
        path = self._folder.path / "run.json"
        starts = self._earlier_starts(path) if path.exists() else []
        start = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "step": self._schedule.first_step,
            "summary": summary,
            "flags": given,
            "hosts": [host for host, _ in self._ranks.nodes],
            "reading": reading and asdict(reading),
        }
        self._starts: list[Any] = [*starts, start]
        self._write_starts()

    def _write_starts(self) -> None:
        content = {"starts": self._starts}
        write_versioned(self._folder.path / "run.json", RUN_FORMAT_VERSION, content)

    def _earlier_starts(self, path: Path) -> list[Any]:
        """Read `run.json`, or set it aside: no training depends on it."""
        try:
            starts = read_versioned(path, RUN_FORMAT_VERSION).get("starts")
            if isinstance(starts, list):
                return starts
            problem = f"{path} is damaged: it has no list of starts"
        except UsageError as error:
            problem = str(error)
        aside = path.rename(folders.aside_name(path.parent, path.stem, path.suffix))
        self.say(f"warning: {problem}. It was moved to {aside}, and a new one begins")
        return []

    def _keep_earlier_metrics(self) -> None:
        """Set aside the metrics of a run that left no checkpoint here."""
        path = self._folder.metrics
        if path.exists() and path.stat().st_size:
            aside = folders.aside_name(path.parent, path.stem, path.suffix)
            # A run that goes on from --load keeps the lines up to its step.
            (shutil.copy if self._schedule.first_step else shutil.move)(path, aside)
            self.say(
                f"warning: this folder has metrics but no checkpoint: they are kept in {aside}"
            )
