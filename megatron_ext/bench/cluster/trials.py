"""Run the real trainer briefly in child processes, and tell how it ended, without torch."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.slurm import started
from megatron_ext.slurm.launch import start_ranks
from megatron_ext.util import metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.process import set_cuda_queues

TRAINED, OUT_OF_MEMORY, REFUSED, FAILED = "trained", "out of memory", "refused", "failed"
DEFAULT_PRESET = "gpt3-125m"
# The benchmark decides these flags, so the user may not give them.
RESERVED_FLAGS = (
    "--run-dir",
    "--save",
    "--load",
    "--pretrained-checkpoint",
    "--train-iters",
    "--train-samples",
    "--exit-interval",
    "--log-interval",
    "--skip-train",
)
DATA_FLAGS = (
    "--corpus",
    "--data-path",
    "--data-args-path",
    "--train-data-path",
    "--per-split-data-args-path",
    "--mock-data",
)
SIZE_FLAGS = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--micro-batch-size",
    "--global-batch-size",
    "--num-virtual-stages-per-pipeline-rank",
    "--num-layers-per-virtual-pipeline-stage",
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
)


def parse_size_flags(flags: Sequence[str]) -> argparse.Namespace:
    """Parse the few training flags that decide the trials, without importing Megatron."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--preset", default=DEFAULT_PRESET)
    for flag in SIZE_FLAGS:
        parser.add_argument(flag, type=int)
    try:
        given = parser.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    for name, value in vars(given).items():
        if isinstance(value, int) and value < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    return given


@dataclass
class Trials:
    """Runs short training jobs that share the user's flags."""

    flags: Sequence[str]
    work_dir: Path
    steps: int
    warm_up: int
    micro_batches: int
    per_node: int | None = None
    memory_cap_gib: float | None = None

    def __post_init__(self) -> None:
        if started.as_rank():
            raise UsageError("this benchmark starts its own ranks: run it without torchrun or srun")
        typed = {word.partition("=")[0] for word in self.flags}
        if taken := sorted(typed & set(RESERVED_FLAGS)):
            raise UsageError(f"the benchmark decides {taken[0]}: see --steps and --work-dir")
        self._data = [] if typed & set(DATA_FLAGS) else ["--mock-data"]

    def run(
        self, defaults: Sequence[str], *, nodes: int | None = None, needs_cap: bool = False
    ) -> dict[str, Any]:
        """Run one trial; the user's flags win over `defaults`. Only a failure keeps its folder."""
        self.work_dir.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="trial-", dir=self.work_dir)).resolve()
        flags = ["--preset", DEFAULT_PRESET, *self._data, "--eval-iters", "0", *defaults]
        flags += [*self.flags, "--run-dir", str(folder), "--log-interval", "1"]
        flags += ["--train-iters", str(self.warm_up + self.steps)]
        plan = {
            "folder": str(folder),
            "flags": flags,
            "micro_batches": self.micro_batches,
            "cap": self.memory_cap_gib,
            "needs_cap": needs_cap,
        }
        environment = started.child_environment()
        set_cuda_queues(flags, environment)  # a trial's ranks import Megatron first
        with (folder / "output.log").open("w") as log:
            status = start_ranks(
                ["-m", "megatron_ext.bench.cluster.trial_rank", json.dumps(plan)],
                nodes=nodes,
                per_node=self.per_node,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            ).wait()
        result = self._read(folder, status)
        if result["outcome"] != FAILED:
            shutil.rmtree(folder, ignore_errors=True)  # NFS may hold on to a file for a moment
        print(f"trial: {result['outcome']}", file=sys.stderr, flush=True)
        return result

    def _read(self, folder: Path, status: int) -> dict[str, Any]:
        setting = folder / "setting.json"
        lines = [line for line in metrics.read_metrics(folder / metrics.FILE) if "loss" in line]
        outcome, reason = _ending(folder, status)
        if outcome == TRAINED and len(lines) < self.warm_up + self.steps:
            outcome, reason = FAILED, f"it stopped after {len(lines)} steps"
        elif outcome == TRAINED and all(line["grad_norm"] is None for line in lines[:-1]):
            # Adam's state is allocated by the first update, and has to fit beside the next step.
            outcome, reason = FAILED, "its steps overflowed: lower --initial-loss-scale"
        result = {
            "outcome": outcome,
            "reason": f"{reason} (see {folder})" if outcome == FAILED else reason,
            "setting": json.loads(setting.read_text()) if setting.exists() else None,
        }
        return result | _figures(lines[self.warm_up :] if outcome == TRAINED else [])


def _ending(folder: Path, status: int) -> tuple[str, str | None]:
    """Return a trial's outcome and its reason.

    Running out of memory is looked for first, since it makes other ranks fail too.
    """
    if note := min(folder.glob("memory-*"), default=None):
        return OUT_OF_MEMORY, note.read_text()
    output = (folder / "output.log").read_text(errors="replace")
    if report := re.search(r"^error: (rank \d+ on \S+ ran out of memory \(.*\))", output, re.M):
        return OUT_OF_MEMORY, report[1]
    message = re.search(r"^error(?: on rank \d+)?: (.*(?:\n.*nearest valid.*)*)", output, re.M)
    if message and any(folder.glob("refused-*")):
        return REFUSED, message[1]
    if note := min(folder.glob("error-*"), key=lambda path: path.stat().st_mtime, default=None):
        return FAILED, note.read_text()
    if status and message:
        return FAILED, message[1]
    if status:
        ended = re.search(r"^rank \d+ on .* ended with .*", output, re.M)
        return FAILED, ended[0] if ended else f"exit status {status}"
    return TRAINED, None


def _figures(lines: Sequence[metrics.Record]) -> dict[str, float | None]:
    if not lines:
        return dict.fromkeys(["tokens_per_second", "tflops_per_rank", "spread", "peak_memory_gib"])
    speeds = [line["tokens_per_second"] for line in lines]
    return {
        "tokens_per_second": statistics.median(speeds),
        "tflops_per_rank": statistics.median(line["tflops_per_rank"] for line in lines),
        "spread": max(speeds) / min(speeds) - 1,
        "peak_memory_gib": lines[-1]["peak_memory_gib"],
    }
