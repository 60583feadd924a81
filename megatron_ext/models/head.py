"""The output layer, which gives no logits for unscored positions or the vocabulary's padding."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel

from megatron_ext.models.layer import HasFastPaths
from megatron_ext.ops.cross_entropy import first_choices, linear_cross_entropy
from megatron_ext.ops.plan import send


class Head(HasFastPaths, tensor_parallel.ColumnParallelLinear):
    """Megatron's output layer, which also computes the loss when it is given labels.

    The loss runs inside this module's call because that call is what makes sharded data
    parallelism gather the weight.
    """

    vocab_size: int

    @classmethod
    def adopt(cls, layer: Any, vocab_size: int) -> None:
        """Convert an output layer in place, since `GPTModel` has no slot for it."""
        layer.__class__ = cls
        layer.vocab_size = vocab_size

    def forward(
        self,
        hidden: torch.Tensor,  # [s, b, h]
        weight: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        loss_mask: torch.Tensor | None = None,
        label_sources: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """Return logits `[s, b, vocabulary]`, or with labels the losses `[b, s]`."""
        if labels is not None:
            weight = self.weight if weight is None else weight
            return self._losses(hidden, weight, labels, loss_mask, label_sources), None
        logits, _ = super().forward(hidden, weight, **options)
        return self.hide_padding(logits), None

    def hide_padding(self, logits: torch.Tensor) -> torch.Tensor:
        """Give the vocabulary's padding `-inf`, in whole logits or one tensor-parallel rank's."""
        first_id = self._first_id(logits)
        ids = torch.arange(first_id, first_id + logits.shape[-1], device=logits.device)
        return logits.masked_fill(ids >= self.vocab_size, -torch.inf)

    def without_padding(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[..., : max(0, self.vocab_size - self._first_id(logits))]

    def _first_id(self, logits: torch.Tensor) -> int:
        width = logits.shape[-1]
        return 0 if width == self.output_size else self.tp_group.rank() * width

    def _losses(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        loss_mask: torch.Tensor | None,
        label_sources: torch.Tensor | None,
    ) -> torch.Tensor:
        rows, length = labels.shape
        if loss_mask is None:
            scored = torch.arange(rows * length)
        else:
            scored = loss_mask.cpu().T.flatten().nonzero()[:, 0]
        targets = labels.T.flatten()[send(scored, labels.device)]
        check_token_ids(targets, self.vocab_size, "labels")
        targets = send(targets, hidden.device)

        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, group=self.tp_group
            )
        if label_sources is not None:
            targets = self._relabelled(hidden, weight, scored, targets, label_sources)
        scored = send(scored, hidden.device)
        hidden = hidden.flatten(0, 1).index_select(0, scored).to(weight.dtype)
        if not self.sequence_parallel:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.tp_group)
        paths = ("loss" in self.fast_paths, "weight-gradients" in self.fast_paths)
        losses = linear_cross_entropy(
            hidden, weight, targets, self.vocab_size, self.tp_group, *paths, labels.numel()
        )
        everywhere = losses.new_zeros(rows * length).index_copy(0, scored, losses)
        return everywhere.view(length, rows).T.contiguous()

    @torch.no_grad()
    def _relabelled(
        self,
        hidden: torch.Tensor,  # [s, b, h]
        weight: torch.Tensor,
        scored: torch.Tensor,  # indices into `[s, b]`, on the host
        targets: torch.Tensor,
        label_sources: torch.Tensor,  # [b, s], positions of the whole row
    ) -> torch.Tensor:
        """Replace the targets that have a source by the model's first choice at that source."""
        rows, device = hidden.shape[1], hidden.device
        sources = label_sources.T.flatten()[scored]
        own = send(scored[sources < 0], device)  # every source is among these, on some rank
        states = hidden.flatten(0, 1).index_select(0, own).to(weight.dtype)
        found = first_choices(states, weight, self.vocab_size, self.tp_group)
        choices = found.new_zeros(label_sources.numel()).index_copy(0, own, found)
        if (size := self.config.context_parallel_size) > 1:
            choices, shard = choices.new_empty(size * len(choices)), choices
            group = parallel_state.get_context_parallel_group()
            torch.distributed.all_gather_into_tensor(choices, shard, group)
        places = send(sources.clamp(min=0) * rows + scored % rows, device)
        return torch.where(send(sources >= 0, device), choices[places], targets)


def check_token_ids(ids: torch.Tensor, limit: int, name: str, lowest: int = 0) -> None:
    """Refuse ids outside `[lowest, limit)`, if they are on the host: a device would be stalled."""
    if ids.device.type == "cpu" and ids.numel():
        low, high = (int(bound) for bound in ids.aminmax())
        if low < lowest or high >= limit:
            raise ValueError(
                f"{name} must lie in [{lowest}, {limit}), but hold {high if low >= lowest else low}"
            )
