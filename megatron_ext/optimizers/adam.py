"""`--optimizer adam` is torch's AdamW, or Apex's where that is installed."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.config.optimizers import AdamFacts
from megatron_ext.optimizers.base import OptimizerKind


class Adam(AdamFacts, OptimizerKind):
    name = AdamFacts.name

    def state(self) -> Iterator[ShardedTensor]:
        yield from self.elementwise_state("exp_avg", "exp_avg_sq")
        if isinstance(self.optimizer, torch.optim.Adam):
            for shard in self.masters:
                self.optimizer.state[shard.master].setdefault("step", self._counter(0))

    def set_update_count(self, count: int) -> None:
        """Set the bias correction's count. torch counts by parameter, and Apex by group."""
        if isinstance(self.optimizer, torch.optim.Adam):
            for state in filter(None, self.optimizer.state.values()):
                state["step"] = self._counter(count)
        else:
            for group in self.optimizer.param_groups:
                group["step"] = count

    def _counter(self, count: int) -> torch.Tensor:
        on_device = self.optimizer.defaults["fused"] or self.optimizer.defaults["capturable"]
        device = self.masters[0].master.device if on_device else "cpu"
        return torch.tensor(float(count), device=device)
