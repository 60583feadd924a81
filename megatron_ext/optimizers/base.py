"""An optimizer joins the trainer as a subclass of `OptimizerKind`, in a file of this folder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.checkpoint.manifest import TrainingRecord
from megatron_ext.checkpoint.shards import MasterShard
from megatron_ext.config.flags import Flags
from megatron_ext.config.optimizers import OptimizerFacts
from megatron_ext.util.registry import members


class OptimizerKind(OptimizerFacts, ABC):
    """A kind is one value of `--optimizer`. It wraps what steps this rank's `masters`."""

    built_as: ClassVar[str] = "adam"  # what Megatron builds, before `replace` gets it
    process_groups: ClassVar[Sequence[str]] = ()  # that it alone uses, by Megatron's `group_desc`
    all_to_all_groups: ClassVar[Sequence[str]] = ()  # those of them that connect each pair

    def __init__(
        self, optimizer: Any, masters: Sequence[MasterShard], flags: Mapping[str, Any]
    ) -> None:
        self.masters, self.flags = masters, flags
        self.optimizer = self.replace(optimizer)

    @staticmethod
    def missing_state(flags: Mapping[str, Any], stored: Mapping[str, str]) -> str | None:
        """Name the flag, if any, that needs state which a run with the `stored` settings lacks."""
        return None

    def replace(self, optimizer: Any) -> Any:
        """Return the optimizer to step in place of Megatron's, on the same `param_groups`."""
        return optimizer

    @abstractmethod
    def state(self) -> Iterator[ShardedTensor]:
        """Yield views of this rank's state, each at its place in the whole model's.

        Saving reads them and loading fills them, so state that the first step would create is
        created here.
        """

    @abstractmethod
    def set_update_count(self, count: int) -> None:
        """Tell the optimizer how many updates it has made."""

    def elementwise_state(self, *names: str) -> Iterator[ShardedTensor]:
        """Yield the `state` that has a value for each weight, under these names."""
        for shard in self.masters:
            state = self.optimizer.state[shard.master]
            for name in names:
                if state.get(name) is None:
                    state[name] = torch.zeros_like(shard.master)
                yield from shard.cut(state[name], prefix=f"optimizer.state.{name}.")


def optimizer_kinds() -> dict[str, type[OptimizerKind]]:
    return members(OptimizerKind)


def missing_state(flags: Flags, stored: TrainingRecord) -> str | None:
    """Name the flag, if any, that needs optimizer state which a checkpoint lacks."""
    if stored.optimizer != flags.optimizer:
        return f"--optimizer {flags.optimizer}"
    return optimizer_kinds()[flags.optimizer].missing_state(flags.values, stored.settings)
