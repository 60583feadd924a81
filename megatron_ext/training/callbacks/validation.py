"""Recording the validation loss: of the whole blend, and then of each of its corpora."""

from __future__ import annotations

from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.training.callbacks.data import Datasets
from megatron_ext.training.callbacks.progress import plot
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Schedule
from megatron_ext.training.step import ForwardStep, Totals


class Validation(Callback):
    """Records the validation loss of the blend and of each corpus.

    Megatron runs one long validation, which is cut here every `eval_iters` steps. Its own
    `--multiple-validation-sets` would read the whole of each set every time.
    """

    def __init__(
        self, forward: ForwardStep, data: Datasets, recorder: Recorder, schedule: Schedule
    ) -> None:
        self._schedule = schedule
        self._forward, self._data, self._recorder = forward, data, recorder

    def on_data_init_start(self, context: CallbackContext) -> None:
        self._state = context.train_state

    def on_eval_start(self, context: CallbackContext) -> None:
        self._steps = 0
        self._totals: list[Totals] = []
        self.on_test_start(context)

    def on_test_start(self, context: CallbackContext) -> None:
        consumed = self._state.consumed_train_samples
        self._forward.reads_causally = self._schedule.course.is_causal_after(consumed)

    def on_eval_step_end(self, context: CallbackContext) -> None:
        self._steps += 1
        if self._steps % self._data.eval_iters == 0:
            self._totals.append(self._forward.collect())

    def on_eval_end(self, context: CallbackContext) -> None:
        blend, *corpora = self._totals
        named = zip(self._data.validation_sets, corpora, strict=True)
        self._record("valid_loss", blend, {f"valid_loss/corpus/{n}": t.loss for n, t in named})

    def on_test_end(self, context: CallbackContext) -> None:
        self._record("test_loss", self._forward.collect(), {})

    def _record(self, name: str, totals: Totals, corpora: dict[str, float]) -> None:
        self._forward.reads_causally = False
        losses = {name: totals.loss} | totals.parts(name) | corpora
        self._recorder.evaluated(self._state.iteration, name, losses)
        plot(self._state.iteration, losses)
