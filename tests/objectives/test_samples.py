"""Properties of every objective's samples: no leak, nothing lost, and the asked noise rate."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.data.packing import pack_pairs
from megatron_ext.masks import build_batch, visible_keys
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.custom import Custom
from megatron_ext.objectives.documents import Documents
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.objectives.span_corruption import SpanCorruption
from megatron_ext.objectives.text_to_text import TextToText
from megatron_ext.objectives.ul2 import UL2
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import members

EXAMPLE = Path(__file__).parents[2] / "examples" / "fill_in_the_middle.py"
FIM = runpy.run_path(str(EXAMPLE))["FillInTheMiddle"]
END, SPECIAL = 0, 100_000  # the text counts up from 1, so a token tells where it came from
OBJECTIVES = [PrefixLM(), PrefixLM(block_size=3), Pairs(), Pairs("none"), SpanCorruption()]
OBJECTIVES += [SpanCorruption("none", rate=0.5, mean_span=1), UL2(), Custom.adapt(FIM())]
OBJECTIVES += [TextToText()]
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
lengths, seeds = st.integers(8, 150), st.integers(0, 2**31)


def ready(objective, length):
    ids = {name: SPECIAL + at for at, name in enumerate(objective.special_tokens(length))}
    return replace(objective, eod_id=END, special_ids=ids) if ids else objective


def some_pairs(length, seed):
    draw = np.random.default_rng(seed)
    sizes = draw.integers(1, length // 2 + 1, 20)
    sizes = sizes[sizes.cumsum() <= length]
    return Documents(np.arange(1, (sizes + 1).sum() + 1), sizes + 1, draw.integers(1, sizes + 1))


def samples(objective, length, seed, indices=range(3)):
    rows = torch.arange(1, objective.row_length(length) + 1).repeat(len(indices), 1)
    if objective.reads_pairs:
        rows = [some_pairs(length, seed + index) for index in indices]
    return objective.samples(rows, length, seed, indices)


def leaks(batch):
    """Whether a scored label of the text is among the tokens that any number of layers reach."""
    reach = visible_keys(batch.spans, batch.tokens.shape[1]).float()
    for _ in range(8):
        reach = (reach + reach @ reach).clamp(max=1)
    is_text = (batch.labels != END) & (batch.labels < SPECIAL) & (batch.loss_mask > 0)
    holds_label = batch.tokens[:, None, :] == batch.labels[:, :, None]
    sees_ahead = reach.triu(1).bool().any(-1) & (batch.loss_mask > 0)
    return bool((holds_label & reach.bool())[is_text].any()), bool(sees_ahead.any())


def rebuilt(batch, row):
    """Put each span of the target back in place of its sentinel. Also count spans and noise."""
    ids = [*batch.tokens[row].tolist(), int(batch.labels[row, -1])]
    cut = int(batch.loss_mask[row].argmax()) + 1
    assert ids[cut - 1] == ids[-1] == END and batch.loss_mask[row, cut - 1 :].all()
    spans = {}
    for token in ids[cut:-1]:
        if token >= SPECIAL:
            span = spans[token] = []
        else:
            span.append(token)
    assert all(spans.values()) and list(spans) == [t for t in ids[:cut] if t in spans]
    text = [t for token in ids[: cut - 1] for t in spans.get(token, [token]) if t < SPECIAL]
    return text, len(spans), sum(map(len, spans.values()))


def test_every_objective_is_tested_here():
    assert {each.name for each in OBJECTIVES} == members(Objective).keys()


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
@seeded
@given(lengths, seeds)
def test_no_scored_position_sees_its_label_and_the_index_decides(objective, length, seed):
    objective = ready(objective, length)
    batch = samples(objective, length, seed)
    assert leaks(batch) == (False, objective.block_size > 1) and batch.loss_mask.any(1).all()
    alone = samples(objective, length, seed, [2])
    assert all(torch.equal(one[0], many[2]) for one, many in zip(alone, batch, strict=True))


def test_the_leak_check_can_fail():
    batch = samples(ready(SpanCorruption(), 30), 30, 0)
    batch.spans[:, 0, 1] = 30  # only an unscored position sees the target
    assert leaks(batch) == (True, True)


@pytest.mark.parametrize(
    "objective", [SpanCorruption(), SpanCorruption("none", rate=0.5, mean_span=1), UL2()]
)
@seeded
@given(lengths, seeds)
def test_the_text_can_be_rebuilt(objective, length, seed):
    objective = ready(objective, length)
    batch = samples(objective, length, seed)
    for row in range(3):
        text, spans, _ = rebuilt(batch, row)
        assert text == list(range(1, len(text) + 1))
        assert len(text) + 2 * spans + 2 + (objective.name == "ul2") == length + 1


@pytest.mark.parametrize("length", [64, 2048])
@pytest.mark.parametrize(
    ("objective", "rate", "mean_span"),
    [
        (SpanCorruption(), 0.15, 3),
        (SpanCorruption(rate=0.4, mean_span=5), 0.4, 5),
        (UL2(mixture="X:64:0.5"), 0.5, 64),
        (UL2(mixture="S:0.25"), 0.25, None),
    ],
)
def test_the_noise_is_as_asked(objective, rate, mean_span, length):
    count = 100 if mean_span else 600
    batch = samples(ready(objective, length), length, 1, range(count))
    texts, spans, noise = zip(*(rebuilt(batch, row) for row in range(count)), strict=True)
    tolerance = 0.02 if mean_span else 0.06
    assert sum(noise) / sum(map(len, texts)) == pytest.approx(rate, rel=tolerance)
    if mean_span and length == 2048:
        assert sum(noise) / sum(spans) == pytest.approx(mean_span, rel=0.03)
    assert len(batch.tokens.unique(dim=0)) > 20


def test_ul2_draws_its_denoisers_by_weight():
    objective = ready(UL2(mixture="R:3:0.15,S:0.25:2,X:8:0.5:5"), 32)
    groups = objective.group_rows(samples(objective, 32, 0, range(1000)))
    assert objective.loss_groups == ["R", "S", "X"] and (groups.sum(1) == 1).all()
    assert groups.float().mean(0).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.04)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SpanCorruption(rate=15), "--noise-density 15 "),
        (lambda: SpanCorruption(rate=0.9), "the mean span must be at least 9"),
        (lambda: SpanCorruption(mean_span=float("nan")), "the mean span"),
        (lambda: UL2(mixture="R:3"), "--denoisers cannot read 'R:3'"),
        (lambda: UL2(mixture="Q:3:0.1"), "cannot read"),
        (lambda: UL2(mixture="R:0:0.1"), "the mean span"),
        (lambda: UL2(mixture="S:0.2:0"), "a weight above 0"),
        (lambda: UL2.from_flags({}, 0, 7), "needs --seq-length 8"),
        (lambda: Pairs(5), "--prefix-length 5 does not apply"),
        (lambda: Custom.adapt(FIM), "must be an instance"),
    ],
)
def test_impossible_settings_are_refused(build, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        build()


def test_a_prompt_is_framed_as_in_training():
    objective = ready(UL2(), 32)
    ids = objective.special_ids
    gap, regular, sequential, extreme = map(ids.get, ("<extra_id_0>", "[NLU]", "[S2S]", "[NLG]"))
    assert objective.prompt([5, 6]) == [sequential, 5, 6, gap, END]
    assert objective.prompt([5, gap, 6]) == [regular, 5, gap, 6, END]
    assert objective.prompt([extreme, gap, 6, END]) == [extreme, gap, 6, END]
    objective = ready(UL2(mixture="S:0.25"), 32)
    batch = samples(objective, 32, 0)
    prefix = batch.tokens[0, : batch.spans[0, 0, 1]].tolist()
    assert objective.prompt(prefix[1:-2]) == prefix


@seeded
@given(lengths, seeds)
def test_each_packed_pair_is_as_if_alone(length, seed):
    pairs = some_pairs(length, seed)
    batch, causal = (Pairs(how).samples([pairs], length, 0, [0]) for how in ("prompt", "none"))
    first = 0
    for ids, prefix in zip(np.split(pairs.tokens, pairs.lengths.cumsum()), pairs[2], strict=False):
        alone = build_batch(torch.tensor(ids)[None], [prefix])
        for found, wanted in zip(batch, alone._replace(spans=alone.spans + first), strict=True):
            assert torch.equal(found[:, first : first + len(ids) - 1], wanted)
        first += len(ids) - 1
    assert not batch.loss_mask[0, first:].any() and all(map(torch.equal, batch[:4], causal[:4]))
    assert causal.spans[0, :, 1].tolist() == list(range(1, length + 1))


@seeded
@given(st.lists(st.integers(1, 40), max_size=60), st.integers(1, 50), seeds)
def test_packing_places_each_pair_that_fits_once(sizes, length, seed):
    sizes = np.array(sizes, np.int32)
    order, bounds = pack_pairs(sizes, length, seed)
    assert sorted(order) == list(np.flatnonzero(sizes <= length)) and bounds[-1] == len(order)
    assert all(0 < sizes[row].sum() <= length for row in np.split(order, bounds)[1:-1])


@pytest.mark.parametrize(("low", "high", "length"), [(10, 25, 64), (5, 200, 512), (20, 900, 2048)])
def test_short_pairs_waste_few_positions(low, high, length, monkeypatch):
    monkeypatch.setattr("megatron_ext.data.packing.WINDOW", 1000)
    sizes = np.random.default_rng(0).integers(low, high + 1, 3000)
    order, bounds = pack_pairs(sizes, length, 1)
    assert sorted(order) == list(range(3000)) and sizes.sum() > 0.97 * length * (len(bounds) - 1)


def widen(batch, position, end):
    batch.spans[0, position, 1] = end
    return batch


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: widen(b, 9, 11), "lets position 9 see its label:"),
        (lambda b: widen(b, 0, 9), "lets position 3 see its label, through"),
        (lambda b: widen(b, 0, 99), "must give position 0 a span"),
        (lambda b: b._replace(labels=b.tokens), "shift the labels"),
        (lambda b: b._replace(loss_mask=-b.loss_mask), "position 3 a finite weight"),
        (lambda b: b._replace(spans=b.spans.long()), "make it torch.int32 [16, 2]"),
        (lambda b: b.tokens, "must return a megatron_ext.masks.Batch"),
    ],
)
def test_each_sample_of_a_users_objective_is_checked(spoil, message):
    class Faulty:
        name, calls = "faulty", 0

        def sample(self, row):
            self.calls += 1
            batch = build_batch(row.tokens[None], [4])
            return spoil(batch) if self.calls == 3 else batch

    with pytest.raises(UsageError, match=f"the faulty objective .*{re.escape(message)}"):
        samples(replace(Custom.adapt(Faulty()), eod_id=END), 16, 0)
