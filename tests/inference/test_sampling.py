import pytest
import torch

from megatron_ext.inference.sampling import Sampler

LOGITS = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3]).log()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "odds"),
    [
        (None, None, None, [0, 1, 0, 0, 0]),
        (0, 3, None, [0, 1, 0, 0, 0]),
        (1e-30, None, None, [0, 1, 0, 0, 0]),
        (1, None, None, [1, 4, 0, 2, 3]),
        (0.5, None, None, [1, 16, 0, 4, 9]),
        (None, 2, None, [0, 4, 0, 0, 3]),
        (None, 99, 1, [1, 4, 0, 2, 3]),
        (None, None, 0.75, [0, 4, 0, 2, 3]),
        (None, None, 0.01, [0, 1, 0, 0, 0]),
        (None, 3, 0.75, [0, 4, 0, 0, 3]),
    ],
)
def test_tokens_come_as_often_as_they_should(temperature, top_k, top_p, odds):
    tokens = Sampler(temperature, top_k, top_p, seed=0).pick(LOGITS.expand(20_000, -1))[0]
    shares, expected = tokens.bincount(minlength=5) / 20_000, torch.tensor(odds) / sum(odds)
    assert torch.equal(shares == 0, expected == 0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.012)


@pytest.mark.parametrize("top_p", [None, 0.01, 0.43, 0.97, 1])
@pytest.mark.parametrize("top_k", [None, 1, 3, 99])
def test_the_probabilities_are_those_of_the_draws_also_among_ties(top_k, top_p):
    logits = torch.randint(4, (3, 9), generator=torch.Generator().manual_seed(0)).float()
    logits[:, 2] = -torch.inf
    sampler = Sampler(1.5, top_k, top_p, seed=0, vocab_size=8)
    odds, many = sampler.probabilities(logits), logits.expand(5000, -1, -1)
    shares = torch.nn.functional.one_hot(sampler.pick(many)[0], 8).double().mean(0)
    assert torch.equal(shares == 0, odds == 0)
    torch.testing.assert_close(shares, odds, rtol=0, atol=0.03)
    # A separately written filter, which sorts. Among ties, the lowest ids come first.
    ranked, ids = (logits[:, :8].double() / 1.5).sort(descending=True, stable=True)
    kept = ranked[:, :top_k].softmax(-1)
    kept *= kept.cumsum(-1) - kept < (top_p or 1)
    expected = torch.zeros_like(odds).scatter(1, ids[:, :top_k], kept / kept.sum(-1, keepdim=True))
    torch.testing.assert_close(odds, expected)
