"""The CPU stand-ins for torch's memory-efficient attention: their results, and what they refuse."""

import pytest
import torch
import torch.nn.functional as F

from megatron_ext.simulation import efficient_attention

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V, GRAD = torch.randn(4, 1, 40, 2, 16, generator=GENERATOR).unbind()


def bounds(*values):
    return torch.tensor(values, dtype=torch.int32)


def arguments(mask=0, **changes):
    return {
        "query": Q,
        "key": K,
        "value": V,
        "bias": None,
        "cu_seqlens_q": bounds(0, 40),
        "cu_seqlens_k": bounds(0, 40),
        "max_seqlen_q": 40,
        "max_seqlen_k": 40,
        "dropout_p": 0.0,
        "custom_mask_type": mask,
    } | changes


def backward(mask=0, **changes):
    out, lse, seed, offset, *_ = efficient_attention.forward(
        **arguments(mask), compute_log_sumexp=True
    )
    given = {"out": out, "logsumexp": lse, "philox_seed": seed, "philox_offset": offset}
    given |= {"grad_out_": GRAD, "bias_requires_grad": False, "num_splits_key": 1}
    return efficient_attention.backward(**arguments(mask, **given | changes))[:3]


@pytest.mark.parametrize("mask", [0, 1, 2])
def test_they_compute_attention(mask):
    qkv = [x.clone().requires_grad_() for x in (Q, K, V)]
    heads_first = (x.transpose(1, 2) for x in qkv)
    out = F.scaled_dot_product_attention(*heads_first, is_causal=mask > 0).transpose(1, 2)
    torch.testing.assert_close(efficient_attention.forward(**arguments(mask))[0], out)
    torch.testing.assert_close(backward(mask), torch.autograd.grad(out, qkv, GRAD))


def test_some_of_the_keys_give_their_share_and_the_others_stay_unwritten():
    first, second = (backward(cu_seqlens_k=bounds(*run)) for run in [(0, 25), (25, 40)])
    torch.testing.assert_close(first[0] + second[0], backward()[0])
    assert first[1][:, 25:].isnan().all() and second[2][:, :25].isnan().all()
    assert backward(cu_seqlens_k=bounds(0, 0))[0].isnan().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_q": bounds(0, 40).long()}, "int32"),
        ({"cu_seqlens_k": bounds(0, 41)}, "out of bounds"),
        ({"max_seqlen_q": 41}, "max_seqlen must be"),
        ({"max_seqlen_k": 39}, "exceeds max_seqlen"),
        ({"key": K[:, :, :1], "value": V[:, :, :1]}, "one number of heads"),
        ({"key": K.half()}, "one dtype"),
        ({"query": F.pad(Q, (0, 1))[..., :16]}, "query is not aligned"),
        ({"out": F.pad(Q, (0, 16))[..., :16]}, "out must be dense"),
        ({"logsumexp": torch.zeros(1, 2, 40)}, "padded to 32"),
        ({"logsumexp": torch.zeros(1, 2, 64)}, "must be infinite"),
        ({"bias": torch.zeros(1, 2, 40, 40)}, "cannot be combined"),
        ({"custom_mask_type": 2, "cu_seqlens_k": bounds(0, 39)}, "as many keys"),
        ({"num_splits_key": None}, "fixed order"),
    ],
)
def test_they_refuse_what_the_kernels_cannot_do(changes, message):
    with pytest.raises(RuntimeError, match=message):
        backward(**changes)
