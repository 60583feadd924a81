"""Every attention kernel on rows with drafts."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.test_flex import marked
from ops.test_tiled import (
    LONG_MASKS,
    assert_matches_the_reference,
    family_spans,
    gpu_methods,
    long_spans,
    results,
    seeded,
)

from megatron_ext.objectives.documents import Documents, pack_documents
from megatron_ext.objectives.drafts import append_drafts, draw_anchors
from megatron_ext.ops import flex
from megatron_ext.ops.kernels import KERNELS, Workload
from megatron_ext.ops.plan import SpanPlan
from megatron_ext.ops.selfcheck import attend, find_fault_on

CPU = torch.device("cpu")
WITHOUT_BLOCKS = [mask for mask in LONG_MASKS if "blocks" not in mask]


def planned(spans):
    return SpanPlan(spans, spans.shape[1], CPU)


def with_drafts(spans, depth=3):
    """Hang drafts on an eighth of the positions, among those that see nothing later."""
    length, generator = spans.shape[1], torch.Generator().manual_seed(0)
    is_target = spans[..., 1] == torch.arange(1, length + 1)
    draws = torch.rand(is_target.shape, generator=generator) + is_target
    anchors = draws.topk(length // 8).indices.sort().values.repeat_interleave(depth, dim=1)
    return torch.cat([spans, spans[torch.arange(len(spans))[:, None], anchors]], dim=1)


def pairs_with_drafts(sizes, length, anchors, depth, causal=False):
    """Pack each row's documents of these sizes, pad the rest, and add the objective's drafts."""
    rows = []
    for each in map(np.array, sizes):
        lengths = each[each.cumsum() <= length] + 1
        rows.append(Documents(np.ones(lengths.sum(), int), lengths, (lengths + 2) // 3))
    batch = pack_documents(rows, length, causal)
    return append_drafts(batch, draw_anchors(batch, anchors, 0, range(len(rows))), depth).spans


@st.composite
def draft_spans(draw):
    """Draw pairs with padding and spare anchors, or any mask of the family with any anchors."""
    depth = draw(st.integers(1, 4))
    if draw(st.booleans()):
        sizes = st.lists(st.integers(1, 30) | st.integers(120, 700), min_size=1, max_size=6)
        rows, length = draw(st.lists(sizes, min_size=1, max_size=3)), draw(st.integers(2, 700))
        return pairs_with_drafts(rows, length, draw(st.integers(1, 90)), depth, draw(st.booleans()))
    spans = draw(family_spans())
    anchors = draw(st.lists(st.integers(0, spans.shape[1] - 1), min_size=1, max_size=60))
    return torch.cat([spans, spans[:, anchors].repeat_interleave(depth, dim=1)], dim=1)


@settings(seeded, max_examples=60)
@given(draft_spans(), st.sampled_from([(1, 1), (2, 2), (2, 1), (6, 2)]), st.booleans())
def test_bands_give_the_gradients_of_the_reference(spans, heads, as_megatron):
    options = {"heads": heads, "as_megatron": as_megatron}
    with gpu_methods():
        actual = results("tiled", spans, **options)
    torch.testing.assert_close(actual, results("reference", spans, **options))
    assert not any(gradient[:, :, spans.max() :].any() for gradient in actual[2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_pass_the_start_up_check_and_repeat_bit_for_bit(dtype):
    spans = with_drafts(torch.cat([long_spans(mask, 600) for mask in ("causal", "packed")]))
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, 2, 2, spans.shape[1], 64, generator=generator).to(dtype)
    with gpu_methods():
        assert find_fault_on("tiled", values.unbind(), spans) is None
        first, second = (results("tiled", spans, heads=(4, 2), dtype=dtype) for _ in range(2))
    assert all(map(torch.equal, first, second))


@settings(seeded, max_examples=15)
@given(draft_spans())
def test_the_cpu_kernels_match_the_reference(spans):
    assert_matches_the_reference(spans)
    torch.testing.assert_close(results("softmax", spans), results("reference", spans))


def test_triton_matches_the_reference(with_triton):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := KERNELS["triton"].obstacle(Workload(device, torch.half, 64)):
        pytest.skip(obstacle)
    spans = with_drafts(long_spans("packed", 200))
    values = torch.randn(4, 1, 1, spans.shape[1], 64, generator=torch.Generator().manual_seed(0))
    assert find_fault_on("triton", values.to(device, torch.half).unbind(), spans) is None


@pytest.mark.parametrize("mask", WITHOUT_BLOCKS)
def test_flex_visits_the_blocks_with_visible_keys_and_no_others(mask):
    spans = with_drafts(long_spans(mask, 1024))
    blocks, key = flex.block_mask(planned(spans)), torch.arange(spans.shape[1])
    dense = (spans[..., :1] <= key) & (key < spans[..., 1:])
    dense = dense.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    full = marked(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    assert torch.equal(full, dense.all(dim=(2, 4)))
    assert torch.equal(full | marked(blocks.kv_num_blocks, blocks.kv_indices), dense.any((2, 4)))


@settings(seeded, max_examples=150 if torch.cuda.is_available() else 10)
@given(draft_spans())
def test_tiled_matches_the_reference_in_fp16(spans):
    """Errors count against the inputs' size of 1, even where the gradient is smaller.

    A query with one key has no gradient, and one with two may have almost none. The rounding of
    the output to fp16 remains: exact arithmetic with that rounding alone exceeds 0.4% of such a
    gradient in one draw out of nine.
    """
    generator, has_gpu = torch.Generator().manual_seed(0), torch.cuda.is_available()
    values = torch.randn(4, len(spans), 2, spans.shape[1], 64, generator=generator).half()
    with nullcontext() if has_gpu else gpu_methods():
        actual = attend("tiled", (values.cuda() if has_gpu else values).unbind(), spans, True)
    expected = attend("reference", values.float().unbind(), spans, True)
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.cpu() - wanted).abs().max() <= 4e-3 * max(1, wanted.abs().max())
