"""Writing a checkpoint and pruning the old ones, at once or while training goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica

from megatron_ext.checkpoint import folders
from megatron_ext.checkpoint.lora import write_lora
from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.origin import write_origin
from megatron_ext.checkpoint.tensors import write_tensors
from megatron_ext.models.build import default_device
from megatron_ext.training.processes.ranks import Ranks, SharedError, device_maximum
from megatron_ext.training.processes.stacks import SAVE_THREAD
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.settings import Saving
from megatron_ext.util.files import flush_to_disk, staged, staging_path


class Save(NamedTuple):
    """Everything that one save needs. Training changes none of it but the shards."""

    manifest: Manifest
    shards: list[ShardedTensor]
    trusted_step: int  # the newest checkpoint up to this step is never pruned
    is_final: bool  # no step will follow that could show a later one to be healthy
    on_saved: Callable[[], None]
    frozen: Sequence[ShardedTensor] = ()  # further shards, which are on the host and never change


class CheckpointWriter:
    """Writes each checkpoint before `save` returns. All of its methods are collective."""

    def __init__(self, saving: Saving, folder: RunFolder, tokenizer: Any, ranks: Ranks) -> None:
        self._saving, self._folder, self._tokenizer, self._ranks = saving, folder, tokenizer, ranks

    def save(self, save: Save) -> None:
        self._write(save, self._ranks)
        save.on_saved()

    def poll(self) -> None:
        """Report a save that has ended since the last step."""

    def wait(self) -> None:
        """Wait until no save is under way."""

    def _write(self, save: Save, ranks: Ranks) -> None:
        root, step = self._folder.checkpoints, save.manifest.step
        staging = staging_path(folders.step_folder(root, step))
        try:
            ranks.first(staging.mkdir)
            ranks.together(
                lambda: write_tensors(staging, [*save.shards, *save.frozen], ranks._group)
            )
            ranks.first(lambda: self._commit(save.manifest))
        except SharedError as error:
            ranks.first(lambda: folders.remove_staging(root))
            raise SharedError(
                f"saving step {step} failed, and earlier checkpoints are untouched: {error}"
            ) from None
        if self._saving.keep:
            ranks.first(lambda: self._prune(save))

    def _commit(self, manifest: Manifest) -> None:
        flush_to_disk(self._folder.metrics)
        with staged(folders.step_folder(self._folder.checkpoints, manifest.step)) as staging:
            if self._tokenizer:
                self._tokenizer.save(staging)
            write_origin(staging, self._saving.imported)
            write_lora(staging, self._saving.base)
            write_manifest(staging, manifest)
        folders.mark_latest(self._folder.checkpoints, manifest.step)

    def _prune(self, save: Save) -> None:
        root, saving = self._folder.checkpoints, self._saving
        assert saving.keep
        best, _ = folders.best_checkpoint(root, self._folder.metrics)
        spared = {folders.healthy_step(root, save.trusted_step), best}
        if not save.is_final:  # frequent saves would delete each checkpoint before it is judged
            spared.add(min(step for step in folders.saved_steps(root) if step > save.trusted_step))
        course = save.manifest.training and save.manifest.training.course
        assert course
        folders.prune(root, saving.keep, lambda step: step in spared or course.is_milestone(step))


class BackgroundWriter(CheckpointWriter):
    """Copies the shards to host memory, and leaves the rest of a save to a thread.

    The thread has a gloo group of its own, so its collectives never meet those of a step. One
    save runs at a time, and each reuses the host buffers of the one before.
    """

    def __init__(self, saving: Saving, folder: RunFolder, tokenizer: Any, ranks: Ranks) -> None:
        super().__init__(saving, folder, tokenizer, ranks)
        self._thread_ranks, self._copy = ranks.with_own_group(), HostCopy()
        self._thread = ThreadPoolExecutor(1, SAVE_THREAD)
        if ranks.on_gpu:  # a new thread's current GPU is the first, and must not get a context
            self._thread.submit(torch.cuda.set_device, torch.cuda.current_device())
        self._under_way: tuple[Future[None], Callable[[], None]] | None = None

    def save(self, save: Save) -> None:
        self.wait()
        save = save._replace(shards=self._copy.of(save.shards))
        self._under_way = self._thread.submit(self._write, save, self._thread_ranks), save.on_saved

    def poll(self) -> None:
        if self._under_way is None:
            return
        future, _ = self._under_way
        if future.done() and not isinstance(future.exception(), SharedError | None):
            self.wait()  # this rank alone knows of the error, and the others' threads wait for it
        (is_running,) = device_maximum([not future.done()], default_device())
        if not is_running:
            self.wait()

    def wait(self) -> None:
        if self._under_way is not None:
            (future, on_saved), self._under_way = self._under_way, None
            future.result()
            on_saved()


class HostCopy:
    """Keeps a copy of the shards that this rank writes in host memory."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def of(self, shards: list[ShardedTensor]) -> list[ShardedTensor]:
        """Copy the shards, whose shapes are the same at every call, and return the copies."""
        written = [shard for shard in shards if is_main_replica(shard.replica_id)]
        # Not pinned: torch would round each buffer up to a power of two, and the copy is brief.
        self._buffers = self._buffers or [
            torch.empty(shard.data.shape, dtype=shard.data.dtype, device="cpu") for shard in written
        ]
        pairs = zip(written, self._buffers, strict=True)
        return [replace(shard, data=buffer.copy_(shard.data)) for shard, buffer in pairs]
