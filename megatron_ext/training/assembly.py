"""Putting a run together: the engine, and the callbacks around its steps in their order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from megatron.training.callbacks import CallbackManager

from megatron_ext.training.callbacks.checkpoints import Checkpoints
from megatron_ext.training.callbacks.data import Datasets
from megatron_ext.training.callbacks.divergence import Divergence
from megatron_ext.training.callbacks.layer_norms import LayerNorms
from megatron_ext.training.callbacks.overflows import Overflows
from megatron_ext.training.callbacks.progress import Progress
from megatron_ext.training.callbacks.stopping import StopRequests
from megatron_ext.training.callbacks.stragglers import Stragglers
from megatron_ext.training.callbacks.tuning import Tuning
from megatron_ext.training.callbacks.validation import Validation
from megatron_ext.training.engines.megatron import MegatronEngine
from megatron_ext.training.flags.checks import find_warnings
from megatron_ext.training.graphs import Graphs
from megatron_ext.training.health.state import Health
from megatron_ext.training.processes.communicators import create_communicators
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.processes.watchdog import Watchdog
from megatron_ext.training.reporting.console import Console
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.reporting.summary import placement_warnings, summarize
from megatron_ext.training.resolving.mixing import describe_reading
from megatron_ext.training.resolving.precision import SETTLES, scale_settling
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.saving import CheckpointWriter
from megatron_ext.training.step import ForwardStep
from megatron_ext.util.events import Events
from megatron_ext.util.heartbeat import LONG_SILENCE_SECONDS, SILENCE_SECONDS, Heartbeat


def run_engine(
    settings: Settings,
    ranks: Ranks,
    console: Console,
    events: Events,
    heartbeat: Heartbeat,
    watchdog: Watchdog,
    warnings: list[str],
    callbacks: Sequence[Any],
) -> str:
    """Give each part its share of the settings, run the engine, and return how the run ended."""
    folder, schedule, flags = settings.folder, settings.schedule, settings.flags
    device, health = settings.choices.device, Health(settings)
    forward = ForwardStep(
        schedule.seq_length, settings.run.shape, settings.objective, device, watchdog.beat
    )
    engine = ranks.together(lambda: _build_engine(settings, forward, ranks))
    recorder = Recorder(
        folder, schedule, ranks, console, events, heartbeat, lambda: health.judge.trusted_step
    )
    data = Datasets(
        engine.config,
        settings.objective,
        settings.mixture,
        settings.train_samples,
        schedule.course.prefix_from,
        owns_index="data_cache_path" not in flags.given,
        ranks=ranks,
    )
    model_config = engine.config.model.transformer
    graphs = Graphs(settings, ranks, lambda text: recorder.say(f"warning: {text}"))
    tuning = Tuning(settings, model_config, data, graphs, ranks, watchdog)
    settling = scale_settling(flags, settings.start)
    checkpoints = Checkpoints(
        settings,
        data,
        health,
        ranks,
        find_state=engine.state,
        choices=lambda: tuning.choices() | ({SETTLES: True} if settling.updates else {}),
        say=recorder.say,
    )
    stored = settings.saving.manifest.training
    progress = Progress(
        schedule,
        health.steps_to_skip,
        forward,
        recorder,
        StopRequests(folder.path, ranks.rank, device, lambda: graphs.pooled_bytes),
        watchdog,
        Overflows(flags.precision, flags.loss_scale, stored.updates if stored else 0, settling),
        engine.save_and_exit,
        checkpoints.set_loss_scale,
    )
    norms = LayerNorms(settings, lambda: checkpoints.state, health, recorder, ranks)

    def begin(_: Any) -> None:
        summary = summarize(settings, ranks, tuning.summary(), data.summary())
        found = [*find_warnings(flags), *warnings]
        found += placement_warnings(settings.run.layout, ranks) + data.warnings
        found += data.repeat_warnings(flags.epochs) if schedule.trains else []
        found += tuning.warnings
        reading = describe_reading(settings, data.index_size)
        ranks.together(lambda: recorder.begin(summary, found, flags.typed(), reading))

    manager = CallbackManager()
    for event in ("on_setup_start", "on_data_init_start"):  # each follows new process groups
        manager.register(event, lambda _: ranks.lift_timeouts())
    connect = partial(create_communicators, flags, settings.run.layout, model_config, device)
    manager.register("on_setup_start", lambda _: connect())
    manager.register("on_setup_start", lambda _: watchdog.suspend())  # for Megatron's index builder
    manager.register("on_setup_start", lambda _: heartbeat.allow_silence(LONG_SILENCE_SECONDS))
    manager.add([data])
    manager.register("on_setup_start", lambda _: heartbeat.allow_silence(SILENCE_SECONDS))
    manager.register("on_setup_start", lambda _: watchdog.expect_slow_work())
    manager.register(
        "on_train_step_start", lambda context: watchdog.note_step(context.train_state.iteration + 1)
    )
    stragglers = Stragglers(settings, recorder, ranks)
    manager.register("on_train_step_end", lambda _: graphs.end_step())
    manager.add([tuning, checkpoints, stragglers, progress, norms])
    if flags.fp8 and schedule.trains:
        from megatron_ext.training.fp8 import Fp8  # it imports Triton

        checkpoints.fp8 = Fp8(settings, ranks, model_config, progress.begin_again)
        manager.add([checkpoints.fp8])
    manager.add([Validation(forward, data, recorder, schedule)])
    manager.register("on_setup_start", begin)
    manager.add(list(callbacks))
    manager.register("on_train_step_start", lambda _: graphs.begin_step())
    manager.register("on_train_step_end", stragglers.finish_step)
    # Last, so that every other callback has seen a step before a rollback undoes it.
    manager.add([Divergence(settings, health, checkpoints, progress, recorder, ranks)])
    with contextlib.closing(graphs), _saves_finished(checkpoints.writer, watchdog, recorder):
        engine.train(data, manager, health.steps_to_skip)
    if checkpoints.unsaved_step is not None and not progress.is_paused:
        raise SharedError(
            f"training diverged: step {checkpoints.unsaved_step} gives NaN, and was not saved. "
            "Resume with a lower --lr, or go back with --ckpt-step and --iterations-to-skip"
        )
    return progress.outcome()


def _build_engine(settings: Settings, forward: ForwardStep, ranks: Ranks) -> MegatronEngine:
    if settings.run.engine == "deepspeed":
        from megatron_ext.training.engines.deepspeed.steps import DeepSpeedEngine

        return DeepSpeedEngine(settings, forward, ranks)
    return MegatronEngine(settings, forward, ranks)


@contextlib.contextmanager
def _saves_finished(
    writer: CheckpointWriter, watchdog: Watchdog, recorder: Recorder
) -> Iterator[None]:
    """Wait for a background save, however the run ends. An earlier error stays the one raised."""
    try:
        yield
    except BaseException:
        watchdog.expect_slow_work()
        try:
            writer.wait()
        except (SharedError, RuntimeError) as error:  # the latter if another rank has died
            recorder.say(f"warning: the save that was under way failed too: {error}")
        raise
    writer.wait()
