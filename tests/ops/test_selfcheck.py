import pytest
import torch

from megatron_ext.masks import causal_spans
from megatron_ext.ops import kernels, native
from megatron_ext.ops.kernels import KERNELS, Kernel, Workload, rank_kernels
from megatron_ext.ops.selfcheck import find_fault, find_fault_on
from megatron_ext.util.errors import UsageError

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kernel_passes(kernel, dtype):
    work = Workload(DEVICE, dtype, 64)
    if obstacle := KERNELS[kernel].obstacle(work):
        pytest.skip(obstacle)
    state = torch.get_rng_state()
    assert find_fault(kernel, work) is None
    assert torch.equal(state, torch.get_rng_state())


reference_attention = KERNELS["reference"].run


def one_key_too_many(q, k, v, spans, *rest):
    spans = (spans + torch.tensor([0, 1], dtype=torch.int32)).clamp(max=k.shape[2])
    return reference_attention(q, k, v, spans, *rest)


def wrong_gradient(q, k, v, *rest):
    return reference_attention(q, k * 1.25 - k.detach() * 0.25, v, *rest)


def crashing(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("run", "fault"),
    [
        (one_key_too_many, "its output"),
        (wrong_gradient, "gradient of k"),
        (crashing, "no kernel image"),
    ],
)
def test_wrong_kernels_fail(monkeypatch, run, fault, dtype):
    monkeypatch.setitem(KERNELS, "tiled", Kernel(run, lambda work: None))
    assert fault in find_fault("tiled", Workload(DEVICE, dtype, 64))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kernel_passes_with_dropout_and_leaves_the_random_state(kernel, dtype):
    work = Workload(DEVICE, dtype, 64, dropout=True)
    if obstacle := KERNELS[kernel].obstacle(work):
        pytest.skip(obstacle)
    get_state = torch.cuda.get_rng_state if DEVICE.type == "cuda" else torch.get_rng_state
    state = get_state()
    assert find_fault(kernel, work, 0.1) is None
    assert torch.equal(state, get_state())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dropout_p", [1e-4, 0.1, 0.9])
def test_sound_dropout_passes_on_unusual_shapes(dtype, dropout_p):
    """Query heads share a key head, there are fewer queries than channels, and a row is empty."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4, 20, 32), (3, 2, 600, 32), (3, 2, 600, 32), (3, 4, 20, 32)]
    values = [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]
    causal = causal_spans(1, 600)
    spans = torch.cat([causal[:, :20], causal[:, -20:], 0 * causal[:, :20]])
    assert find_fault_on("softmax", values, spans, dropout_p=dropout_p) is None
    assert find_fault_on("softmax", values, spans.clamp(max=1), dropout_p=dropout_p) is None


def another_mask_in_backward(*arguments):
    first, second = reference_attention(*arguments), reference_attention(*arguments)
    return first.detach() + (second - second.detach())


def another_mask_for_the_queries(q, k, v, *rest):
    other = reference_attention(q, k.detach(), v.detach(), *rest)
    return reference_attention(q.detach(), k, v, *rest) + (other - other.detach())


def not_rescaled(q, k, v, spans, scale, dropout_p):
    return reference_attention(q, k, v, spans, scale, dropout_p) * (1 - dropout_p)


def dropout_ignored(q, k, v, spans, scale, dropout_p):
    return reference_attention(q, k, v, spans, scale, 0.0)


def too_much_dropped(q, k, v, spans, scale, dropout_p):
    rescaling = (1 - 1.5 * dropout_p) / (1 - dropout_p)
    return reference_attention(q, k, v, spans, scale, 1.5 * dropout_p) * rescaling


def only_with_dropout(wrong):
    return lambda *arguments: (wrong if arguments[-1] else reference_attention)(*arguments)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("run", "fault"),
    [
        (another_mask_in_backward, "its output"),
        (another_mask_for_the_queries, "its gradient of q"),
        (not_rescaled, "its output"),
        (dropout_ignored, "it drops 0 of"),
        (too_much_dropped, "it drops 0.1"),
        (only_with_dropout(one_key_too_many), "it attends to keys outside the spans"),
        (only_with_dropout(wrong_gradient), "its gradient of k"),
        (only_with_dropout(crashing), "RuntimeError: no kernel image"),
    ],
)
def test_kernels_that_are_wrong_only_with_dropout_fail(monkeypatch, run, fault, dtype):
    monkeypatch.setitem(KERNELS, "softmax", Kernel(run, lambda work: None))
    found = find_fault("softmax", Workload(DEVICE, dtype, 64, dropout=True), 0.1)
    assert found.startswith(f"with dropout 0.1, {fault}")


@pytest.fixture
def gpu(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(native, "require_kernel", lambda device: None)
        return torch.device("cuda", 0)

    yield pretend
    kernels.rank_kernels.cache_clear()


@pytest.mark.parametrize(
    ("capability", "options", "expected"),
    [
        ((7, 0), {}, ["softmax", "tiled"]),
        ((7, 0), {"queries": 8192}, ["tiled", "softmax"]),
        ((7, 0), {"queries": 8192, "dropout": True}, ["softmax"]),
        ((8, 0), {}, ["triton", "softmax", "tiled"]),
        ((9, 0), {"dropout": True}, ["triton", "softmax"]),
        ((9, 0), {"queries": 8192, "backward": False}, ["triton", "tiled", "softmax"]),
    ],
)
def test_what_auto_takes_on_a_gpu(gpu, capability, options, expected):
    work = Workload(gpu(capability), torch.half, 128, **options)
    assert [name for name, _ in rank_kernels("auto", work)] == expected


def test_a_named_kernel_is_never_replaced(gpu):
    with pytest.raises(UsageError, match=r"flex attention kernel.*A100"):
        rank_kernels("flex", Workload(gpu((7, 0)), torch.half, 128))
