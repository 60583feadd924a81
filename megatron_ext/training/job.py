"""One training process from start to end: join the others, resolve the settings, and train."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training.callbacks import CallbackManager

from megatron_ext.config.flags import Flags
from megatron_ext.objectives import CustomObjective
from megatron_ext.training.callbacks.checkpoints import Checkpoints
from megatron_ext.training.callbacks.data import Datasets
from megatron_ext.training.callbacks.overflows import Overflows
from megatron_ext.training.callbacks.progress import Progress
from megatron_ext.training.callbacks.stopping import StopRequests, signal_handlers_restored
from megatron_ext.training.callbacks.tuning import Tuning
from megatron_ext.training.callbacks.validation import Validation
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.engines.megatron import MegatronEngine
from megatron_ext.training.flags.checks import find_warnings
from megatron_ext.training.processes import out_of_memory
from megatron_ext.training.processes.communicators import create_communicators
from megatron_ext.training.processes.device import describe_device
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.processes.watchdog import Watchdog
from megatron_ext.training.reporting.console import Console, output_to
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.reporting.summary import placement_warnings, summarize
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.precision import SETTLES, scale_settling, sum_warnings
from megatron_ext.training.resolving.resolve import resolve, resolve_source
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.resolving.start import find_start
from megatron_ext.training.step import ForwardStep
from megatron_ext.util.errors import UsageError, describe, tell_torchrun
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
        with Watchdog(ranks.rank, ranks.size, store, 60 * minutes) as watchdog:
            ranks.lift_timeouts()
            try:
                ranks.raise_if_any(mistake)
                assert flags
                _run(flags, ranks, watchdog, list(warnings), callbacks)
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
    flags: Flags, ranks: Ranks, watchdog: Watchdog, warnings: list[str], callbacks: Sequence[Any]
) -> None:
    """Take the run folder, find the checkpoint and the data, resolve the settings, and train."""
    gpu = describe_device(ranks, ranks.together(ranks.claim_device))
    folder = RunFolder.from_flags(flags)
    if stop := ranks.first(lambda: None if flags.skip_train else stop_file(folder.path)):
        ranks.first(lambda: print(f"{stop} exists: delete it to go on training"))
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(signal_handlers_restored())
        warnings += ranks.first(lambda: stack.enter_context(folder.lock()))
        ranks.together(lambda: _require_shared(folder))
        console = stack.enter_context(output_to(folder.log))
        start = ranks.first(lambda: find_start(flags, folder.checkpoints))
        source = ranks.first(lambda: resolve_source(flags, folder, start, ranks.size))
        settings = ranks.together(lambda: resolve(flags, folder, start, source, ranks.size, gpu))
        outcome = run_engine(settings, ranks, console, watchdog, warnings, callbacks)
        ranks.first(lambda: JobMarkers(folder.path).report(outcome))


def run_engine(
    settings: Settings,
    ranks: Ranks,
    console: Console,
    watchdog: Watchdog,
    warnings: list[str],
    callbacks: Sequence[Any],
) -> str:
    """Give each part its share of the settings, run the engine, and return how the run ended."""
    folder, schedule, manifest = settings.folder, settings.schedule, settings.saving.manifest
    device = settings.choices.device
    forward = ForwardStep(
        schedule.seq_length, settings.run.shape, settings.objective, device, watchdog.beat
    )
    engine = ranks.together(lambda: _build_engine(settings, forward, ranks))
    recorder = Recorder(folder, schedule, ranks, console)
    data = Datasets(
        engine.config,
        settings.objective,
        settings.mixture,
        settings.train_samples,
        owns_index="data_cache_path" not in settings.flags.given,
        ranks=ranks,
    )
    model_config = engine.config.model.transformer
    tuning = Tuning(settings, model_config, data, ranks, watchdog)
    settling = scale_settling(settings.flags, settings.start)
    checkpoints = Checkpoints(
        settings.saving,
        folder,
        settings.start,
        settings.source.tokenizer(),  # read now: pruning may delete its folder
        ranks,
        find_state=engine.state,
        choices=lambda: tuning.choices() | ({SETTLES: True} if settling.updates else {}),
        mixture=data.progress,
    )
    requests = StopRequests(folder.path, ranks.rank, device)
    updates = manifest.training.updates if manifest.training else 0
    flags = settings.flags
    overflows = Overflows(flags.precision, flags.loss_scale, updates, settling)
    progress = Progress(
        schedule,
        forward,
        recorder,
        requests,
        watchdog,
        overflows,
        engine.save_and_exit,
        checkpoints.set_loss_scale,
    )
    validation = Validation(forward, data, recorder)

    def begin(_: Any) -> None:
        summary = summarize(settings, ranks, tuning.summary(), data.summary())
        found = [*find_warnings(flags), *warnings]
        found += sum_warnings(flags, settings.run.layout, settings.start)
        found += placement_warnings(settings.run.layout, ranks) + data.warnings
        found += data.repeat_warnings(settings.flags.epochs) if schedule.trains else []
        ranks.together(
            lambda: recorder.begin(summary, found + tuning.warnings, settings.flags.typed())
        )

    manager = CallbackManager()
    for event in ("on_setup_start", "on_data_init_start"):  # each follows new process groups
        manager.register(event, lambda _: ranks.lift_timeouts())
    connect = partial(create_communicators, flags, settings.run.layout, model_config, device)
    manager.register("on_setup_start", lambda _: connect())
    manager.register("on_setup_start", lambda _: watchdog.suspend())  # for Megatron's index builder
    manager.add([data])
    manager.register("on_setup_start", lambda _: watchdog.expect_slow_work())
    manager.add([tuning, checkpoints, progress, validation])
    manager.register("on_setup_start", begin)
    manager.add(list(callbacks))
    engine.train(data, manager)
    return progress.outcome()


def _build_engine(settings: Settings, forward: ForwardStep, ranks: Ranks) -> MegatronEngine:
    if settings.run.engine == "deepspeed":
        from megatron_ext.training.engines.deepspeed.steps import DeepSpeedEngine

        return DeepSpeedEngine(settings, forward, ranks)
    return MegatronEngine(settings, forward, ranks)


def _require_shared(folder: RunFolder) -> None:
    if not folder.checkpoints.is_dir():
        raise UsageError(f"not every node sees {folder.checkpoints}: use a shared file system")
