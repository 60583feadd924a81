"""Find out how a run is doing from its folder alone, without writing or locking anything."""

from __future__ import annotations

import contextlib
import math
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint import folders
from megatron_ext.util import events, heartbeat, metrics
from megatron_ext.util.errors import UsageError
from megatron_ext.util.events import Event, read_events, whole_records
from megatron_ext.util.files import read_versioned
from megatron_ext.util.heartbeat import Beat
from megatron_ext.util.markers import stop_file

RECENT_EVENTS = 10
TAIL_BYTES = 2**20  # of the metrics
STARTS = "run.json"
RUN_FILES = (heartbeat.FILE, events.FILE, metrics.FILE, STARTS, "train.log", "checkpoints")
# The events that end a job, and the state that each leaves.
ENDINGS = {
    "finish": "finished",
    "stop": "stopped",
    "requeue": "stopped",
    "failure": "failed",
    "hang": "failed",
    "crash": "dead",
}


def read_status(run_dir: Path) -> dict[str, Any]:
    """Return the figures of `sagpt status`. What is not known is None."""
    _require_a_run(run_dir)
    beat = heartbeat.read_heartbeat(run_dir)
    # The events are read last, so that a job which ends meanwhile is never taken for dead.
    is_alive = beat is not None and heartbeat.is_alive(beat)
    history, flags = read_events(run_dir), _latest_flags(run_dir)
    known = beat or Beat()
    root = _checkpoint_folder(run_dir, known, flags)
    newest = max(folders.saved_steps(root), default=None)
    progress = _progress(run_dir, known, newest, flags)
    state, reason = _state(run_dir, beat, is_alive, history)
    if not (beat or history):
        is_done = (progress["step"] or 0) >= (progress["last_step"] or math.inf)
        state, reason = "finished" if is_done else "stopped", "by its steps: it recorded no state"
    has_pace = state == "running" and known.seconds_per_step and _has_started(known, history)
    steps_left = max(0, (progress["last_step"] or 0) - (progress["step"] or 0))
    healthy = _healthy_step(root, newest, known)
    best, best_loss = folders.best_checkpoint(root, run_dir / metrics.FILE)
    return {
        "run": str(run_dir.resolve()),
        "state": state,
        "reason": reason,
        **progress,
        "seconds_per_step": known.seconds_per_step,
        "seconds_left": steps_left * (known.seconds_per_step or 0) if has_pace else None,
        "seconds_since_step": known.step_time and max(0, time.time() - known.step_time),
        "last_checkpoint": _checkpoint(root, newest),
        "last_healthy_checkpoint": _checkpoint(root, healthy),
        "best_checkpoint": _checkpoint(root, best, valid_loss=best_loss),
        "host": known.host or None,
        "job": known.job,
        "events": history[-RECENT_EVENTS:],
    }


def _require_a_run(path: Path) -> None:
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}: name a run's folder, its --run-dir")
    if not set(os.listdir(path)) & set(RUN_FILES):
        raise UsageError(
            f"{path} is not a run folder, or its job has not started yet: it has no "
            f"{metrics.FILE}, {STARTS} or checkpoints. Name the run's --run-dir"
        )


def _state(
    run_dir: Path, beat: Beat | None, is_alive: bool, history: list[Event]
) -> tuple[str, str]:
    """Return the state and its reason."""
    ending = _ending(beat, history)
    if beat and is_alive and not ending:
        doing = "training" if _has_started(beat, history) else "starting"
        return "running", f"{doing} on {beat.host}, last heartbeat {_ago(beat.time)}"
    marks = [each for each in history if each["event"] in ("start", "finish")]
    if marks and marks[-1]["event"] == "finish":  # whatever was refused afterwards
        return "finished", f"it reached its last step at {marks[-1]['time']}"
    if ending and ending["event"] == "requeue":
        if stop := stop_file(run_dir):
            return "stopped", f"it was requeued, but {stop} exists"
        where = f" (`squeue -j {ending['job']}`)" if ending.get("job") else ""
        return "stopped", f"requeued, and waits in Slurm's queue{where}: {ending['message']}"
    if ending:
        return ENDINGS[ending["event"]], ending["message"]
    if beat is None:
        return "dead", f"it recorded no end, and {heartbeat.FILE} is missing or damaged"
    return "dead", f"it recorded no end on {beat.host}, last heartbeat {_ago(beat.time)}"


