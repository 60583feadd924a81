"""`--optimizer sgd` is SGD with momentum, as Megatron builds it."""

from __future__ import annotations

from collections.abc import Iterator

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.config.optimizers import SgdFacts
from megatron_ext.optimizers.base import OptimizerKind


class SGD(SgdFacts, OptimizerKind):
    name = built_as = SgdFacts.name

    def state(self) -> Iterator[ShardedTensor]:
        return self.elementwise_state("momentum_buffer")

    def set_update_count(self, count: int) -> None:
        """Do nothing, since SGD does not depend on the count."""
