"""Filling the model at start-up, and saving it when Megatron's loop says so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.utils import get_model_config
from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.checkpoint import folders
from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.checkpoint.positions import read_repeating_positions
from megatron_ext.checkpoint.tensors import read_tensors, write_tensors
from megatron_ext.checkpoint.vocabulary import read_with_added_rows
from megatron_ext.models.initialize import initialize
from megatron_ext.patches import checkpoint_hook
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.settings import Saving
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.files import draft_name, drafted, flush_to_disk


class Checkpoints(Callback):
    """Initializes or loads the model and the optimizer, and writes the checkpoints."""

    def __init__(
        self,
        saving: Saving,
        folder: RunFolder,
        start: StartingPoint | None,
        tokenizer: Any,
        ranks: Ranks,
        find_state: Callable[[CallbackContext], TrainingState],
        choices: Callable[[], dict[str, Any]],
        mixture: Callable[[int], dict[str, Any]],
    ) -> None:
        assert saving.manifest.training
        self._saving, self._training, self._folder = saving, saving.manifest.training, folder
        self._start, self._tokenizer, self._ranks = start, tokenizer, ranks
        self._find_state, self._choices, self._mixture = find_state, choices, mixture
        self._updates = self._training.updates  # steps that changed the weights

    def on_setup_start(self, context: CallbackContext) -> None:
        """Tell Megatron the current batch size, which the layout must be able to split."""
        update_num_microbatches(self._training.consumed_samples)

    def on_data_init_start(self, context: CallbackContext) -> None:
        self._context, self._state = context, self._find_state(context)
        state, start, stored = self._state, self._start, self._training
        shards = state.weights()
        if start is None:
            initialize(shards, get_model_config(context.model[0]), stored.data_order["seed"])
        else:
            shards += state.optimizer.state() if self._saving.loads_optimizer else ()
            is_own = start.folder.parent.resolve() == self._folder.checkpoints.resolve()
            read: Any = partial(read_tensors, start.folder, marks_damage=is_own)
            if added := start.added_rows:
                read = lambda shards: read_with_added_rows(start.folder, shards, added)  # noqa: E731
            length = start.manifest.shape.max_position_embeddings
            self._ranks.together(lambda: read_repeating_positions(read, shards, length))
        state.publish_weights()
        state.set_loss_scaler(stored.loss_scaler)
        if state.optimizer is not None:
            state.optimizer.set_update_count(self._updates)
        if start and start.resumes:
            progress = context.train_state
            progress.iteration = progress.resume_iteration = start.step
            progress.consumed_train_samples = stored.consumed_samples
            if context.scheduler is not None:
                context.scheduler.step(stored.scheduled_samples)
        checkpoint_hook.apply(self.save)  # from here on, each of Megatron's saves calls ours

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._updates += not context.skipped_iter

    def set_loss_scale(self, scale: float) -> None:
        """Set the scale of the engine's loss scaler, and leave its counters as they are."""
        self._state.set_loss_scaler({"scale": scale})

    def save(self, step: int) -> None:
        """Write a checkpoint, then prune the old ones. Collective."""
        root, ranks, saving = self._folder.checkpoints, self._ranks, self._saving
        draft = draft_name(folders.step_folder(root, step))
        shards = self._state.weights()
        shards += self._state.optimizer.state() if self._training.optimizer else ()
        try:
            ranks.first(draft.mkdir)
            ranks.together(lambda: write_tensors(draft, shards, ranks._group))
            ranks.first(lambda: self._commit(step))
        except SharedError as error:
            ranks.first(lambda: folders.remove_drafts(root))
            raise SharedError(
                f"saving step {step} failed, and earlier checkpoints are untouched: {error}"
            ) from None
        if keep := saving.keep:
            ranks.first(lambda: folders.prune(root, keep, saving.milestone_interval))

    def _commit(self, step: int) -> None:
        flush_to_disk(self._folder.metrics)
        with drafted(folders.step_folder(self._folder.checkpoints, step)) as draft:
            if self._tokenizer:
                self._tokenizer.save(draft)
            write_manifest(draft, self._manifest(step))
        folders.mark_latest(self._folder.checkpoints, step)

    def _manifest(self, step: int) -> Manifest:
        consumed = self._context.train_state.consumed_train_samples
        training = replace(
            self._training,
            consumed_samples=consumed,
            scheduled_samples=self._context.scheduler.num_steps,
            updates=self._updates,
            loss_scaler=self._state.loss_scaler(),
            choices=self._choices(),
            mixture=self._mixture(consumed),
        )
        return replace(self._saving.manifest, step=step, training=training)
