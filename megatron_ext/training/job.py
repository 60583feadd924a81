"""One training process from start to end: join the others, resolve the settings, and train."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ext.config.flags import Flags
from megatron_ext.objectives import CustomObjective
from megatron_ext.training.callbacks.stopping import signal_handlers_restored
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.processes import out_of_memory
from megatron_ext.training.processes.device import describe_device
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.processes.roll_call import RollCall
from megatron_ext.training.processes.watchdog import Watchdog
from megatron_ext.training.reporting.console import output_to
from megatron_ext.training.reporting.lifetime import Lifetime
from megatron_ext.training.resolving.fine_tuning import require_a_base
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.resolve import resolve, resolve_source
from megatron_ext.training.resolving.start import find_start
from megatron_ext.training.start_up import run_engine
from megatron_ext.util.errors import UsageError, describe, tell_torchrun
from megatron_ext.util.events import Events, NoEvents
from megatron_ext.util.heartbeat import Heartbeat
from megatron_ext.util.markers import JobMarkers, stop_file
from megatron_ext.util.streams import without_gloo_banners


def run_job(
    argv: Sequence[str],
    callbacks: Sequence[Any],
    warnings: Sequence[str] = (),
    objective: CustomObjective | None = None,
) -> int:
    """Train under the flags in `argv`, and return the exit status."""
    flags, mistake, minutes = None, None, 10
    try:
        flags = read_command_line(argv, objective)
        minutes = flags.distributed_timeout_minutes
    except (UsageError, OSError) as error:  # reported once the ranks can agree on who does
        mistake = describe(error)
    with without_gloo_banners():
        ranks = Ranks(timedelta(minutes=minutes))
    store, status = ranks.side_store(), 0
    try:
        # The handlers outlast the roll call, or torchrun's SIGTERM would cut it short.
        with signal_handlers_restored(), Watchdog(ranks, store, 60 * minutes) as watchdog:
            ranks.lift_timeouts()
            try:
                ranks.raise_if_any(mistake)
                assert flags
                _run(flags, ranks, store, watchdog, list(warnings), callbacks)
            except SharedError as error:
                _report_once(error, ranks)
                status = 2
    except (UsageError, OSError) as error:
        print(f"error on rank {ranks.rank}: {describe(error)}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 1
    except Exception as error:
        if not out_of_memory.is_out_of_memory(error):
            raise
        out_of_memory.report(error, store, ranks.rank)
        out_of_memory.wait_for_all(store, ranks.size)
        return 2
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return status


def _report_once(error: SharedError, ranks: Ranks) -> None:
    tell_torchrun(str(error))
    if ranks.rank == 0:
        print(f"error: {error}", file=sys.stderr, flush=True)
    ranks.barrier()  # torchrun ends every process as soon as one has failed


def _run(
    flags: Flags,
    ranks: Ranks,
    store: dist.Store,
    watchdog: Watchdog,
    warnings: list[str],
    callbacks: Sequence[Any],
) -> None:
    """Take the run folder, find the checkpoint and the data, resolve the settings, and train."""
    folder = RunFolder.from_flags(flags)
    events = NoEvents(folder.path) if flags.skip_train else Events(folder.path, flags.notify)
    watchdog.roll_call = RollCall(ranks, folder.path, folder.log, events)
    gpu = describe_device(ranks, ranks.together(ranks.claim_device))
    if stop := ranks.first(lambda: None if flags.skip_train else stop_file(folder.path)):
        ranks.first(lambda: print(f"{stop} exists: delete it to go on training"))
        return
    flags, heartbeat = _without_notify(flags, warnings), Heartbeat(folder.path, events.warn)
    lifetime = Lifetime(events, heartbeat, ranks.rank, store)
    with contextlib.ExitStack() as stack:
        if ranks.first(lambda: stack.enter_context(folder.lock())) and not flags.skip_train:
            ranks.first(heartbeat.guard)
        stack.enter_context(lifetime.watched(trains=not flags.skip_train))
        watchdog.expect_slow_work()  # anew, so that it takes no beat and no notice for work
        ranks.together(lambda: _require_shared(folder))
        console = stack.enter_context(output_to(folder.log))
        stack.enter_context(lifetime.warning_through(console))
        start = ranks.first(lambda: find_start(flags, folder.checkpoints))
        ranks.first(lambda: require_a_base(flags, start))
        source = ranks.first(lambda: resolve_source(flags, folder, start, ranks.size))
        settings = ranks.together(lambda: resolve(flags, folder, start, source, ranks.size, gpu))
        outcome = run_engine(
            settings, ranks, console, events, heartbeat, watchdog, warnings, callbacks
        )
        ranks.first(lambda: JobMarkers(folder.path).report(outcome))
        if ranks.rank == 0:
            lifetime.end(outcome)


def _without_notify(flags: Flags, warnings: list[str]) -> Flags:
    """Drop `--notify`, which may hold a secret, before anything prints or stores the flags."""
    if "notify" in flags.repeated:
        warnings.append("--notify is given twice, and only the last counts")
    repeated = tuple(name for name in flags.repeated if name != "notify")
    return replace(flags.without("notify"), repeated=repeated)


def _require_shared(folder: RunFolder) -> None:
    if not folder.checkpoints.is_dir():
        raise UsageError(f"not every node sees {folder.checkpoints}: use a shared file system")
