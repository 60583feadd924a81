"""Tiles on lengths that need several of them, and the CUDA calls as far as a CPU can run them."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import CausalVariant
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.bench.attention import memory_at
from megatron_ext.bench.cases import MASKS, benchmark_spans
from megatron_ext.masks import build_batch, causal_spans, visible_keys
from megatron_ext.ops import attention, bands, native, tiled, varlen
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.selfcheck import find_fault_on
from megatron_ext.ops.tiles import cut_tiles

seeded = settings(derandomize=True, deadline=None, max_examples=40)


@st.composite
def any_spans(draw):
    length, rows = draw(st.integers(1, 300)), draw(st.integers(1, 3))
    if draw(st.integers(0, 4)) == 0:
        generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        return torch.randint(length + 1, (rows, length, 2), generator=generator).sort().values.int()
    tokens = torch.ones(rows, length + 1, dtype=torch.int64)
    for row in tokens:
        row[draw(st.lists(st.integers(0, length), max_size=4))] = 0
    prefixes = draw(st.lists(st.integers(0, length), min_size=rows, max_size=rows))
    return build_batch(tokens, prefixes, draw(st.sampled_from([1, 1, 2, 40])), eod_id=0).spans


def results(run, spans, head_dim=8):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, len(spans), 2, spans.shape[1], head_dim, generator=generator)
    qkv = [x.requires_grad_() for x in values[:3].unbind()]
    out = run(*qkv)
    return [out, *torch.autograd.grad(out, qkv, values[3])]


def assert_matches_the_reference(spans):
    actual = results(lambda *qkv: attention(*qkv, spans, scale=0.3, kernel="tiled"), spans)
    expected = results(lambda *qkv: attention(*qkv, spans, scale=0.3, kernel="reference"), spans)
    torch.testing.assert_close(actual, expected)


@seeded
@given(any_spans())
def test_any_spans_match_the_reference(spans):
    for name in native.cpu_instruction_sets():
        with native.use_cpu_instruction_set(name):
            assert_matches_the_reference(spans)


class EfficientAttentionOnCpu(TorchDispatchMode):
    """Stands in for torch's two CUDA operators, so that the indexing around them runs here."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "_efficient_attention_" not in function.__name__:
            return function(*args, **kwargs or {})
        given = dict(zip((a.name for a in function._schema.arguments), args, strict=False)) | kwargs
        bounds = [itertools.pairwise(given[f"cu_seqlens_{side}"].tolist()) for side in "qk"]
        parts = [self.segment(given, n, *pair) for n, pair in enumerate(zip(*bounds, strict=True))]
        joined = [torch.cat(each, 1).transpose(0, 1)[None] for each in zip(*parts, strict=True)]
        if "backward" in function.__name__:
            return *(x.contiguous() for x in joined), joined[0]
        lse = torch.zeros(len(parts), joined[0].shape[2], -(-given["max_seqlen_q"] // 32) * 32)
        for row, (_, values) in zip(lse, parts, strict=True):
            row[:, : values.shape[1]] = values
        return joined[0].contiguous(), lse, torch.empty(()), torch.empty(()), 0, 0

    @staticmethod
    def segment(given, number, queries, keys):
        def cut(name, bounds):
            return given[name][0, slice(*bounds)].transpose(0, 1)

        q, k, v = cut("query", queries), cut("key", keys), cut("value", keys)
        scores = q @ k.mT * given["scale"]
        if given["custom_mask_type"] == CausalVariant.LOWER_RIGHT:
            later = torch.ones(scores.shape[1:]).triu(k.shape[1] - q.shape[1] + 1).bool()
            scores = scores.masked_fill(later, -torch.inf)
        if "logsumexp" not in given:
            return scores.softmax(-1) @ v, scores.logsumexp(-1)
        out, grad = cut("out", queries), cut("grad_out_", queries)
        weights = (scores - given["logsumexp"][number, :, : q.shape[1], None]).exp()
        change = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * given["scale"]
        return change @ k, change.mT @ q, weights.mT @ grad


@seeded
@given(any_spans())
def test_the_gpu_methods_match_the_reference_on_a_cpu(spans):
    def method(plan, like):
        return varlen if plan.derive(varlen.plan_calls) else bands

    def inside_the_operator(function):
        def run(*arguments):
            with EfficientAttentionOnCpu():
                return function(*arguments)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "_method", method)
        patch.setattr(bands, "HEIGHT", 96)
        for name in ("forward", "backward"):
            patch.setattr(varlen, name, inside_the_operator(getattr(varlen, name)))
        assert_matches_the_reference(spans)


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
    assert len(varlen.plan_calls(plan)) == len(bands._bands(plan)) == 2


@seeded
@given(any_spans().filter(lambda spans: spans.diff().all()))
def test_each_query_is_in_one_tile_with_all_its_keys(spans):
    covered = torch.zeros(*spans.shape[:2], spans.shape[1], dtype=torch.int64)
    for tile in cut_tiles(spans.numpy()):
        covered[tile.rows, tile.queries, tile.keys] += 1
    assert (covered[visible_keys(spans, spans.shape[1])] == 1).all()


@pytest.mark.parametrize("mask", MASKS)
def test_tiles_hold_few_hidden_keys(mask):
    spans = benchmark_spans(mask, 4, 1024)
    area = 0
    for *parts, pattern in cut_tiles(spans.numpy()):
        rows, queries, keys = (part.stop - part.start for part in parts)
        area += rows * queries * (keys - (queries / 2 if pattern == "causal" else 0))
    assert area < 1.1 * spans.diff().sum()


def test_values_may_have_another_width_and_scores_may_be_huge():
    q, k, v = (
        torch.randn(1, 2, 70, n, generator=torch.Generator().manual_seed(n)) for n in (24, 24, 40)
    )
    arguments = (q * -1e4, k, v, causal_spans(1, 70))
    torch.testing.assert_close(
        attention(*arguments, kernel="tiled"), attention(*arguments, kernel="reference")
    )


def test_a_document_is_two_calls_with_no_mask():
    spans = build_batch(torch.ones(1, 1025, dtype=torch.int64), [300]).spans
    patterns = [tile.pattern for tile in cut_tiles(spans.numpy())]
    assert patterns == ["full", "causal"]
    assert len(cut_tiles(causal_spans(8, 1024).numpy())) == 1


def test_memory_grows_linearly():
    sizes = [memory_at(length, torch.device("cpu")) for length in (1024, 2048, 4096)]
    assert all(1.5 < large / small < 2.2 for small, large in itertools.pairwise(sizes))
