"""Pick tokens from logits: greedily, or with a temperature, top-k and top-p."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from megatron_ext.ops.plan import send
from megatron_ext.util.errors import UsageError


class Sampler:
    """Picks tokens from logits: greedily, unless a temperature, `top_k` or `top_p` is given.

    Only ids below `vocab_size` are picked. Picks stay on the device, which is never waited for.
    """

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        vocab_size: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not 0 <= temperature < math.inf:
            raise UsageError(f"temperature must be 0 (greedy) or more, not {temperature}")
        if top_k is not None and top_k < 1:
            raise UsageError(f"top_k must be at least 1, not {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise UsageError(f"top_p must lie in (0, 1], not {top_p}")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.vocab_size = vocab_size
        self.generator = None if seed is None else torch.Generator().manual_seed(seed % 2**64)

    def pick(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Pick one id for each row of `[..., vocabulary]`. Unless greedy, also return its odds."""
        if self.temperature == 0:
            return logits[..., : self.vocab_size].argmax(dim=-1), None
        odds = self.probabilities(logits)
        return self._draw(odds), odds

    def verify(self, logits: Tensor, proposed: Tensor, odds: Tensor | None) -> Tensor:
        """Pick ids `[b, n + 1]` from the model's logits, in favour of `n` proposals a row.

        A proposal is accepted where the pick equals it. A row's picks hold up to the first one
        that differs, and have the model's own distribution (Leviathan et al. 2023). `odds` are the
        probabilities that the proposals were drawn from, if they were drawn.
        """
        if odds is None:
            return self.pick(logits)[0]
        own = self.probabilities(logits)
        p, q = (each.gather(-1, proposed[..., None])[..., 0] for each in (own[:, :-1], odds))
        is_accepted = self._accepts(p, q)
        own[:, :-1] = self._remainder(own[:, :-1], odds)
        picks = self._draw(own)
        picks[:, :-1] = proposed.where(is_accepted, picks[:, :-1])
        return picks

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the distribution that a pick is drawn from, in float64."""
        logits = logits[..., : self.vocab_size]
        odds = ((logits.double() - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_k is None and self.top_p in (None, 1):
            return odds
        odds = odds * self._is_kept(logits, odds)
        return odds / odds.sum(dim=-1, keepdim=True)

    def _is_kept(self, logits: Tensor, odds: Tensor) -> Tensor:
        """Tell which tokens top-k and top-p leave."""
        size, top_p = logits.shape[-1], self.top_p or 1.0
        count = min(size, self.top_k or size)
        if not self.top_k and logits.is_cpu:
            # Sorting is slow here. All below (1 - top_p) / size add up to less than top-p drops.
            count = max(1, int((odds >= (1 - top_p) / size).sum(dim=-1).max()))
        ranked, ids = logits.topk(count)
        cumulative = odds.gather(-1, ids).cumsum(dim=-1)
        wanted = top_p * cumulative[..., -1:] if self.top_k else top_p
        last = (cumulative < wanted).sum(dim=-1, keepdim=True).clamp(max=count - 1)
        least = ranked.gather(-1, last)
        is_above, is_tied = logits > least, logits == least
        room = last + 1 - is_above.sum(dim=-1, keepdim=True)  # ties go to the lowest ids
        return is_above | (is_tied & (is_tied.cumsum(dim=-1) <= room))

    def _accepts(self, p: Tensor, q: Tensor) -> Tensor:
        """Accept with probability min(1, p / q), where p is the model's and q the drafter's."""
        return self._uniform(p) * q < p

    @staticmethod
    def _remainder(p: Tensor, q: Tensor) -> Tensor:
        """Return the weights to draw from after a rejection. The rejected token has none."""
        return (p - q).clamp(min=0)

    def _draw(self, weights: Tensor) -> Tensor:
        cumulative = weights.cumsum(dim=-1)
        total = cumulative[..., -1:]
        # The threshold is above 0, so that an id of no weight is never drawn.
        return (cumulative < (1 - self._uniform(total)) * total).sum(dim=-1)

    def _uniform(self, like: Tensor) -> Tensor:
        """Draw from [0, 1) on the host, so that a seed means the same on every device."""
        return send(torch.rand(like.shape, dtype=like.dtype, generator=self.generator), like.device)
