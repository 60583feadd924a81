"""Writing and reading shards in Megatron's `torch_dist` format."""

from __future__ import annotations

import pickle
import shutil
import warnings
from pathlib import Path

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch.distributed.checkpoint import CheckpointException

from megatron_ext.patches import checkpoint_path
from megatron_ext.util.errors import UsageError


def write_tensors(folder: Path, shards: list[ShardedTensor]) -> None:
    """Write this rank's shards into an empty folder. Collective."""
    checkpoint_path.apply()
    try:
        dist_checkpointing.save(_as_state(shards), str(folder), validate_access_integrity=False)
    except CheckpointException as error:
        # torch's writer hides the system's error behind one of its own.
        free = shutil.disk_usage(folder).free / 1e9
        raise OSError(
            f"cannot write {folder}. Is the disk ({free:.1f} GB free) or a quota full? "
            + _first_cause(error)
        ) from None


def read_tensors(folder: Path, shards: list[ShardedTensor]) -> None:
    """Fill this rank's shards in place, reading nothing that they do not cover."""
    try:
        with warnings.catch_warnings():  # both are about how Megatron calls torch
            warnings.filterwarnings("ignore", "The argument order|torch.distributed is disabled")
            TorchDistLoadShardedStrategy().load(_as_state(shards), folder)
    except CheckpointException as error:
        raise UsageError(f"cannot read {folder}: {_first_cause(error)}") from None
    except (CheckpointingException, pickle.UnpicklingError) as error:
        raise UsageError(f"cannot read {folder}: {error}") from None


def _as_state(shards: list[ShardedTensor]) -> dict[str, ShardedTensor]:
    return {str(index): shard for index, shard in enumerate(shards)}


def _first_cause(error: CheckpointException) -> str:
    rank, (cause, _trace) = min(error.failures.items())
    return f"{str(cause)[:300]} (rank {rank})"