def _ending(beat: Beat | None, history: list[Event]) -> Event | None:
    """Return the event that ended the latest job, if there is one."""
    endings: list[Event] = []
    for event in history[beat.events_before :] if beat else history:
        if event["event"] == "start":
            endings.clear()
        # Another Slurm job, which was refused, may have left events too.
        if event["event"] in ENDINGS and (beat is None or event.get("job") == beat.job):
            endings.append(event)
    # A rank that fails with an error is also reported as having died.
    explained = [each for each in endings if each["event"] != "crash"]
    return (explained or endings)[-1] if endings else None


def _has_started(beat: Beat, history: list[Event]) -> bool:
    return any(each["event"] == "start" for each in history[beat.events_before :])


def _progress(
    run_dir: Path, beat: Beat, newest: int | None, flags: dict[str, Any]
) -> dict[str, Any]:
    """Take the step, loss and speed from the heartbeat, or from the metrics if they are later."""
    step, loss, speed = beat.step, beat.loss, beat.tokens_per_second
    line = _last_step_logged(run_dir / metrics.FILE)
    if line and (step is None or line["step"] > step or (line["step"] == step and speed is None)):
        step, loss, speed = line["step"], line["loss"], line.get("tokens_per_second")
    if newest is not None and (step is None or (beat.step is None and newest > step)):
        step, loss = newest, None
    asked = str(flags.get("--train-iters"))
    return {
        "step": step,
        "last_step": beat.last_step or (int(asked) if asked.isdecimal() else None),
        "loss": _finite(loss),
        "tokens_per_second": _finite(speed),
    }


def _finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _last_step_logged(path: Path) -> metrics.Record | None:
    """Read only the end of the metrics, which after months have a million lines."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        lines = file.read().splitlines()
    records = whole_records(path, reversed(lines), metrics.FORMAT_VERSION)
    return next((x for x in records if "loss" in x and isinstance(x.get("step"), int)), None)


def _latest_flags(run_dir: Path) -> dict[str, Any]:
    """Return the flags of the latest start. Only runs without a heartbeat need them."""
    with contextlib.suppress(UsageError, LookupError, TypeError, ValueError):
        return dict(read_versioned(run_dir / STARTS, 1)["starts"][-1]["flags"])
    return {}


def _checkpoint_folder(run_dir: Path, beat: Beat, flags: dict[str, Any]) -> Path:
    if beat.checkpoints:
        return run_dir / beat.checkpoints
    if "--save" not in flags:
        return run_dir / "checkpoints"
    if "--run-dir" not in flags:
        return run_dir
    # Both flags are relative to where the job ran.
    save = Path(str(flags["--save"]))
    return save if save.is_absolute() else run_dir / os.path.relpath(save, str(flags["--run-dir"]))


def _healthy_step(root: Path, newest: int | None, beat: Beat) -> int | None:
    """Find the newest healthy checkpoint. Earlier releases judged none."""
    trusted = [] if beat.trusted_step is None else [beat.trusted_step]
    judge = {} if newest is None else folders.stored_judge(folders.step_folder(root, newest))
    if isinstance(judge.get("trusted_step"), int):  # it may be newer than the heartbeat
        trusted.append(judge["trusted_step"])
    return folders.healthy_step(root, max(trusted)) if trusted else None


def _checkpoint(root: Path, step: int | None, **figures: Any) -> dict[str, Any] | None:
    if step is None:
        return None
    return {"step": step, "path": str(folders.step_folder(root, step).resolve()), **figures}


def _ago(moment: float) -> str:
    return f"{timedelta(seconds=max(0, round(time.time() - moment)))} ago"
