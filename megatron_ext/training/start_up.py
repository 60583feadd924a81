"""A run from its settings to its end: `run_engine` lists what happens, in its order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.training.callbacks import CallbackContext, CallbackManager

from megatron_ext.config.engines import ENGINES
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
from megatron_ext.training.resolving.precision import scale_settling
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
    """Build the parts of a run, let Megatron's loop call them in turn, and say how it ended."""
    folder, schedule, flags = settings.folder, settings.schedule, settings.flags
    device, health = settings.choices.device, Health(settings)
    forward = ForwardStep(
        schedule.seq_length, settings.run.shape, settings.objective, device, watchdog.beat
    )
    engine = ranks.together(lambda: ENGINES[settings.run.engine].load()(settings, forward, ranks))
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
    checkpoints = Checkpoints(
        settings, data, health, ranks, engine.state, tuning.choices, recorder.say
    )
    settling = scale_settling(flags)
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
    stragglers = Stragglers(settings, recorder, ranks)
    divergence = Divergence(settings, health, checkpoints, progress, recorder, ranks)
    fp8 = None
    if flags.fp8 and schedule.trains:
        from megatron_ext.training.fp8 import Fp8  # it imports Triton

        fp8 = checkpoints.fp8 = Fp8(settings, ranks, model_config, progress.begin_again)

    def before_the_model(context: CallbackContext) -> None:
        """Do all that can refuse the run, while that is cheap and the run folder is untouched."""
        ranks.lift_timeouts()  # of the new process groups: the watchdog keeps the time
        # NCCL cannot take memory from torch's cache, so it gets its own first.
        create_communicators(flags, settings.run.layout, model_config, device)
        watchdog.suspend()  # Megatron's index builder lets no other thread run
        heartbeat.allow_silence(LONG_SILENCE_SECONDS)
        data.build(context)
        heartbeat.allow_silence(SILENCE_SECONDS)
        watchdog.expect_slow_work()
        tuning.choose(context)  # on the run's own samples
        checkpoints.announce_batch(context)
        if fp8:
            fp8.check(context)
        summary = summarize(settings, ranks, tuning.summary(), data.summary())
        found = [*find_warnings(flags), *warnings]
        found += placement_warnings(settings.run.layout, ranks) + data.warnings
        found += data.repeat_warnings(flags.epochs) if schedule.trains else []
        found += tuning.warnings
        reading = describe_reading(settings, data.index_size)
        ranks.together(lambda: recorder.begin(summary, found, flags.typed(), reading))

    def with_the_model(context: CallbackContext) -> None:
        ranks.lift_timeouts()  # the engine has made further groups
        tuning.apply(context)
        checkpoints.load(context)
        progress.listen(context)
        if fp8:
            fp8.apply(context)

    def before_the_first_step(context: CallbackContext) -> None:
        tuning.capture_graphs(context)  # only now, after any hooks of the user's callbacks
        norms.forget_later_steps(context)

    def before_a_step(context: CallbackContext) -> None:
        watchdog.note_step(context.train_state.iteration + 1)
        stragglers.begin_step(context)
        progress.begin_step(context)
        norms.begin_step(context)
        if fp8:
            fp8.begin_step(context)

    def after_a_step(context: CallbackContext) -> None:
        graphs.end_step()
        checkpoints.count_update(context)
        progress.end_step(context)
        norms.end_step(context)

    manager = CallbackManager()
    manager.register("on_setup_start", before_the_model)
    manager.register("on_data_init_start", with_the_model)
    manager.register("on_train_start", before_the_first_step)
    manager.register("on_train_step_start", before_a_step)
    manager.register("on_train_step_end", after_a_step)
    manager.register("on_checkpoint_saved", lambda saved: recorder.saved(saved.durable_iteration))
    manager.add([Validation(forward, data, recorder, schedule), *callbacks])
    # These follow the user's callbacks, which may hook a layer, count as a rank's own work, and
    # must see a step before a rollback undoes it.
    manager.register("on_train_step_start", lambda _: graphs.begin_step())
    manager.register("on_train_step_end", stragglers.end_step)
    manager.register("on_train_step_end", divergence.judge)
    with contextlib.closing(graphs), _saves_finished(checkpoints.writer, watchdog, recorder):
        engine.train(data, manager, health.steps_to_skip)
    if checkpoints.unsaved_step is not None and not progress.is_paused:
        raise SharedError(
            f"training diverged: step {checkpoints.unsaved_step} gives NaN, and was not saved. "
            "Resume with a lower --lr, or go back with --ckpt-step and --iterations-to-skip"
        )
    return progress.outcome()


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
