from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launching import skip_without_bf16

from megatron_ext.ops import cross_entropy
from megatron_ext.ops.cross_entropy import linear_cross_entropy
from megatron_ext.ops.linear import matmul_into

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB, PADDED = 50, 64


def plain(hidden, weight, labels, vocab_size):
    logits = hidden @ weight[:vocab_size].T
    wide = torch.promote_types(logits.dtype, torch.float32)
    return F.cross_entropy(logits.to(wide), labels, reduction="none")


def losses_and_gradients(function, dtype, rows=23, spread=1.0):
    """The same values in every dtype."""
    torch.manual_seed(0)
    values = [(torch.randn(n, 16) * spread).bfloat16() for n in (rows, PADDED)]
    hidden, weight = (x.to(DEVICE, dtype).requires_grad_() for x in values)
    losses = function(hidden, weight, torch.randint(VOCAB, (rows,)).to(DEVICE), VOCAB)
    gradients = torch.autograd.grad(losses, (hidden, weight), torch.randn(rows).to(losses))
    return [x.detach().cpu() for x in (losses, *gradients)]


@pytest.mark.parametrize("spread", [0.5, 6.0], ids=["small-logits", "logits-that-overflow-exp"])
@pytest.mark.parametrize("chunk", [64, 24], ids=["whole", "chunked"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_losses_and_gradients_match_float64(dtype, chunk, spread, monkeypatch):
    if dtype == torch.bfloat16:
        skip_without_bf16()
    monkeypatch.setitem(cross_entropy.CHUNK, DEVICE.type, chunk)
    monkeypatch.setattr(cross_entropy, "ROUND", 8)
    exact = losses_and_gradients(plain, torch.float64, spread=spread)
    usual = losses_and_gradients(plain, dtype, spread=spread)
    ours = losses_and_gradients(linear_cross_entropy, dtype, spread=spread)
    assert [x.dtype for x in ours] == [torch.float32, dtype, dtype]
    for got, torchs, wanted in zip(ours, usual, exact, strict=True):
        rounding = torch.finfo(got.dtype).eps * wanted.abs().max()
        assert (got - wanted).abs().max() <= 2 * (torchs - wanted).abs().max() + rounding


@pytest.mark.parametrize("chunk", [64, 24, 8])
def test_in_float64_it_is_exact_and_padding_gets_no_gradient(chunk, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK, DEVICE.type, chunk)
    monkeypatch.setattr(cross_entropy, "ROUND", 8)
    ours = losses_and_gradients(linear_cross_entropy, torch.float64)
    exact = losses_and_gradients(plain, torch.float64)
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-12)
    assert not ours[2][VOCAB:].any()


def test_nothing_to_score_gives_a_zero_gradient():
    losses, _, weight_grad = losses_and_gradients(linear_cross_entropy, torch.float32, rows=0)
    assert losses.shape == (0,)
    assert torch.equal(weight_grad, torch.zeros(PADDED, 16))


def test_ranks_that_split_the_vocabulary_agree_with_one_process():
    """Of four ranks, the third holds some padding and the fourth nothing else."""
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 16, dtype=torch.float64, requires_grad=True) for n in (23, 80))
    labels, store = torch.randint(VOCAB, (23,)), dist.HashStore()

    def on_rank(rank):
        group = dist.ProcessGroup(store, rank, 4)
        gloo = dist.ProcessGroupGloo(store, rank, 4, timedelta(seconds=30))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        losses = linear_cross_entropy(hidden, weight.chunk(4)[rank], labels, VOCAB, group)
        return losses, *torch.autograd.grad(losses.sum(), (hidden, weight))

    with ThreadPoolExecutor(4) as threads:
        losses, hidden_grads, weight_grads = zip(*threads.map(on_rank, range(4)), strict=True)
    expected = plain(hidden, weight, labels, VOCAB)
    torch.testing.assert_close(losses, [expected] * 4)
    torch.testing.assert_close(
        (sum(hidden_grads), sum(weight_grads)),
        torch.autograd.grad(expected.sum(), (hidden, weight)),
    )


def test_logits_past_the_budget_are_computed_again_and_not_kept(monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK, DEVICE.type, 16)
    expected, saved = losses_and_gradients(linear_cross_entropy, torch.float32), []
    monkeypatch.setattr(cross_entropy, "_kept_bytes", lambda device: 23 * 16 * 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        bounded = losses_and_gradients(linear_cross_entropy, torch.float32)
    torch.testing.assert_close(bounded, expected, rtol=0, atol=0)
    assert sum(x.shape == (23, 16) for x in saved) == 2  # the hidden states, and one chunk


def test_every_matmul_has_a_round_width():
    chunks = cross_entropy._chunks(torch.empty(50304, 1), 50257)
    assert chunks[-1].stop == 50304 and not any(chunk.stop % 128 for chunk in chunks)


@pytest.mark.parametrize("accumulate", [True, False])
@pytest.mark.parametrize("total_dtype", [torch.float32, torch.float16], ids=str)
def test_a_product_is_added_to_a_buffer_or_replaces_what_it_held(total_dtype, accumulate):
    """A GPU has a kernel of its own for 16-bit factors with an fp32 sum."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-3, 4, (2, 24, 16), generator=generator)  # so that nothing is rounded
    buffer = torch.full((32, 16), 5 if accumulate else torch.nan, dtype=total_dtype, device=DEVICE)
    matmul_into(buffer[16:], a.to(DEVICE, torch.half).T, b.to(DEVICE, torch.half), accumulate)
    assert torch.equal(buffer[16:].cpu(), (a.T @ b + 5 * accumulate).to(total_dtype))
