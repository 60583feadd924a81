"""One process's whole life: join the others, settle the run, train, and report a mistake once."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ext.training import settings
from megatron_ext.training.console import output_to
from megatron_ext.training.engines import megatron as engine
from megatron_ext.training.engines.deepspeed.config import check_flags
from megatron_ext.training.engines.deepspeed.loop import Loop
from megatron_ext.training.flags import Flags, parse_flags
from megatron_ext.training.folder import RunFolder
from megatron_ext.training.loop import train
from megatron_ext.training.ranks import Ranks, SharedError
from megatron_ext.training.record import Recorder
from megatron_ext.training.source import find_source
from megatron_ext.training.start import find_start
from megatron_ext.training.stopping import signal_handlers_restored
from megatron_ext.training.summary import placement_warnings
from megatron_ext.util.errors import UsageError, describe, tell_torchrun
from megatron_ext.util.markers import JobMarkers, stop_file
from megatron_ext.util.streams import without_gloo_banners


def run_job(argv: Sequence[str], callbacks: Sequence[Any]) -> int:
    """Returns the exit status."""
    minutes = 10
    with contextlib.suppress(UsageError):  # reported below, once the ranks can agree on who does
        flags = parse_flags(argv)
        engine.prepare_environment(flags)
        minutes = max(1, flags.distributed_timeout_minutes)
    with without_gloo_banners():
        ranks = Ranks(timedelta(minutes=minutes))
    status = 0
    try:
        _run(ranks.together(lambda: parse_flags(argv)), ranks, callbacks)
    except SharedError as error:
        tell_torchrun(str(error))
        if ranks.rank == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
        ranks.barrier()  # torchrun ends every process as soon as one has failed
        status = 2
    except (UsageError, OSError) as error:
        print(f"error on rank {ranks.rank}: {describe(error)}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 1
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return status


def _run(flags: Flags, ranks: Ranks, callbacks: Sequence[Any]) -> None:
    device = ranks.together(lambda: _check_machine(flags, ranks))
    folder = settings.run_folder(flags)
    if stop := ranks.first(lambda: None if flags.skip_train else stop_file(folder.path)):
        ranks.first(lambda: print(f"{stop} exists: delete it to go on training"))
        return
    with contextlib.ExitStack() as stack:
        stack.callback(folder.unlock)
        stack.enter_context(signal_handlers_restored())
        warnings = ranks.first(folder.lock)
        ranks.together(lambda: _require_shared(folder))
        console = stack.enter_context(output_to(folder.log))
        start = ranks.first(lambda: find_start(flags, folder.checkpoints))
        source = ranks.first(lambda: find_source(flags, folder.path, start))
        run = ranks.together(lambda: settings.settle(flags, ranks, device, folder, start, source))
        run.warnings += warnings + placement_warnings(run)
        stack.enter_context(run.watchdog)
        config = ranks.together(lambda: engine.configure(run))
        recorder = Recorder(run, console)
        if flags.engine == "deepspeed":
            outcome = Loop(run, config, recorder, callbacks).train()
        else:
            outcome = train(run, config, recorder, callbacks)
        ranks.first(lambda: JobMarkers(folder.path).report(outcome))


def _check_machine(flags: Flags, ranks: Ranks) -> torch.device:
    if flags.engine == "deepspeed":
        check_flags(flags)
    elif flags.deepspeed_config:
        raise UsageError("--deepspeed-config needs --engine deepspeed")
    settings.check_ranges(flags)
    device = ranks.claim_device()
    engine.check_precision(
        flags, torch.cuda.get_device_capability(device) if ranks.on_gpu else None
    )
    return device


def _require_shared(folder: RunFolder) -> None:
    if not folder.checkpoints.is_dir():
        raise UsageError(f"not every node sees {folder.checkpoints}: use a shared file system")
