"""What is particular to the `triton` kernel. test_attention.py holds it to float64."""

import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_ext.masks import build_batch, causal_spans, visible_keys
from megatron_ext.ops import attention, flash
from megatron_ext.ops.kernels import KERNELS, Workload
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.selfcheck import attend, find_difference, find_fault_on

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture(autouse=True)
def served(with_triton):
    if obstacle := KERNELS["triton"].obstacle(Workload(DEVICE, torch.half, 64)):
        pytest.skip(obstacle)


def values(queries, keys, head_dim=64, heads=1, key_heads=1):
    generator = torch.Generator().manual_seed(0)
    sizes = [(heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)]
    return [torch.randn(1, *n, head_dim, generator=generator).to(DEVICE, torch.half) for n in sizes]


def packed(length):
    tokens = torch.ones(1, length + 1, dtype=torch.int64)
    tokens[0, 20] = 0
    return build_batch(tokens, [[3, 2 * length // 3]], eod_id=0).spans


@pytest.mark.parametrize(
    "head_dim", [80, *(pytest.param(size, marks=pytest.mark.slow) for size in (24, 64, 96, 128))]
)
def test_whole_and_cut_tiles_with_grouped_queries_and_unequal_lengths(head_dim):
    spans = packed(280)[:, 130:]
    assert find_fault_on("triton", values(150, 280, head_dim, heads=2), spans) is None


def test_a_long_cache_is_read_in_splits_with_the_same_result(monkeypatch):
    monkeypatch.setattr(flash, "SPLIT_KEYS", 32)
    drawn = [torch.cat([x, -x.flip(2)]) for x in values(3, 128, 80, heads=4, key_heads=2)]
    spans = torch.tensor([[[0, 128], [40, 41], [0, 0]], [[31, 97], [64, 96], [5, 33]]]).int()
    assert flash._splits_keys(*drawn[:3]) and find_fault_on("triton", drawn, spans) is None


@settings(seeded, max_examples=100)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 99), st.booleans())
def test_the_readers_of_a_tile_of_keys_are_bounded_safely(queries, keys, seed, moves_forward):
    generator = torch.Generator().manual_seed(seed)
    spans = torch.randint(keys + 1, (2, queries, 2), generator=generator).sort().values.int()
    spans = spans.sort(dim=1).values if moves_forward else spans
    bounds = flash._readers(SpanPlan(spans, keys, torch.device("cpu")), 8)[..., None].unbind(2)
    sees = visible_keys(spans, -(-keys // 8) * 8).mT.unflatten(1, (-1, 8))  # [b, tile, key, query]
    query = torch.arange(queries)
    outer, inner = ((bounds[n] <= query) & (query < bounds[3 - n]) for n in (0, 1))
    assert (outer >= sees.any(2)).all() and (inner <= sees.all(2)).all()
    assert not moves_forward or torch.equal(inner, sees.all(2))


def test_the_backward_pass_drops_the_weights_that_the_forward_pass_dropped():
    (q, k, v, grad), spans = values(64, 64, heads=2), packed(64)
    identity = torch.eye(64).to(v).expand_as(v)
    torch.manual_seed(0)
    kept = attention(q * 0, k, identity, spans, dropout_p=0.5, kernel="triton") != 0
    torch.manual_seed(0)
    actual = attend("triton", (q, k, v, grad), spans, True, dropout_p=0.5)
    qkv = [x.float().requires_grad_() for x in (q, k, v)]
    weights = attention(*qkv[:2], identity.float(), spans, kernel="reference")
    out = (2 * kept * weights) @ qkv[2]
    expected = [out, *torch.autograd.grad(out, qkv, grad.float())]
    assert find_difference("oqkv", actual, expected) is None
    assert not torch.equal(kept[:, 0], kept[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropped_weights_are_independent_of_each_other(p):
    """Neighbours, rectangles and heads agree as often as chance has it, within 5 deviations."""
    (q, k, v, _), spans = values(256, 128, 128, heads=4), torch.tensor([0, 128]).repeat(1, 256, 1)
    torch.manual_seed(0)
    identity = torch.eye(128).to(v).expand_as(v)
    dropped = attention(q * 0, k, identity, spans.int(), dropout_p=p, kernel="triton")[0] == 0
    x = (dropped.float() - p) / (p * (1 - p)) ** 0.5  # of mean 0 and variance 1
    pairs = [x * x.roll(step, axis) for axis in range(3) for step in (1, 3, 16 + 1)]
    rectangles = [each * each.roll(step, 2) for each in pairs[3:6] for step in (1, 8)]
    for each in (x, *pairs, *rectangles):
        assert abs(each.mean()) * each.numel() ** 0.5 < 5
    for axis in (1, 2):  # no query or key loses more or fewer than the others
        assert (x.sum(axis) / x.shape[axis] ** 0.5).std() == pytest.approx(1, abs=0.15)


@needs_a_gpu
def test_results_repeat_and_a_new_length_compiles_nothing():
    from megatron_ext.ops.flash import kernels

    def compiled():
        each = (kernels.forward, kernels.backward_queries, kernels.backward_keys)
        return [len(kernel.device_caches[0][0]) for kernel in each]

    first = attend("triton", values(2048, 2048, heads=4), packed(2048), True)
    before = compiled()
    again = attend("triton", values(2048, 2048, heads=4), packed(2048), True)
    assert all(map(torch.equal, first, again))
    for length in (1, 16, 333, 8192):
        attend("triton", values(length, length), causal_spans(1, length), True)
    assert compiled() == before


COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from megatron_ext.ops import flash
from megatron_ext.ops.flash import kernels

sm, limit = int(sys.argv[1]), int(sys.argv[2])
TYPES = dict(LSE="*fp32", DELTA="*fp32", SPANS="*i32", READERS="*i32", SEED="*i64", scale="fp32",
             dropout_p="fp32")
cases = [("bf16", 64, 0), ("fp16", 80, 1), ("bf16", 128, 0)] + [("fp32", 32, 0)] * (sm == 86)
for dtype, head_dim, dropout in cases:
    tiles = flash.choose_tiles(flash.padded_width(head_dim), int(dtype[2:]) // 8, sm == 90)
    three = (kernels.forward, kernels.backward_queries, kernels.backward_keys)
    for kernel, own in zip(three, tiles):
        constants = flash.constants(head_dim, own, bool(dropout))
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
        signature, aligned = {}, []
        for place, name in enumerate(kernel.arg_names):
            if name in constants:
                signature[name] = "constexpr"
            elif name.endswith("_strides"):
                signature[name] = ("i32",) * 3
                aligned += [(place, axis) for axis in range(3)]
            else:
                signature[name] = TYPES.get(name, f"*{dtype}" if name.isupper() else "i32")
                aligned += [(place,)] * name.isupper()
        hints = {place: [["tt.divisibility", 16]] for place in aligned}
        source = triton.compiler.ASTSource(kernel, signature, constants, hints)
        built = triton.compile(source, GPUTarget("cuda", sm, 32), options)
        assert 0 < built.metadata.shared <= limit, (kernel, head_dim, built.metadata.shared)
        assert dtype == "fp32" or "mma" in built.asm["ptx"]

types = ("*bf16", "*fp32", "*bf16", "*fp32", ("i32",) * 3, *["i32"] * 4, "constexpr", "constexpr")
signature = dict(zip(kernels.merge_splits.arg_names, types))
source = triton.compiler.ASTSource(kernels.merge_splits, signature, {"D": 80, "W": 128})
triton.compile(source, GPUTarget("cuda", sm, 32))

from megatron_ext.training.fp8 import TILE, _cast

for form in ("*fp8e4nv", "*fp8e5") * (sm == 90):
    types = ("*bf16", form, form, "*fp32", "*fp32", "i32", "i32", "constexpr", "constexpr")
    hints = {(place,): [["tt.divisibility", 16]] for place in range(7)}
    signature = dict(zip(_cast.arg_names, types))
    source = triton.compiler.ASTSource(_cast, signature, {"LIMIT": 448.0, "T": TILE}, hints)
    built = triton.compile(source, GPUTarget("cuda", sm, 32), {"num_warps": 8})
    assert built.metadata.shared <= limit and "st.global.v4" in built.asm["ptx"]
"""


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "kib"), [(80, 163), (86, 99), (90, 227)])
def test_it_compiles_within_the_shared_memory_of(sm, kib, monkeypatch):
    """The limits for a block are those of the CUDA C++ Programming Guide."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    subprocess.run([sys.executable, "-c", COMPILE, str(sm), str(kib * 1024)], check=True)
