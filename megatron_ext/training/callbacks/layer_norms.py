"""Logging each layer's gradient, weight and activation norms at an interval."""

from __future__ import annotations

from collections.abc import Callable

from megatron.training.callbacks import CallbackContext

from megatron_ext.checkpoint import folders
from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.training.callbacks.layer_meter import LayerMeter, whole_norms
from megatron_ext.training.health.state import Health
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.util import layer_log
from megatron_ext.util.errors import UsageError

CLIP_EPSILON = 1e-6  # both engines add it to the norm before they clip


class LayerNorms:
    """Chooses the steps to measure, and keeps `layers.jsonl`. Other steps run as without it."""

    def __init__(
        self,
        settings: Settings,
        state: Callable[[], TrainingState],
        health: Health,
        recorder: Recorder,
        ranks: Ranks,
    ) -> None:
        self._folder = settings.folder.path
        self._state, self._health, self._recorder, self._ranks = state, health, recorder, ranks
        self._clip, self._interval = settings.flags.clip_grad, settings.flags.log_layers_interval
        if self._interval is None:
            self._interval = 100 if settings.schedule.last_step > 2000 else 10
        self._meter: LayerMeter | None = None
        self._steps_done = settings.schedule.first_step

    def forget_later_steps(self, context: CallbackContext) -> None:
        self._ranks.first(lambda: self._go_back(self._steps_done))

    def begin_step(self, context: CallbackContext) -> None:
        done = context.train_state.iteration
        if done < self._steps_done:  # a rollback
            self._ranks.first(lambda: self._go_back(done))
        if self._is_due(done + 1):
            self._meter = LayerMeter(context.model, self._state())

    def end_step(self, context: CallbackContext) -> None:
        self._steps_done = context.train_state.iteration + 1
        if self._meter is None:
            return
        squares, self._meter = self._ranks.gather(self._meter.finish()), None
        if self._ranks.rank == 0:
            norms = whole_norms(squares, self._clipped_by(float(context.grad_norm or 0)))
            layer_log.append_norms(self._folder, self._steps_done, norms)

    def _is_due(self, step: int) -> bool:
        if not self._interval or step in self._health.steps_to_skip:
            return False
        spike = self._health.judge.spike
        in_spike = spike is not None and not spike.has_diverged
        return in_spike or step % self._interval == 0 or step == 1

    def _clipped_by(self, grad_norm: float) -> float:
        return max(1.0, (grad_norm + CLIP_EPSILON) / self._clip) if self._clip else 1.0

    def _go_back(self, step: int) -> None:
        """Cut the file back to `step`, or set a damaged one aside: no training depends on it."""
        try:
            layer_log.go_back(self._folder, step)
        except UsageError as error:
            path = self._folder / layer_log.FILE
            aside = path.rename(folders.aside_name(path.parent, path.stem, path.suffix))
            self._recorder.say(f"warning: {error}. It was moved to {aside}, and a new one begins")
