"""Bands on lengths that need several of them, and the CUDA calls as far as a CPU can run them."""

import contextlib
import inspect
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.bench.attention import memory_at
from megatron_ext.bench.cases import MASKS, benchmark_spans
from megatron_ext.masks import build_batch, causal_spans, with_causal_prefix
from megatron_ext.ops import attention, native, tiled
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.selfcheck import find_fault_on
from megatron_ext.ops.tiled import bands, varlen
from megatron_ext.ops.tiled.segments import find_documents
from megatron_ext.ops.tiled.varlen_indices import backward_indices, forward_indices
from megatron_ext.simulation import efficient_attention

seeded = settings(derandomize=True, deadline=None, max_examples=40)


# The share of each document that is its prefix, the block size, and where documents end.
LONG_MASKS = {
    "causal": (0, 1, []),
    "short prefix": (0.1, 1, []),
    "half prefix": (0.5, 1, []),
    "long prefix": (0.93, 1, []),
    "blocks": (0.3, 4, []),
    "packed": (0.4, 1, [0.07, 0.61, 0.8]),
    "packed blocks": (0.4, 7, [0.07, 0.61, 0.8]),
}


def long_spans(mask, length):
    share, block_size, ends = LONG_MASKS[mask]
    tokens, ends = torch.ones(1, length + 1, dtype=torch.int64), [int(x * length) for x in ends]
    tokens[0, ends] = 0
    prefixes = [int(share * (b - a)) for a, b in itertools.pairwise([0, *ends, length])]
    return build_batch(tokens, [prefixes], block_size, eod_id=0).spans


@st.composite
def family_spans(draw):
    length, rows = draw(st.integers(1, 300) | st.integers(250, 450)), draw(st.integers(1, 3))
    tokens = torch.ones(rows, length + 1, dtype=torch.int64)
    for row in tokens:
        row[draw(st.lists(st.integers(0, length), max_size=4))] = 0
    prefixes = draw(st.lists(st.integers(0, length), min_size=rows, max_size=rows))
    return build_batch(tokens, prefixes, draw(st.sampled_from([1, 1, 2, 40])), eod_id=0).spans


@st.composite
def any_spans(draw):
    """Draw a mask of the family, one with a single span changed, or random spans."""
    spans, kind = draw(family_spans()), draw(st.integers(0, 5))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    noise = torch.randint(spans.shape[1] + 1, spans.shape, generator=generator).sort().values.int()
    if kind == 4:
        query = draw(st.integers(0, spans.shape[1] - 1))
        spans[0, query] = noise[0, query, 0] if draw(st.booleans()) else noise[0, query]
    return noise if kind == 5 else spans


def results(kernel, spans, heads=(2, 2), as_megatron=False, dtype=torch.float32):
    """Return the output and the gradients, for the numbers of query heads and key heads."""
    generator, (rows, length, _) = torch.Generator().manual_seed(0), spans.shape
    sizes = [heads[0], heads[1], heads[1], heads[0]]
    values = torch.randn(length, rows, sum(sizes), 16 if as_megatron else 8, generator=generator)
    values = values.to(dtype).permute(1, 2, 0, 3).split(sizes, dim=1)
    *qkv, grad = values if as_megatron else [x.contiguous() for x in values]
    out = attention(*(x.requires_grad_() for x in qkv), spans, scale=0.3, kernel=kernel)
    return [out, *torch.autograd.grad(out, qkv, grad)]


def assert_matches_the_reference(spans, **options):
    actual, expected = (results(kernel, spans, **options) for kernel in ("tiled", "reference"))
    torch.testing.assert_close(actual, expected)


@seeded
@given(any_spans())
def test_any_spans_match_the_reference(spans):
    for name in native.cpu_instruction_sets():
        with native.use_cpu_instruction_set(name):
            assert_matches_the_reference(spans)


class EfficientAttentionOnCpu(TorchDispatchMode):
    """Runs torch's two CUDA operators through their stand-ins, and records the backward calls."""

    def __init__(self):
        super().__init__()
        self.backward_calls, self.operators = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operators.append(function)
        if function is torch.ops.aten._efficient_attention_forward.default:
            function = efficient_attention.forward
        elif function is torch.ops.aten._efficient_attention_backward.default:
            function = efficient_attention.backward
            self.backward_calls.append(inspect.signature(function).bind(*args, **kwargs).arguments)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def gpu_methods():
    """Make `tiled` compute on the CPU as it does on a GPU in 16 bits."""
    mode = EfficientAttentionOnCpu()

    def method(plan, like):
        return varlen if varlen.suits(plan) else bands

    def inside_the_operator(function):
        def run(*arguments):
            with mode:
                return function(*arguments)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "_method", method)
        patch.setattr(bands, "HEIGHT", 96)
        for name in ("forward", "backward"):
            patch.setattr(varlen, name, inside_the_operator(getattr(varlen, name)))
        yield mode


@settings(seeded, max_examples=100)
@given(any_spans(), st.sampled_from([(1, 1), (2, 2), (2, 1), (6, 2)]), st.booleans())
def test_the_gpu_methods_match_the_reference_on_a_cpu(spans, heads, as_megatron):
    with gpu_methods():
        assert_matches_the_reference(spans, heads=heads, as_megatron=as_megatron)


