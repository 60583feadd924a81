"""What a run tells its user and writes down. Every rank calls it, and rank 0 acts."""

from __future__ import annotations

import time
from datetime import UTC, datetime

from megatron_ext.training.console import Console
from megatron_ext.training.settings import Run
from megatron_ext.training.step import Totals
from megatron_ext.util import metrics
from megatron_ext.util.files import flush_to_disk, read_versioned, write_versioned


class Recorder:
    def __init__(self, run: Run, console: Console) -> None:
        self._run, self._console = run, console
        self._acts = run.ranks.rank == 0
        self._path = run.folder.path / metrics.FILE
        self._evaluated: set[tuple[str, int]] = set()
        self._began = (time.monotonic(), run.first_step)
        flags = run.flags
        self.last_step = flags.train_iters or flags.train_samples // flags.global_batch_size

    def begin(self, summary: dict[str, str]) -> None:
        """Nothing in the run folder is changed before this, so a refused run loses nothing."""
        if not self._acts:
            return
        run = self._run
        for name, text in summary.items():
            self.say(f"{name:<10} {text}")
        for warning in run.warnings:
            self.say(f"warning: {warning}")
        if run.flags.skip_train:
            return
        run.folder.remove_drafts()
        if aside := run.folder.go_back_to(run.first_step):
            self.say(f"later checkpoints were moved to {aside}")
        for record in metrics.cut_metrics(self._path, run.first_step):
            self._evaluated |= {(name, record["step"]) for name in record}
        self._note_start(summary)
        if run.first_step >= self.last_step:
            self.say(f"step {run.first_step} is already reached: raise --train-iters to go on")

    def say(self, text: str) -> None:
        if self._acts:
            self._console.say(text)

    def stepped(
        self, step: int, totals: Totals, seconds: float, **figures: float | None
    ) -> metrics.Record:
        run = self._run
        tokens = run.layout.global_batch_size * run.flags.seq_length
        flops = run.shape.training_flops(tokens, totals.targets, totals.visible_pairs)
        record: metrics.Record = {
            "step": step,
            "loss": totals.loss,
            **figures,
            "target_tokens": totals.targets,
            "tokens_per_second": tokens / seconds,
            "tflops_per_rank": flops / seconds / run.ranks.size / 1e12,
        }
        if self._acts:
            if step % run.flags.log_interval == 0 or step == self.last_step:
                metrics.append_metrics(self._path, record)
            if step == run.first_step + 1:  # start-up and the first step are no guide to the rest
                self._began = (time.monotonic() - seconds, run.first_step)
            pace = (time.monotonic() - self._began[0]) / (step - self._began[1])
            status = f"loss {totals.loss:.4f}  {tokens / seconds:,.0f} tokens/s"
            self._console.progress(step, self.last_step, status, pace * (self.last_step - step))
        return record

    def evaluated(self, step: int, name: str, loss: float) -> None:
        """Megatron evaluates the last step twice when it falls on the interval."""
        if self._acts and (name, step) not in self._evaluated:
            self._evaluated.add((name, step))
            if not self._run.flags.skip_train:
                metrics.append_metrics(self._path, {"step": step, name: loss})
            self.say(
                f"step {step}  {'validation' if name == 'valid_loss' else 'test'} loss {loss:.4f}"
            )

    def saved(self, step: int) -> None:
        self.say(f"step {step}  saved")

    def flush(self) -> None:
        flush_to_disk(self._path)

    def _note_start(self, summary: dict[str, str]) -> None:
        run, path = self._run, self._run.folder.path / "run.json"
        starts = read_versioned(path, 1)["starts"] if path.exists() else []
        given = {flag: str(getattr(run.flags, name)) for name, flag in run.flags.given.items()}
        start = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "step": run.first_step,
            "summary": summary,
            "flags": given,
            "hosts": [host for host, _ in run.ranks.nodes],
        }
        write_versioned(path, 1, {"starts": [*starts, start]})
