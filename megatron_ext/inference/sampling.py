"""Pick tokens from logits: greedily, or with a temperature, top-k and top-p."""

from __future__ import annotations

import math

import torch

from megatron_ext.util.errors import UsageError


class Sampler:
    """Picks tokens from logits: greedily, unless a temperature, `top_k` or `top_p` is given."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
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
        self.generator = None if seed is None else torch.Generator().manual_seed(seed % 2**64)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Pick one id for each row of `[..., vocabulary]`. The result is on the host."""
        if not logits.amax(dim=-1).isfinite().all():
            raise UsageError("the model's logits are not finite: check its weights and its dtype")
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
        # The draw is made on the host, so that a seed means the same on every device.
        draw = torch.rand(total.shape, dtype=total.dtype, generator=self.generator)
        rank = (cumulative < draw.to(total.device) * total).sum(dim=-1, keepdim=True)
        return ids.gather(-1, rank)[..., 0].cpu()
