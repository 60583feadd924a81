"""Checking a conversion by its logits."""

from __future__ import annotations

from typing import Any

import torch

from megatron_ext.masks import additive_mask, build_batch
from megatron_ext.util.errors import UsageError


def require_same_logits(ours: Any, theirs: Any) -> float:
    """Compare with a transformers model, causally and under a prefix. Returns the max error."""
    vocab_size, length = ours.shape.vocab_size, min(32, ours.max_sequence_length)
    tokens = torch.randint(vocab_size, (2, length + 1), generator=torch.Generator().manual_seed(0))
    batch = build_batch(tokens, [1, length // 2])
    logits = ours(batch.tokens, batch.position_ids, batch.spans)[..., :vocab_size]
    wanted = theirs(batch.tokens, attention_mask=additive_mask(batch.spans), use_cache=False).logits
    difference = float((logits - wanted).abs().max())
    if not difference <= 1e-4 * max(1.0, float(wanted.abs().max())):
        raise UsageError(
            f"the converted model's logits differ by {difference:.3g}, so nothing was written. "
            "Are its weights finite, and is transformers at version 5?"
        )
    return difference
