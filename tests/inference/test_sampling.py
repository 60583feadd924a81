import pytest
import torch

from megatron_ext.inference.sampling import Sampler
from megatron_ext.util.errors import UsageError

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
    tokens = Sampler(temperature, top_k, top_p, seed=0)(LOGITS.expand(20_000, -1))
    shares, expected = tokens.bincount(minlength=5) / 20_000, torch.tensor(odds) / sum(odds)
    assert torch.equal(shares == 0, expected == 0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.012)


def test_broken_logits_are_reported():
    with pytest.raises(UsageError, match="not finite"):
        Sampler(None, None, None, None)(torch.tensor([[0.0, torch.nan]]))
