"""Comparing one of our models with one of transformers'."""

import torch
import torch.nn.functional as F

from megatron_ext.masks import additive_mask, build_batch

TEXT = "It is a truth universally acknowledged, that a single man in possession of a good fortune"


@torch.no_grad()
def assert_same_model(ours, theirs, ids):
    """Under a causal mask and a prefix."""
    batch = build_batch(torch.tensor([ids, ids]), [1, len(ids) // 2])
    expected = theirs(batch.tokens, attention_mask=additive_mask(batch.spans)).logits
    assert not torch.allclose(expected[0], expected[1], atol=1e-2)
    torch.testing.assert_close(theirs(batch.tokens[:1]).logits[0], expected[0], rtol=0, atol=1e-3)
    inputs = (batch.tokens, batch.position_ids, batch.spans)
    logits = ours(*inputs)[..., : expected.shape[-1]].cpu()
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
    losses = ours(*inputs, labels=batch.labels, loss_mask=batch.loss_mask).cpu()
    wanted = F.cross_entropy(expected.double().mT, batch.labels, reduction="none") * batch.loss_mask
    errors = (losses - wanted).sum(1) / batch.loss_mask.sum(1)
    assert errors.abs().max() < 1e-4
    print(f"logits within {(logits - expected).abs().max():.1e}, loss {errors.abs().max():.1e}")
