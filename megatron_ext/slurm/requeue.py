"""Supervise a Slurm training job: pass signals to the ranks, and decide whether to requeue."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from megatron_ext.slurm import bad_nodes
from megatron_ext.slurm import commands as slurm
from megatron_ext.slurm.launch import SHIELDED_SIGNALS, start_ranks
from megatron_ext.util import metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import Events
from megatron_ext.util.markers import JobMarkers, run_folder_path, stop_file
from megatron_ext.util.process import set_cuda_queues


def supervise(
    flags: Sequence[str], script: Path | None, per_node: int | None, max_crashes: int
) -> int:
    """Train under `flags`, and return the exit status unless the job is requeued first."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UsageError("this runs inside a Slurm job: see examples/slurm, or use torchrun")
    if script and not script.is_file():
        raise UsageError(f"there is no script {script}")
    run_dir, notify = _read_flags(flags)
    markers = JobMarkers(run_dir)
    markers.folder.mkdir(parents=True, exist_ok=True)
    for stale in (markers.pause, markers.blamed, *markers.endings()):
        stale.unlink(missing_ok=True)
    markers.report("crashed")  # until the ranks say otherwise
    for number in SHIELDED_SIGNALS:
        signal.signal(number, lambda *_: markers.pause.touch())

    set_cuda_queues(flags, os.environ)  # a script may import Megatron before it calls `main`
    program = [str(script)] if script else ["-m", "megatron_ext.pretrain"]
    ranks = start_ranks(
        [*program, *flags], per_node=per_node, run_dir=run_dir, start_new_session=True
    )
    status = ranks.wait()
    outcome = markers.outcome.read_text()
    if outcome == "refused":
        return _skip_requeue("this needs a person's attention", 2)
    ended_cleanly = (status, outcome) == (0, "crashed")
    if outcome in ("finished", "stopped") or stop_file(run_dir) or ended_cleanly:
        return _skip_requeue(
            "the run is finished" if outcome == "finished" else "it was stopped", 0
        )
    return _go_on(run_dir, Events(run_dir, notify), outcome == "paused", max_crashes)


def _go_on(run_dir: Path, events: Events, is_paused: bool, max_crashes: int) -> int:
    """Requeue a job that has paused or crashed, unless Slurm ends it or it crashes too often."""
    job, markers = slurm.own_job(), JobMarkers(run_dir)
    # scancel also sends TERM, and a cancelled job must stay cancelled.
    if (
        slurm.field("job", job, "JobState") != "RUNNING"
        and slurm.field("job", job, "Reason") != "TimeLimit"
    ):
        return _skip_requeue("Slurm is already ending or requeueing it", 0)
    step = max((line["step"] for line in metrics.read_metrics(run_dir / metrics.FILE)), default=0)
    if is_paused:
        return _requeue(job, events, step, "it saved after a signal", [])
    bad_nodes.count_failure(markers, events, step)
    crashes = _count_crash(markers, step)
    if crashes > max_crashes:
        reason = f"it crashed {crashes} times without getting further"
        events.emit("failure", step, f"not requeueing: {reason}")
        events.close()
        return _skip_requeue(reason, 1)
    reason = f"crash {crashes}, of {max_crashes} allowed; see {run_dir / 'train.log'}"
    return _requeue(job, events, step, reason, bad_nodes.choose_exclusions(markers, job))


def _read_flags(flags: Sequence[str]) -> tuple[Path, str | None]:
    """Return the run's folder and its `--notify` command."""
    parser = argparse.ArgumentParser("sagpt launch", add_help=False, allow_abbrev=False)
    for flag in ("--run-dir", "--save", "--preset", "--notify"):
        parser.add_argument(flag)
    given = parser.parse_known_args(flags)[0]
    return run_folder_path(given.run_dir, given.save, given.preset), given.notify


def _count_crash(markers: JobMarkers, step: int) -> int:
    """Count crashes since the run last got further, so that rare faults never end a long run."""
    recorded = markers.crashes.read_text() if markers.crashes.exists() else "0 0"
    furthest, count = map(int, recorded.split())
    count = 1 if step > furthest else count + 1
    markers.crashes.write_text(f"{max(step, furthest)} {count}")
    return count


def _requeue(job: str, events: Events, step: int, reason: str, excluded: list[str]) -> int:
    without = f" without {', '.join(excluded)}, which failed it twice" if excluded else ""
    message = f"requeueing{without}: {reason}"
    exclusion = bad_nodes.exclusion_command(job, excluded)
    print(message, flush=True)
    events.emit("requeue", step, message, excluded=excluded)
    events.close()
    # Slurm changes the nodes only of a job that is pending, and by then it has sent TERM to every
    # process here. The job cannot start again before this process has ended.
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED_SIGNALS)
    slurm.ask("scontrol", "requeue", job)
    if excluded:
        slurm.ask(*exclusion)
    return 0


def _skip_requeue(reason: str, status: int) -> int:
    print(f"not requeueing: {reason}", flush=True)
    return status
