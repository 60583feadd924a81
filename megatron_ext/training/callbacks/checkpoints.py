"""Filling the model at start-up or in a rollback, and saving it when Megatron's loop says so."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.utils import get_model_config
from megatron.training.callbacks import CallbackContext
from more_itertools import partition

from megatron_ext.checkpoint import folders
from megatron_ext.checkpoint.manifest import Manifest, TrainingRecord, open_checkpoint
from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.checkpoint.positions import read_repeating_positions
from megatron_ext.checkpoint.tensors import read_tensors
from megatron_ext.checkpoint.vocabulary import read_with_added_rows
from megatron_ext.models.drafter import is_drafter
from megatron_ext.models.initialize import initialize
from megatron_ext.patches import checkpoint_hook, rewinding
from megatron_ext.training.callbacks.data import Datasets
from megatron_ext.training.health.state import Health
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.resolving.course import steer
from megatron_ext.training.resolving.drafting import keeps_drafter
from megatron_ext.training.resolving.migration import migrated
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.training.saving import BackgroundWriter, CheckpointWriter, Save


class Checkpoints:
    """Initializes or loads the model and the optimizer, and hands them to the writer."""

    def __init__(
        self,
        settings: Settings,
        data: Datasets,
        health: Health,
        ranks: Ranks,
        find_state: Callable[[CallbackContext], TrainingState],
        choices: Callable[[], dict[str, Any]],
        say: Callable[[str], None],
    ) -> None:
        saving, folder = settings.saving, settings.folder
        assert saving.manifest.training
        self._saving, self._training, self._root = (
            saving,
            saving.manifest.training,
            folder.checkpoints,
        )
        self._start, self._schedule, self._flags = settings.start, settings.schedule, settings.flags
        self._data, self._health, self._ranks = data, health, ranks
        self._find_state, self._choices, self._say = find_state, choices, say
        writer = BackgroundWriter if saving.in_background else CheckpointWriter
        tokenizer = settings.source.tokenizer()  # read now: pruning may delete its folder
        self.writer = writer(saving, folder, tokenizer, ranks)
        self.fp8: Any = None  # its scales are stored too
        self.unsaved_step: int | None = None  # if the latest save was refused

    def announce_batch(self, context: CallbackContext) -> None:
        """Tell Megatron the current batch size, which the layout must be able to split."""
        update_num_microbatches(self._training.consumed_samples)

    def load(self, context: CallbackContext) -> None:
        self._context, self.state = context, self._find_state(context)
        self._new_scaler = self.state.loss_scaler()
        if start := self._start:  # once, since no rollback has anything to undo in them
            read, saves = partial(self._read, start), self._schedule.trains
            if base := self._saving.base:
                read, saves = partial(read_tensors, base.folder), False
            self._ranks.together(lambda: self.state.frozen.load(read, saves))
        self._load(self._start, self._training, self._saving.loads_optimizer)
        if self._start and self._start.resumes:
            progress = context.train_state
            progress.iteration = progress.resume_iteration = self._start.step
            progress.consumed_train_samples = self._training.consumed_samples
        checkpoint_hook.apply(self.save)  # from here on, each of Megatron's saves calls ours
        if self._schedule.on_divergence == "rollback":
            self._rewind = rewinding.apply(self._data.splits[0])

    def count_update(self, context: CallbackContext) -> None:
        self._updates += not context.skipped_iter
        self.writer.poll()

    def set_loss_scale(self, scale: float) -> None:
        """Set the scale of the engine's loss scaler, and leave its counters as they are."""
        self.state.set_loss_scaler({"scale": scale})

    def go_back(self, step: int) -> TrainingRecord:
        """Put the run back at a checkpoint, or at this job's start. Collective."""
        start, stored, loads_optimizer = self._start, self._training, self._saving.loads_optimizer
        if not self._schedule.is_start(step):
            folder = folders.step_folder(self._root, step)
            manifest = self._ranks.first(lambda: migrated(*open_checkpoint(folder), self._flags))
            start = StartingPoint(folder, manifest, resumes=True, lineage=stored.lineage)
            assert start.training
            stored, loads_optimizer = start.training, True
        self.state.clear()
        self._load(start, stored, loads_optimizer)
        self._rewind(step, stored.consumed_samples, self._schedule.last_step)
        return stored

    def _load(
        self, start: StartingPoint | None, stored: TrainingRecord, loads_optimizer: bool
    ) -> None:
        state, context = self.state, self._context
        is_new = partial(self._is_new, start)
        shards, new = map(list, partition(is_new, state.weights()))
        initialize(new, get_model_config(context.model[0]), stored.data_order["seed"])
        if start:
            shards += state.optimizer.state() if loads_optimizer else ()
            self._ranks.together(lambda: self._read(start, shards))
        state.publish_weights()
        state.set_loss_scaler(self._new_scaler | stored.loss_scaler)
        if self.fp8:
            self.fp8.restore(stored.fp8_maxima)
        self._updates = stored.updates  # steps that changed the weights
        if state.optimizer is not None:
            state.optimizer.set_update_count(stored.updates)
        if context.scheduler is not None:
            steer(context.scheduler, self._schedule.course, stored.scheduled_samples)

    def _is_new(self, start: StartingPoint | None, shard: ShardedTensor) -> bool:
        """Tell whether the starting weights lack this shard."""
        if start is None or (".lora." in shard.key and not start.resumes):
            return True
        is_kept = keeps_drafter(start.manifest.shape, self._saving.manifest.shape)
        return is_drafter(shard.key) and not is_kept

    def _read(self, start: StartingPoint, shards: list[ShardedTensor]) -> None:
        """Fill the shards from the checkpoint, whose model may have fewer tokens or positions."""
        is_own = start.folder.parent.resolve() == self._root.resolve()
        read: Any = partial(read_tensors, start.folder, marks_damage=is_own)
        if start.added_rows:
            read = partial(read_with_added_rows, start.folder, added_rows=start.added_rows)
        read_repeating_positions(read, shards, start.manifest.shape.max_position_embeddings)

    def save(self, step: int, on_saved: Callable[[], None]) -> None:
        """Write a checkpoint, unless the model gives NaN. Collective."""
        (is_broken,) = self._ranks.maximum([not self.state.weights_are_finite()])
        if is_broken or not math.isfinite(self._health.loss):
            self.unsaved_step = step
            self._say(f"step {step}  not saved: the loss or the weights are not finite")
            return
        self.unsaved_step = None
        shards = self.state.weights()
        shards += self.state.optimizer.state() if self._training.optimizer else ()
        trusted_step, is_final = self._health.judge.trusted_step, step >= self._schedule.last_step
        manifest, frozen = self._manifest(step), self.state.frozen.exact
        self.writer.save(Save(manifest, shards, trusted_step, is_final, on_saved, frozen))

    def _manifest(self, step: int) -> Manifest:
        consumed = self._context.train_state.consumed_train_samples
        training = replace(
            self._training,
            consumed_samples=consumed,
            scheduled_samples=self._context.scheduler.num_steps,
            updates=self._updates,
            loss_scaler=self.state.loss_scaler(),
            fp8_maxima=self.fp8.record() if self.fp8 else [],
            choices=self._choices(),
            mixture=self._data.progress(consumed),
            health=self._health.record(),
            course=self._schedule.course,
        )
        objective = self._saving.manifest.objective
        if self._start and (shape := self._saving.manifest.shape).draft_adapter_rank:
            frozen: Any = self._start.manifest.objective  # which goes on reading prompts its way
            objective = replace(frozen, draft_tokens=shape.draft_tokens)
        elif self._schedule.course.is_causal_after(consumed):
            objective = objective.causal() or objective
        return replace(self._saving.manifest, objective=objective, step=step, training=training)
