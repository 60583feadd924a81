"""Filling the model at start-up, and saving it when Megatron's loop says so."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.utils import get_model_config
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.checkpoint.folders import mark_latest, step_folder
from megatron_ext.checkpoint.manifest import Lineage, Manifest, TrainingRecord, write_manifest
from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.checkpoint.tensors import read_tensors, write_tensors
from megatron_ext.models.initialize import initialize
from megatron_ext.patches import checkpoint_hook
from megatron_ext.training.ranks import SharedError
from megatron_ext.training.record import Recorder
from megatron_ext.training.settings import Run
from megatron_ext.util.files import drafted


class Checkpoints(Callback):
    def __init__(
        self, run: Run, recorder: Recorder, find_state: Callable[[CallbackContext], TrainingState]
    ) -> None:
        self._find_state = find_state
        self._run, self._recorder = run, recorder
        self._updates = 0  # steps that changed the weights
        self._tokenizer = run.source.tokenizer()  # read now: pruning may delete its folder

    def on_data_init_start(self, context: CallbackContext) -> None:
        run, start = self._run, self._run.start
        self._context = context
        self._state = state = self._find_state(context)
        stored = start.training if start else {}
        takes_optimizer = stored and context.optimizer is not None and not run.flags.no_load_optim
        if start is None:
            initialize(state.weights(), get_model_config(context.model[0]), run.flags.seed)
        else:
            shards = state.weights() + (state.moments() if takes_optimizer else [])
            run.ranks.together(lambda: read_tensors(start.folder, shards))
        state.publish_weights()
        if takes_optimizer:
            self._updates = stored["updates"]
            state.set_loss_scaler(stored["loss_scaler"])
        state.set_update_count(self._updates)
        if stored:
            progress = context.train_state
            progress.iteration = progress.resume_iteration = run.first_step
            progress.consumed_train_samples = stored["consumed_samples"]
            update_num_microbatches(stored["consumed_samples"])
            if context.scheduler is not None:
                context.scheduler.step(stored["scheduled_samples"])
        checkpoint_hook.apply(self.save)

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._updates += not context.skipped_iter

    def save(self, step: int) -> None:
        run, draft = self._run, self._run.folder.draft(step)
        shards = self._state.weights() + ([] if run.flags.no_save_optim else self._state.moments())
        try:
            run.ranks.first(draft.mkdir)
            run.ranks.together(lambda: write_tensors(draft, shards))
            run.ranks.first(lambda: self._commit(step))
        except SharedError as error:
            run.ranks.first(run.folder.remove_drafts)
            raise SharedError(
                f"saving step {step} failed, and earlier checkpoints are untouched: {error}"
            ) from None
        retain = run.flags.save_retain_interval
        if keep := run.flags.keep_checkpoints or (retain and 1):
            run.ranks.first(lambda: run.folder.prune(keep, retain))
        self._recorder.saved(step)

    def _commit(self, step: int) -> None:
        run, draft = self._run, self._run.folder.draft(step)
        self._recorder.flush()
        if self._tokenizer:
            self._tokenizer.save(draft)
        manifest = Manifest(
            run.shape, run.objective, run.source.eod_id, step, TrainingRecord(**self._training())
        )
        with drafted(step_folder(run.folder.checkpoints, step)):
            write_manifest(draft, manifest)
        mark_latest(run.folder.checkpoints, step)

    def _corpus_path(self) -> str | None:
        """For `sagpt eval`. One inside the run folder is relative, and so moves with it."""
        run = self._run
        if "data_path" not in run.source.flags:
            return None
        corpus = Path(run.flags.data_path[0]).parent.resolve()
        if corpus.is_relative_to(run.folder.path.resolve()):
            return os.path.relpath(corpus, run.folder.checkpoints.resolve())
        return str(corpus)

    def _training(self) -> dict[str, Any]:
        run, flags = self._run, self._run.flags
        return {
            "preset": flags.preset,
            "data_order": run.data_order,
            "corpus": self._corpus_path(),
            "global_batch_size": flags.global_batch_size,
            "consumed_samples": self._context.train_state.consumed_train_samples,
            "scheduled_samples": self._context.scheduler.num_steps,
            "optimizer": None if flags.no_save_optim else flags.optimizer,
            "choices": {
                "made_for": run.made_for,
                "micro_batch_size": run.layout.micro_batch_size,
                "kernel": run.kernel,
            },
            "updates": self._updates,
            "loss_scaler": self._state.loss_scaler(),
            "lineage": run.start.lineage if run.start else Lineage(),
        }
