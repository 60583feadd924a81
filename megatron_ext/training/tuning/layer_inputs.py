"""Inputs of the sizes that one rank's layers will see, for the checks and timings at start-up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron_ext.config.run import Run
from megatron_ext.models.architecture import model_class
from megatron_ext.ops.kernels import Workload

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def seeded(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


@dataclass(frozen=True)
class LayerInputs:
    """One rank's share of a run's micro-batch, from which seeded values are drawn."""

    run: Run
    device: torch.device
    runs_without_gradients: bool = False  # in validation or under recomputation

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.run.dtype]

    @property
    def rows(self) -> int:
        return self.run.layout.micro_batch_size

    @property
    def own_length(self) -> int:
        """A row's positions on this rank. Under context parallelism only attention sees all."""
        return self.run.positions // self.run.layout.cp

    @property
    def heads(self) -> int:
        return self.run.shape.num_attention_heads // self.run.layout.tp

    @property
    def groups(self) -> int:
        return self.run.shape.num_query_groups // self.run.layout.tp

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.groups) * self.run.shape.kv_channels

    @property
    def any_length(self) -> bool:
        """Whether the layers get the rows as one stream, whose length differs between batches."""
        return model_class(self.run.shape).any_length

    @property
    def workload(self) -> Workload:
        return Workload(
            self.device,
            self.dtype,
            head_dim=self.run.shape.kv_channels,
            dropout=self.run.attention_dropout > 0,
            queries=self.run.positions,
            bias=self.run.shape.has_relative_bias,
            any_length=self.any_length,
        )

    def hidden(self, mean: float = 0) -> Tensor:
        """Draw hidden states as they pass between layers."""
        shards = self.run.layout.tp if self.run.layout.sequence_parallel else 1
        length = self.own_length // shards
        return self.random(self.run.shape.hidden_size, length, self.rows, mean=mean)

    @cached_property
    def _generator(self) -> torch.Generator:
        return seeded(self.device, 0)

    def random(self, width: int, *leading: int, mean: float = 0, spread: float = 1) -> Tensor:
        """Draw seeded normal values that want a gradient, by default `[s / CP, b, width]`."""
        size = (*(leading or (self.own_length, self.rows)), width)
        values = torch.randn(size, generator=self._generator, device=self.device, dtype=self.dtype)
        return values.mul_(spread).add_(mean).requires_grad_()
