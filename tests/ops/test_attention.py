import pytest
import torch

from megatron_ext.masks import build_batch, causal_spans
from megatron_ext.ops import attention
from megatron_ext.ops.kernels import KERNELS, Workload
from megatron_ext.util.errors import UsageError

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LENGTH, HEAD_DIM = 37, 16


def _family(**options):
    tokens = torch.ones(2, LENGTH + 1, dtype=torch.int64)
    tokens[0, [0, 11, 12]] = tokens[1, 20] = 0
    return build_batch(tokens, **options).spans


def _arbitrary(queries):
    generator = torch.Generator().manual_seed(0)
    spans = torch.randint(LENGTH + 1, (2, queries, 2), generator=generator).sort().values.int()
    spans[0, 1] = 5  # empty
    return spans


SPANS = {
    "causal": _family(),
    "prefix": _family(prefix_lengths=[9, 30]),
    "packed-blocks": _family(prefix_lengths=[4, 7], block_size=3, eod_id=0),
    "arbitrary": _arbitrary(LENGTH),
    "few-queries": _arbitrary(3),
}


def test_these_tests_cover_every_kernel(request):
    (fixture,) = request._fixturemanager.getfixturedefs("kernel", request.node)
    assert {getattr(each, "values", [each])[0] for each in fixture.params} == KERNELS.keys()


def skip_unless_served(kernel, dtype, dropout=False):
    if obstacle := KERNELS[kernel].obstacle(Workload(DEVICE, dtype, HEAD_DIM, dropout)):
        pytest.skip(obstacle)


def inputs(dtype=torch.float32, queries=LENGTH, key_heads=4):
    """Laid out as Megatron's are, with the sequence first."""
    torch.manual_seed(0)
    sizes = [(queries, 4), (LENGTH, key_heads), (LENGTH, key_heads)]
    return [torch.randn(s, 2, h, HEAD_DIM).to(DEVICE, dtype).permute(1, 2, 0, 3) for s, h in sizes]


def plain_attention(q, k, v, spans, scale=None):
    visible = torch.zeros(len(q), 1, q.shape[2], k.shape[2], dtype=torch.bool)
    for row, row_spans in enumerate(spans.tolist()):
        for query, (start, end) in enumerate(row_spans):
            visible[row, 0, query, start:end] = True
    visible = visible.to(q.device)
    head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scores = q @ k[:, head].mT * (scale or q.shape[-1] ** -0.5)
    weights = scores.masked_fill(~visible, torch.finfo(q.dtype).min).softmax(dim=-1) * visible
    return weights @ v[:, head]


def output_and_gradients(function, tensors, *arguments, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves, *arguments, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out))]


def assert_as_exact_as_torch(tensors, spans, kernel, scale=None):
    """Within twice the error that plain torch makes in the same dtype, and one rounding."""
    exact = output_and_gradients(plain_attention, [x.double() for x in tensors], spans, scale)
    plain = output_and_gradients(plain_attention, tensors, spans, scale)
    ours = output_and_gradients(attention, tensors, spans, scale=scale, kernel=kernel)
    for got, usual, wanted in zip(ours, plain, exact, strict=True):
        assert got.dtype == tensors[0].dtype
        rounding = torch.finfo(got.dtype).eps * wanted.abs().max()
        assert (got - wanted).abs().max() <= 2 * (usual - wanted).abs().max() + rounding


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mask", SPANS)
def test_output_and_gradients_match_float64(kernel, mask, dtype):
    skip_unless_served(kernel, dtype)
    assert_as_exact_as_torch(inputs(dtype, SPANS[mask].shape[1]), SPANS[mask], kernel)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_queries_and_a_given_scale(kernel, key_heads):
    skip_unless_served(kernel, torch.float32)
    assert_as_exact_as_torch(inputs(key_heads=key_heads), SPANS["prefix"], kernel, scale=0.4)