@seeded
@given(family_spans())
def test_a_causal_prefix_before_blocks_matches_the_reference(spans):
    spans = with_causal_prefix(spans, 2)
    with gpu_methods():
        assert_matches_the_reference(spans)


@seeded
@given(family_spans())
def test_every_mask_of_the_family_takes_one_backward_call_and_blocks_a_second(spans):
    with gpu_methods() as mode:
        results("tiled", spans)
    documents = find_documents(SpanPlan(spans, spans.shape[1], torch.device("cpu")))
    assert len(mode.backward_calls) == 1 + documents.has_blocks


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mask", LONG_MASKS)
def test_the_gpu_methods_pass_the_start_up_check_and_repeat_bit_for_bit(mask, dtype):
    spans = long_spans(mask, 700)
    values = torch.randn(4, 1, 2, 700, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    with gpu_methods() as mode:
        assert find_fault_on("tiled", values.unbind(), spans) is None
        first, second = (results("tiled", spans, heads=(4, 2), dtype=dtype) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert {call["num_splits_key"] for call in mode.backward_calls} == {1}


@pytest.mark.parametrize("heads", [(2, 2), (4, 2)])
@pytest.mark.parametrize("mask", LONG_MASKS)
def test_a_longer_row_takes_the_same_operators(mask, heads):
    def operators(length):
        for _ in range(2):  # the first pass also builds the indices
            with gpu_methods() as mode:
                results("tiled", long_spans(mask, length), heads=heads, as_megatron=True)
        return mode.operators

    assert operators(100) == operators(700)


def kernel_work(queries, keys):
    """Count the 128 x 64 tiles that a thread block visits, as `kernel_backward.h` loops."""
    first_queries = (max(0, key - (keys - queries)) for key in range(0, keys, 64))
    return sum(-(-queries // 128) - first // 128 for first in first_queries)


@pytest.mark.parametrize(("heads", "length"), [(24, 2048), (8, 8192), (8, 4096), (8, 2048)])
@pytest.mark.parametrize("mask", LONG_MASKS)
def test_the_backward_pass_of_one_row_fills_a_v100(mask, heads, length):
    spans = long_spans(mask, length)
    options = backward_indices(SpanPlan(spans, length, torch.device("cpu")), heads, 80).options
    queries, keys = (options[f"cu_seqlens_{side}"].diff().tolist() for side in "qk")
    blocks = [work for work in map(kernel_work, queries, keys) for _ in range(heads)]
    sms = [0] * 80
    for work in blocks:
        sms[sms.index(min(sms))] += work
    assert len(blocks) >= 72
    assert sum(blocks) / 80 / max(sms) > 0.8
    # The cuts cost few hidden keys, and a bounded amount of copies and workspace.
    assert sum(blocks) * 128 * 64 < heads * (spans.diff().sum() + 256 * length)
    assert sum(keys) * heads <= 1.5 * 80 * length
    assert len(queries) * max(queries) <= 8 * length


def test_a_batch_that_fills_the_gpu_is_not_cut():
    plan = SpanPlan(causal_spans(32, 1024), 1024, torch.device("cpu"))
    assert backward_indices(plan, 12, 80).lengths[:2] == (32 * 1024, 32 * 1024)


def test_one_long_document_among_short_ones_needs_little_workspace():
    tokens = torch.ones(1, 8193, dtype=torch.int64)
    tokens[0, 4096::64] = 0
    plan = SpanPlan(build_batch(tokens, [20], eod_id=0).spans, 8192, torch.device("cpu"))
    options = backward_indices(plan, 8, 80).options
    assert len(options["cu_seqlens_q"]) * options["max_seqlen_q"] <= 5 * 8192


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@seeded
@given(any_spans(), st.sampled_from([torch.float16, torch.float32]))
def test_any_spans_match_the_reference_on_a_gpu(spans, dtype):
    values = torch.randn(4, len(spans), 2, spans.shape[1], 64, device="cuda", dtype=dtype)
    assert find_fault_on("tiled", values.unbind(), spans) is None


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("mask", MASKS)
def test_a_gpu_makes_two_calls_whatever_the_rows_and_documents(mask, rows):
    plan = SpanPlan(benchmark_spans(mask, rows, 1024), 1024, torch.device("cpu"))
    assert len(forward_indices(plan, 12).calls) == len(bands._bands(plan)) == 2


def test_values_may_have_another_width_and_scores_may_be_huge():
    q, k, v = (
        torch.randn(1, 2, 70, n, generator=torch.Generator().manual_seed(n)) for n in (24, 24, 40)
    )
    arguments = (q * -1e4, k, v, causal_spans(1, 70))
    torch.testing.assert_close(
        attention(*arguments, kernel="tiled"), attention(*arguments, kernel="reference")
    )


def test_memory_grows_linearly():
    sizes = [memory_at(length, torch.device("cpu")) for length in (1024, 2048, 4096)]
    assert all(1.5 < large / small < 2.2 for small, large in itertools.pairwise(sizes))
