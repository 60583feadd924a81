"""Adafactor keeps second moments for each row and column of a matrix, and not for each weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.config.optimizers import AdafactorFacts
from megatron_ext.optimizers.adafactor_update import AdafactorOptions, ShardedAdafactor
from megatron_ext.optimizers.base import OptimizerKind


class Adafactor(AdafactorFacts, OptimizerKind):
    name = AdafactorFacts.name
    process_groups = ("TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP",)

    @staticmethod
    def missing_state(flags: Mapping[str, Any], stored: Mapping[str, str]) -> str | None:
        is_new = flags["adafactor_beta1"] and "adafactor_beta1" not in stored
        return "--adafactor-beta1" if is_new else None

    def replace(self, optimizer: Any) -> ShardedAdafactor:
        names = [field.name for field in dataclasses.fields(AdafactorOptions)]
        options = AdafactorOptions(*(self.flags[f"adafactor_{name}"] for name in names))
        return ShardedAdafactor(optimizer.param_groups, self.masters, options)

    def state(self) -> Iterator[ShardedTensor]:
        optimizer = self.optimizer
        yield from optimizer.whole.shards(optimizer.second_moments, "optimizer.state.exp_avg_sq")
        if optimizer.options.beta1:
            yield from self.elementwise_state("exp_avg")

    def set_update_count(self, count: int) -> None:
        """Set the count that the decay of the second moments depends on."""
        self.optimizer.updates = count