def test_an_empty_span_gives_zeros_and_no_gradient(kernel):
    skip_unless_served(kernel, torch.float32)
    out, q_grad, *_ = output_and_gradients(attention, inputs(), SPANS["arbitrary"], kernel=kernel)
    assert not out[0, :, 1].any() and not q_grad[0, :, 1].any()


def test_dropout_drops_and_rescales_visible_weights(kernel):
    skip_unless_served(kernel, torch.float32, dropout=True)
    q, k, _ = (x[:, :, :HEAD_DIM] for x in inputs())
    identity, spans = torch.eye(HEAD_DIM).to(k).expand_as(k), causal_spans(2, HEAD_DIM)
    weights = plain_attention(q, k, identity, spans)
    dropped = attention(q, k, identity, spans, dropout_p=0.25, kernel=kernel)
    torch.testing.assert_close(dropped, weights * (dropped != 0) / 0.75)
    assert float((dropped != 0).sum() / (weights != 0).sum()) == pytest.approx(0.75, abs=0.05)


def test_spans_changed_in_place_are_read_again(kernel):
    skip_unless_served(kernel, torch.float32)
    spans = SPANS["causal"].to(DEVICE, copy=True)
    attention(*inputs(), spans, kernel=kernel)
    assert_as_exact_as_torch(inputs(), spans.copy_(SPANS["prefix"]), kernel)


def test_spans_first_seen_in_inference_mode_serve_training(kernel):
    skip_unless_served(kernel, torch.float32)
    spans = _family(prefix_lengths=[13, 17])
    with torch.inference_mode():
        attention(*inputs(), spans, kernel=kernel)
    assert_as_exact_as_torch(inputs(), spans, kernel)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"spans": given["spans"] + 1}, "start <= end <= 37"),
        (lambda given: {"spans": given["spans"].flip(-1)}, "start <= end"),
        (lambda given: {"spans": given["spans"].long()}, "int32"),
        (lambda given: {"spans": given["spans"][:1]}, "shape"),
        (lambda given: {"spans": None}, "int32 tensor"),
        (lambda given: {"q": given["q"][0]}, "head_dim"),
        (lambda given: {"k": given["k"][:, :3], "v": given["v"][:, :3]}, "head_dim"),
        (lambda given: {"k": given["k"][:, :0], "v": given["v"][:, :0]}, "head_dim"),
        (lambda given: {"v": given["v"].half()}, "one dtype"),
        (lambda given: {"dropout_p": 1.5}, "dropout_p"),
        (lambda given: {"kernel": "flash"}, "choose from auto"),
    ],
)
def test_bad_input_is_named(change, message):
    given = dict(zip("qkv", inputs(), strict=True), spans=SPANS["causal"])
    with pytest.raises(ValueError, match=message):
        attention(**given | change(given))


def test_a_kernel_that_cannot_serve_says_so_rather_than_fall_back():
    with pytest.raises(UsageError, match=r"softmax attention kernel.*float64"):
        attention(*inputs(torch.float64), SPANS["causal"], kernel="softmax")


def test_spans_changed_after_the_forward_pass_do_not_change_the_backward_pass(kernel):
    skip_unless_served(kernel, torch.float32)
    spans = SPANS["prefix"].clone()

    def changing(*qkv):
        out = attention(*qkv, spans, kernel=kernel)
        spans.copy_(SPANS["causal"])
        return out

    expected = output_and_gradients(attention, inputs(), SPANS["prefix"], kernel=kernel)
    torch.testing.assert_close(output_and_gradients(changing, inputs()), expected)


@pytest.mark.parametrize("name", ["tiled", "triton"])
def test_the_operator_is_registered_whole(name, with_triton):
    qkv = [x[:1, :2, :9].detach().requires_grad_() for x in inputs()]
    arguments = (*qkv, causal_spans(1, 9), None, 0.25, 0.0, name)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.megatron_ext.attention.default, arguments, test_utils=checks)
