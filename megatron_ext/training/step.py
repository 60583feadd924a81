"""One micro-batch forward, and the sums that turn micro-batches into a mean over the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.num_microbatches_calculator import get_current_global_batch_size

from megatron_ext.config.shape import Shape
from megatron_ext.data.inspect import check_ids
from megatron_ext.masks import Batch, with_causal_prefix
from megatron_ext.models.architecture import model_class
from megatron_ext.models.context_parallel import context_shard, own_positions
from megatron_ext.objectives.base import Objective
from megatron_ext.ops.plan import send


class Totals(NamedTuple):
    """A step's loss and token counts, summed over all ranks."""

    loss_sum: float
    positions: int
    targets: int
    flops: float
    weight: float  # of the targets: their number, unless the objective weights them
    groups: dict[str, float]  # the mean loss of each of the objective's groups that had a sample

    @property
    def loss(self) -> float:
        return self.loss_sum / (self.weight or 1)

    def parts(self, name: str) -> dict[str, float]:
        """Return the groups' losses, as the metrics name them."""
        return {f"{name}/{group}": loss for group, loss in self.groups.items()}


class ForwardStep:
    """Megatron's `forward_step_func`, which also sums the losses and counts of a step.

    The count of targets is known only once a step is over, but fp16 gradients of a summed loss
    would overflow before that. So each loss is divided by the step's number of positions, and the
    gradients are corrected afterwards.
    """

    def __init__(
        self,
        seq_length: int,
        shape: Shape,
        objective: Objective,
        device: torch.device,
        beat: Callable[[], None],
    ) -> None:
        self._seq_length, self._vocab_size, self._beat = seq_length, shape.vocab_size, beat
        self._count_flops = partial(model_class(shape).training_flops, shape)
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self._targets, self._flops = 0, 0.0
        self._objective, self._weight = objective, 0.0
        self._group_sums = self._loss_sum.new_zeros(2, len(objective.loss_groups))  # loss, weight
        self.totals = Totals(0.0, 0, 0, 0, 0.0, {})  # of the latest training step
        self.gradient_divisor = 1  # that the engine applies before it sums over the ranks
        self.reads_causally = False  # in a validation that comes before the first prefix

    @property
    def positions(self) -> int:
        """The number of positions in the current training step, on all ranks together."""
        return get_current_global_batch_size() * self._seq_length

    def __call__(
        self, batches: Iterator[Batch], model: Any
    ) -> tuple[torch.Tensor, Callable[..., Any]]:
        """Run one micro-batch. Every stage reads it itself: the middle ones need the spans too."""
        self._beat()
        batch = next(batches)
        if self.reads_causally:
            batch = batch._replace(
                spans=with_causal_prefix(batch.spans, self._objective.block_size)
            )
        for ids in (batch.tokens[:, : self._seq_length], batch.labels):  # drafts come after those
            check_ids(ids.numpy(), self._vocab_size, "the data")
        groups, shard = own_positions(self._objective.group_positions(batch)), context_shard(batch)
        sources = self._objective.label_sources(batch)
        output = model(
            shard.tokens,
            shard.position_ids,
            batch.spans,
            labels=shard.labels,
            loss_mask=shard.loss_mask,
            **({} if sources is None else {"label_sources": own_positions(sources)}),
        )
        return output, partial(self._loss, shard, groups)

    def _loss(self, batch: Batch, groups: torch.Tensor, losses: torch.Tensor) -> tuple[Any, ...]:
        """Sum the weighted losses on the last stage. Return Megatron's loss, count and report."""
        weights = send(batch.loss_mask, losses.device)
        losses, weight = losses.float() * weights, float(batch.loss_mask.sum(dtype=torch.float64))
        total, targets = losses.sum(), int(batch.loss_mask.count_nonzero())
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            self._loss_sum += total.detach()
            self._targets += targets
            self._weight += weight
            if groups.numel():
                figures = torch.stack([losses.detach(), weights]).flatten(1).double()
                self._group_sums += figures @ send(groups.flatten(0, 1).double(), losses.device)
            self._flops += self._count_flops(batch.spans, batch.loss_mask)
        report = {"lm loss": torch.stack([total.detach(), total.new_full((), weight)])}
        return total / self.positions, total.new_full((), targets, dtype=torch.int32), report

    def finalize_gradients(self, chunks: list[Any], _count: Any, **options: Any) -> None:
        """All-reduce the step's gradients, and rescale them to a mean over its scored tokens."""
        finalize_model_grads(chunks, None, **options)
        self.totals = self.collect()
        correction = self.gradient_divisor * self.positions / (self.totals.weight or self.positions)
        for chunk in chunks:
            chunk.scale_gradients(torch.full((), correction, device=self._loss_sum.device))

    def collect(self) -> Totals:
        """Return the sums since the last call. Collective."""
        sums = self._loss_sum.new_tensor([0, self._targets, self._flops, self._weight])
        sums[0] = self._loss_sum
        sums = torch.cat([sums, self._group_sums.T.flatten()])
        dist.all_reduce(sums)
        self._loss_sum.zero_()
        self._group_sums.zero_()
        self._targets, self._flops, self._weight = 0, 0.0, 0.0
        loss_sum, targets, flops, weight, *rest = sums.tolist()
        by_group = zip(self._objective.loss_groups, rest[::2], rest[1::2], strict=True)
        groups = {name: loss / share for name, loss, share in by_group if share}
        return Totals(loss_sum, self.positions, int(targets), flops, weight, groups)
