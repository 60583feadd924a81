"""Pick tokens from logits: greedily, or with a temperature, top-k and top-p."""

from __future__ import annotations

import math

import torch

from megatron_ext.ops.plan import send
from megatron_ext.util.errors import UsageError


class Sampler:
    """Picks tokens from logits: greedily, unless a temperature, `top_k` or `top_p` is given.

    Only ids below `vocab_size` are picked. Every pick is returned on the host.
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

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Pick one id for each row of `[..., vocabulary]`."""
        logits = self._checked(logits)
        if self.temperature == 0:
            return logits.argmax(dim=-1).cpu()
        # The sort is stable, so that ties go to the same token as under argmax.
        ranked, ids = logits.double().sort(dim=-1, descending=True, stable=True)
        ranked = ranked[..., : self.top_k]
        cumulative = ((ranked - ranked[..., :1]) / self.temperature).softmax(dim=-1).cumsum(dim=-1)
        total = cumulative[..., -1:]
        if self.top_p is not None:
            last_kept = (cumulative < self.top_p * total).sum(dim=-1, keepdim=True)
            total = cumulative.gather(-1, last_kept)
        rank = (cumulative < self._uniform(total) * total).sum(dim=-1, keepdim=True)
        return ids.gather(-1, rank)[..., 0].cpu()

    def propose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Pick ids, and return the probabilities that they were drawn from, or None if greedy."""
        if self.temperature == 0:
            return self(logits), None
        odds = self.probabilities(logits)
        return self._draw(odds).cpu(), odds

    def verify(
        self, logits: torch.Tensor, proposals: list[list[int]], odds: torch.Tensor | None
    ) -> torch.Tensor:
        """Pick ids `[b, n + 1]` from the model's logits, in favour of `n` proposals a row.

        A proposal is accepted where the pick equals it. A row's picks hold up to the first one
        that differs, and have the model's own distribution (Leviathan et al. 2023). `odds` are the
        probabilities that the proposals were drawn from. Proposals that were not drawn need none,
        since the rule then accepts as often as an ordinary pick hits them.
        """
        if odds is None:
            return self.propose(logits)[0]
        own = self.probabilities(logits)
        proposed = send(torch.tensor(proposals), own.device)
        p, q = (each.gather(-1, proposed[..., None])[..., 0] for each in (own[:, :-1], odds))
        is_accepted = self._accepts(p, q)
        own[:, :-1] = self._remainder(own[:, :-1], odds)
        picks = self._draw(own)
        picks[:, :-1] = proposed.where(is_accepted, picks[:, :-1])
        return picks.cpu()

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the distribution that a call samples from, in float64 and in the order of ids."""
        logits = self._checked(logits)
        odds = ((logits.double() - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_k is None and self.top_p in (None, 1):
            return odds
        odds = odds * self._is_kept(logits, odds)
        return odds / odds.sum(dim=-1, keepdim=True)

    def _is_kept(self, logits: torch.Tensor, odds: torch.Tensor) -> torch.Tensor:
        """Tell which tokens top-k and top-p leave. It avoids a full sort, which is slow."""
        size, top_p = logits.shape[-1], self.top_p or 1.0
        # All tokens below (1 - top_p) / size add up to less than what top-p drops.
        count = min(size, self.top_k or int((odds >= (1 - top_p) / size).sum(dim=-1).max()))
        ranked, ids = logits.topk(count)
        cumulative = odds.gather(-1, ids).cumsum(dim=-1)
        wanted = top_p * cumulative[..., -1:] if self.top_k else top_p
        last = (cumulative < wanted).sum(dim=-1, keepdim=True).clamp(max=count - 1)
        least = ranked.gather(-1, last)
        is_above, is_tied = logits > least, logits == least
        room = last + 1 - is_above.sum(dim=-1, keepdim=True)  # ties go to the lowest ids
        return is_above | (is_tied & (is_tied.cumsum(dim=-1) <= room))

    def _accepts(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        """Accept with probability min(1, p / q), where p is the model's and q the drafter's."""
        return self._uniform(p) * q < p

    @staticmethod
    def _remainder(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        """Return the weights to draw from after a rejection. The rejected token has none."""
        return (p - q).clamp(min=0)

    def _draw(self, weights: torch.Tensor) -> torch.Tensor:
        cumulative = weights.cumsum(dim=-1)
        total = cumulative[..., -1:]
        # The threshold is above 0, so that an id of no weight is never drawn.
        return (cumulative < (1 - self._uniform(total)) * total).sum(dim=-1)

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        """Draw from [0, 1) on the host, so that a seed means the same on every device."""
        return send(torch.rand(like.shape, dtype=like.dtype, generator=self.generator), like.device)

    def _checked(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits[..., : self.vocab_size]
        if not logits.amax(dim=-1).isfinite().all():
            raise UsageError("the model's logits are not finite: check its weights and its dtype")
        return logits
