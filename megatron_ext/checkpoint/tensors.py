"""Write and read shards in Megatron's `torch_dist` format."""

from __future__ import annotations

import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategy
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

from megatron_ext.checkpoint.checksums import DamageError, check_shard, hash_shard, read_index
from megatron_ext.checkpoint.coverage import require_coverage
from megatron_ext.checkpoint.folders import mark_suspect
from megatron_ext.checkpoint.lora import find_base, read_merged
from megatron_ext.checkpoint.manifest import way_back
from megatron_ext.checkpoint.stock import StockCheckpoint, is_stock
from megatron_ext.patches import checkpoint_path
from megatron_ext.util.errors import UsageError

CHECKING_THREADS = 4
UNFLATTENED = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def write_tensors(folder: Path, shards: list[ShardedTensor], group: Any = None) -> None:
    """Write this rank's shards into an empty folder. Collective.

    Rank 0 gathers the plans over `group`, which must hold all ranks. A gloo group keeps the plans
    off its GPU. No other group is used, so a thread may call this. Megatron's own `save` ends with
    a barrier of the default group.
    """
    checkpoint_path.apply()
    rank, writer = dist.get_rank(), _hashing_writer(folder)
    if all(shard.data.is_cpu for shard in shards):
        writer.per_thread_copy_ahead = 0  # or it would wait for the GPU's stream
    common = ShardedObject("common_state", {}, (1,), (0,), replica_id=rank)  # Megatron loads it
    state = _for_torch({**_as_state(shards), "common_state": common}, is_loading=False)
    try:
        dcp.save(state, storage_writer=writer, planner=LinearSavePlanner(), process_group=group)
    except CheckpointException as error:
        # torch's writer hides the system's error behind one of its own.
        free = shutil.disk_usage(folder).free / 1e9
        raise OSError(
            f"cannot write {folder}. Is the disk ({free:.1f} GB free) or a quota full? "
            + _first_cause(error)
        ) from None
    if rank == 0:
        save_config(CheckpointingConfig("torch_dist"), str(folder))


def read_tensors(folder: Path, shards: list[ShardedTensor], *, marks_damage: bool = False) -> None:
    """Fill this rank's shards in place, reading and checking nothing that they do not cover."""
    if is_stock(folder):
        stock = StockCheckpoint(folder)
        _read(folder, [stock.as_stored(shard) for shard in shards], marks_damage=False)
        stock.restore_gains(shards)
    elif base := find_base(folder):
        read_merged(folder, base, shards, partial(_read, marks_damage=marks_damage), read_tensors)
    else:
        _read(folder, shards, marks_damage)


def _read(folder: Path, shards: list[ShardedTensor], marks_damage: bool) -> None:
    planner = strategy.MCoreLoadPlanner(shapes_validation_sharded_tensors=shards, **UNFLATTENED)
    state, reader = _for_torch(_as_state(shards), is_loading=True), _CheckingReader(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(state, storage_reader=reader, planner=planner, no_dist=True)
    except CheckpointException as error:
        cause, _trace = error.failures[min(error.failures)]
        if not isinstance(cause, DamageError):
            message = f"cannot read {folder}: {_first_cause(error)}"
            raise UsageError(message + way_back(folder)) from None
        if marks_damage:
            mark_suspect(cause.path)
        raise UsageError(f"the checkpoint is damaged: {cause}{way_back(folder)}") from None


class LinearSavePlanner(strategy.MCoreSavePlanner):
    """Plans a save as Megatron does, but checks the plan in linear time.

    Megatron's check compares every pair of shards that are irregular on two axes, as partial rows
    are.
    """

    def __init__(self) -> None:
        super().__init__(**UNFLATTENED)

    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Any]:
        self.global_plan, self.metadata = create_default_global_save_plan(all_plans)
        require_coverage(self.metadata)
        return self.global_plan, self.metadata


def _hashing_writer(folder: Path) -> Any:
    """Build Megatron's writer, and make it add each shard's hash to its entry in the index."""
    writer = strategy._get_filesystem_writer(folder)
    write, finish = writer.write_data, writer.finish

    def write_and_hash(plan: Any, planner: Any) -> Any:
        written = write(plan, planner)
        places = [result.storage_data for result in written.wait()]
        with ThreadPoolExecutor(CHECKING_THREADS) as pool:
            digests = pool.map(partial(hash_shard, folder), places)
            for place, digest in zip(places, digests, strict=True):
                place.xxh3 = digest
        return written

    def finish_and_forget(metadata: Any, results: Any) -> None:
        """Write the index, and empty it: torch would send all of it to every rank."""
        finish(metadata, results)
        metadata.state_dict_metadata, metadata.storage_data, metadata.planner_data = {}, None, None

    writer.write_data, writer.finish = write_and_hash, finish_and_forget
    return writer


class _CheckingReader(dcp.FileSystemReader):
    """Reads as torch's reader does, while threads check each shard's hash."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return read_index(Path(self.path))

    def read_data(self, plan: Any, planner: Any) -> Any:
        by_file: dict[str, list[Any]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        indexes = dict.fromkeys(item.storage_index for items in by_file.values() for item in items)
        folder = Path(self.path)
        with ThreadPoolExecutor(CHECKING_THREADS) as pool:
            checks = [pool.submit(check_shard, folder, self.storage_data[each]) for each in indexes]
            for name, items in by_file.items():
                self._read_file(folder / name, replace(plan, items=items), planner)
            for check in checks:
                check.result()
        return super().read_data(replace(plan, items=[]), planner)  # a finished future

    def _read_file(self, path: Path, plan: Any, planner: Any) -> None:
        try:
            super().read_data(plan, planner)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # torch may meet the damage before the check does
            raise DamageError(path, f"cannot be read ({type(error).__name__})") from error


def _for_torch(state: dict[str, Any], is_loading: bool) -> dict[str, Any]:
    """Group shards by key, as torch wants them. Every replica loads, and only the first saves."""
    by_key, *_ = strategy._replace_state_dict_keys_with_sharded_keys(state, not is_loading)
    return strategy.mcore_to_pyt_state_dict(by_key, is_loading)


def _as_state(shards: list[ShardedTensor]) -> dict[str, ShardedTensor]:
    return {str(index): shard for index, shard in enumerate(shards)}


def _first_cause(error: CheckpointException) -> str:
    rank, (cause, _trace) = min(error.failures.items())
    return f"{str(cause)[:300]} (rank {rank})"
