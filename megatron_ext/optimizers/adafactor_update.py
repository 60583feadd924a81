"""Adafactor's update (Shazeer and Stern, 2018) is computed for whole tensors from their shards.

A step makes two all-reduces, never waits for the device, and leaves the gradients as they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_ext.checkpoint.shards import MasterShard, local_tensor
from megatron_ext.optimizers.whole_tensors import Rectangle, StageSlots

SMALLEST_SCALE = 1e-3  # the paper's second epsilon, which lets a parameter leave zero


@dataclass(frozen=True)
class AdafactorOptions:
    beta1: float = 0.0
    decay_rate: float = 0.8
    clip_threshold: float = 1.0
    eps: float = 1e-30
    scale_parameter: bool = False


class ShardedAdafactor(torch.optim.Optimizer):
    """This optimizer steps `masters` at their groups' `lr` and `weight_decay`.

    Building it and stepping are collective. The second moments are replicated, and the momentum is
    sharded as the masters are.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        masters: Sequence[MasterShard],
        options: AdafactorOptions,
    ) -> None:
        super().__init__(groups, {})
        self.options, self.updates = options, 0
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.whole = StageSlots(masters, masters[0].master.device if masters else device)
        self.second_moments = self.whole.zeros()
        self._batches = list(self._in_batches(masters))
        self._counted = [each for _, batch in self._batches for each in batch if each.is_counted]
        slots = torch.arange(len(self.second_moments), device=self.second_moments.device)
        self._row_slots = torch.cat([slots[:0], *(slots[each.rows] for each in self._counted)])
        matrices = [batch[0] for _, batch in self._batches if batch[0].columns]
        self._largest = max((math.prod(each.shape) for each in matrices), default=0)
        for shard in masters if options.beta1 else ():
            self.state[shard.master]["exp_avg"] = torch.zeros_like(local_tensor(shard.master))

    def _in_batches(self, masters: Sequence[MasterShard]) -> Iterator[tuple[Any, list[Rectangle]]]:
        """Batch a group's vectors together, and each matrix alone to bound the temporaries."""
        for group in self.param_groups:
            members = set(group["params"])
            own = [shard for shard in masters if shard.master in members]
            parts = [each for shard in own for each in self.whole.rectangles(shard)]
            yield from ((group, [each]) for each in parts if each.columns)
            if vectors := [each for each in parts if not each.columns]:
                yield group, vectors

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.updates += 1
        whole, gradients = self.whole, [each.view(each.master.grad) for each in self._counted]
        scratch = self.second_moments.new_empty(self._largest)  # for one matrix after another
        self._update_second_moments(gradients, scratch)
        # The unclipped update is the gradient times its row's factor and its column's.
        means = (whole.sum_rows(self.second_moments) / whole.heights).where(whole.is_matrix, 1.0)
        factors = (self.second_moments / whole.spread(means)).rsqrt_()
        update_rms, weight_rms = self._root_mean_squares(gradients, factors, scratch)
        scales = torch.ones_like(weight_rms)
        if self.options.scale_parameter:
            scales = weight_rms.clamp(min=SMALLEST_SCALE)
        factors *= whole.spread(scales / (update_rms / self.options.clip_threshold).clamp(min=1))
        scales = whole.spread(scales)
        for group, batch in self._batches:
            self._decay(batch, scales, group["lr"] * group["weight_decay"], scratch)
            self._descend(batch, factors, group["lr"], scratch)

    def _update_second_moments(self, gradients: list[Tensor], scratch: Tensor) -> None:
        sums = self._squares_by_row([_row_norms(gradient) for gradient in gradients])
        for each, gradient in zip(self._counted, gradients, strict=True):
            if each.columns:
                norms = _column_norms(gradient, scratch)
                sums[each.columns].addcmul_(norms, norms)
        self.whole.all_reduce_slots(sums)
        means = sums.div_(self.whole.spread(self.whole.widths, self.whole.heights))
        share = self.updates**-self.options.decay_rate  # 1 - beta2
        self.second_moments.mul_(1 - share).add_(means.add_(self.options.eps).mul_(share))

    def _root_mean_squares(
        self, gradients: list[Tensor], factors: Tensor, scratch: Tensor
    ) -> Tensor:
        """Return the RMS of each tensor's unclipped update and of its weights, `[2, tensors]`."""
        whole, counted = self.whole, self._counted
        norms = [
            _row_norms(_times(x, factors[each.columns], scratch) if each.columns else x)
            for each, x in zip(counted, gradients, strict=True)
        ]
        sums = whole.widths.new_zeros(len(whole.tensors), 2)
        if counted:
            updates = torch._foreach_mul(norms, [factors[each.rows] for each in counted])
            sums[:, 0] = whole.sum_rows(self._squares_by_row(list(updates)))
        if self.options.scale_parameter:
            weights = [_row_norms(each.view(each.master)) for each in counted]
            sums[:, 1] = whole.sum_rows(self._squares_by_row(weights))
        whole.all_reduce_by_tensor(sums)
        return (sums.T / (whole.heights * whole.widths)).sqrt_()

    def _squares_by_row(self, norms: list[Tensor]) -> Tensor:
        """Return slots that hold the squares of each counted rectangle's `norms`, at its rows."""
        sums = self.whole.zeros()
        # Two rectangles may share a row, which one `_foreach_` kernel would write twice at once.
        return sums.index_add_(0, self._row_slots, torch.cat(norms).square_()) if norms else sums

    # Below, no operator both multiplies and adds. Whether that rounds once or twice can depend on
    # where a shard is cut, and the copies of a tied embedding are cut in different places.

    def _decay(self, batch: list[Rectangle], scales: Tensor, rate: float, scratch: Tensor) -> None:
        if rate:
            weights = [each.view(each.master) for each in batch]
            torch._foreach_sub_(weights, _times_rows(batch, weights, scales, rate, scratch))

    def _descend(self, batch: list[Rectangle], factors: Tensor, lr: float, scratch: Tensor) -> None:
        beta1, gradients = self.options.beta1, [each.view(each.master.grad) for each in batch]
        updates = _times_rows(batch, gradients, factors, lr * (1 - beta1), scratch)
        if columns := batch[0].columns:
            updates[0].mul_(factors[columns])
        if beta1:
            momenta = [each.view(self.state[each.master]["exp_avg"]) for each in batch]
            torch._foreach_mul_(momenta, beta1)
            torch._foreach_add_(momenta, updates)
            updates = momenta
        torch._foreach_sub_([each.view(each.master) for each in batch], updates)


def _row_norms(values: Tensor) -> Tensor:
    """Return each row's norm. A vector's elements keep their signs, since callers square them."""
    return values if values.dim() == 1 else torch.linalg.vector_norm(values, dim=1)


def _column_norms(matrix: Tensor, scratch: Tensor) -> Tensor:
    if matrix.is_cuda:
        return torch.linalg.vector_norm(matrix, dim=0)
    return _times(matrix, matrix, scratch).sum(0).sqrt_()  # a CPU does not vectorise that norm


def _times(matrix: Tensor, factors: Tensor, scratch: Tensor) -> Tensor:
    return torch.mul(matrix, factors, out=scratch[: matrix.numel()].view(matrix.shape))


def _times_rows(
    batch: list[Rectangle], values: list[Tensor], slots: Tensor, factor: float, scratch: Tensor
) -> list[Tensor]:
    """Multiply each row of each rectangle's `values` by its slot and by `factor`."""
    rows = torch._foreach_mul([slots[each.rows] for each in batch], factor)
    if batch[0].columns:
        return [_times(values[0], rows[0][:, None], scratch)]
    return list(torch._foreach_mul(values, rows))
