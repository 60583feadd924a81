import pytest
import torch

from megatron_ext.ops import kernels, native
from megatron_ext.ops.kernels import KERNELS, Kernel, Workload, rank_kernels
from megatron_ext.ops.selfcheck import find_fault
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
