"""Seeded properties of rows with drafts: what a draft is, and that it never sees its label."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_ext.masks import visible_keys
from megatron_ext.models import build_model
from megatron_ext.models.drafter import is_drafter
from megatron_ext.objectives.documents import Documents
from megatron_ext.objectives.drafts import append_drafts
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM

END, VOCABULARY, ROWS = 0, 200, 3


def case(seed):
    """An objective, a length, and rows in which no token but the end token occurs twice."""
    draw = random.Random(seed)
    length = draw.randint(6, 40)
    drafts = {"draft_tokens": draw.randint(1, 4), "draft_anchors": draw.randint(1, length)}
    texts = [draw.sample(range(1, VOCABULARY), 2 * length + 1) for _ in range(ROWS)]
    if seed % 3 == 0:
        rows = []
        for text in texts:
            sizes = np.array([draw.randint(2, 1 + length // 3) for _ in range(draw.randint(1, 3))])
            prompts = np.array([draw.randint(1, size - 1) for size in sizes])
            rows.append(Documents(np.array(text[: sizes.sum()]), sizes, prompts))
        return Pairs(draw.choice(["prompt", "none"]), **drafts), length, rows
    switches = [draw.random() < 0.5 for _ in range(3)]
    prefix = draw.choice(["uniform", "none", 3])
    objective = PrefixLM(prefix, 1, 0.2, *switches, eod_id=END if any(switches) else None, **drafts)
    rows = [[END if draw.random() < 0.1 else t for t in text[: length + 1]] for text in texts]
    return objective, length, torch.tensor(rows)


def sample(seed):
    objective, length, rows = case(seed)
    return objective, length, objective.samples(rows, length, seed, range(ROWS))


def leaks(batch):
    """Tell whether a scored position can learn of its label, over any number of layers."""
    positions = batch.tokens.shape[1]
    reach = (visible_keys(batch.spans, positions) | torch.eye(positions, dtype=torch.bool)).float()
    for _ in range(positions.bit_length()):
        reach = (reach @ reach).clamp(max=1)
    holds_label = batch.tokens[:, None] == batch.labels[..., None]
    is_scored = (batch.loss_mask != 0) & (batch.labels != END)
    return bool((reach.bool() & holds_label)[is_scored].any())


@pytest.mark.parametrize("seed", range(60))
def test_a_draft_is_its_anchor_asking_for_a_later_label_that_it_cannot_see(seed):
    objective, length, batch = sample(seed)
    plain = replace(objective, draft_tokens=0).samples(case(seed)[2], length, seed, range(ROWS))
    assert batch.tokens.shape == (ROWS, objective.positions(length)) and not leaks(batch)
    assert all(torch.equal(x[:, :length], y) for x, y in zip(batch, plain, strict=True))
    assert batch.spans.max() <= length and batch.position_ids.max() < length
    sources = replace(objective, draft_labels="model").label_sources(batch)
    for row in range(ROWS):
        tokens, ids, labels, weights, spans = (field[row].tolist() for field in batch)
        seen = set()
        for at in (at for at in range(length, len(tokens)) if weights[at]):
            depth, anchor = -tokens[at], spans[at][1] - 1
            assert depth == (at - length) % objective.draft_tokens + 1
            assert spans[at] == spans[anchor] and spans[anchor + depth][0] == spans[anchor][0]
            assert ids[at] == ids[anchor] + depth == ids[anchor + depth]
            assert all(weights[anchor : anchor + depth + 1]) and weights[at] == 0.25
            assert labels[at] == labels[anchor + depth] and sources[row, at] == anchor + depth
            assert (anchor, depth) not in seen
            seen.add((anchor, depth))
        useful = [
            at
            for at in range(length - 1)
            if weights[at] and weights[at + 1] and ids[at + 1] == ids[at] + 1
            if spans[at][0] == spans[at + 1][0]
        ]
        assert len({anchor for anchor, _ in seen}) == min(len(useful), objective.draft_anchors)


def test_the_leak_check_sees_a_draft_that_looks_too_far():
    batch = append_drafts(
        PrefixLM("none").batch(torch.arange(1, 10)[None], [1]), torch.tensor([[2]]), 2
    )
    assert not leaks(batch)
    batch.spans[0, 8, 1] += 2
    assert leaks(batch)


def test_anchors_depend_on_the_seed_and_the_index_alone_and_cover_the_row():
    objective, rows = PrefixLM("none", draft_tokens=1), torch.arange(17).repeat(400, 1)
    anchors = objective.samples(rows, 16, 0, range(400)).spans[:, 16:, 1] - 1
    alone = objective.samples(rows[:1], 16, 0, [7]).spans[0, 16:, 1] - 1
    other = objective.samples(rows, 16, 1, range(400)).spans[:, 16:, 1] - 1
    assert torch.equal(alone, anchors[7]) and not torch.equal(other, anchors)
    counts = anchors.flatten().bincount()
    assert len(counts) == 15 and counts.min() > 30  # of 53 that are expected


@pytest.mark.parametrize("seed", range(8))
def test_a_rows_own_logits_are_those_of_a_model_without_drafts(seed):
    objective, length, batch = sample(seed)
    shape = {"num_layers": 2, "hidden_size": 32, "vocab_size": VOCABULARY, "seq_length": length}
    shape |= {"position_embedding_type": "rope", "swiglu": True} if seed % 2 else {}
    rank = 4 * (seed < 4)
    drafts = {"draft_tokens": objective.draft_tokens, "draft_adapter_rank": rank}
    plain, model = (build_model("tiny", seed=0, **shape, **each) for each in ({}, drafts))
    own = [parameter for name, parameter in model.named_parameters() if is_drafter(name)]
    assert sum(map(torch.numel, own)) == model.shape.drafter_parameters
    expected = plain(*(x[:, :length] for x in (batch.tokens, batch.position_ids, batch.spans)))
    found = []
    for _ in range(2):
        for parameter in own:
            parameter.data.normal_()
        found.append(model(batch.tokens, batch.position_ids, batch.spans))
    torch.testing.assert_close(found[0][:, :length], expected, rtol=0, atol=1e-6)
    assert torch.equal(found[0][:, :length], found[1][:, :length])
    assert not torch.isclose(found[0], found[1])[:, length:, :VOCABULARY].all(-1).any()
    found[1][..., :VOCABULARY].sum().backward()
    learns = {name for name, each in model.named_parameters() if each.grad is not None}
    assert learns == {name for name, _ in model.named_parameters() if is_drafter(name) or not rank}


def test_the_models_own_choices_can_label_the_drafts():
    objective, length, batch = sample(1)
    drafts = {"draft_tokens": objective.draft_tokens, "init_method_std": 0.5}
    model = build_model("tiny", num_layers=1, vocab_size=5000, seq_length=length, **drafts)
    sources = replace(objective, draft_labels="model").label_sources(batch)
    inputs = (batch.tokens, batch.position_ids, batch.spans)
    choices = model(*inputs).argmax(-1).gather(1, sources.clamp(min=0))
    labels = torch.where(sources >= 0, choices, batch.labels)
    found = model(*inputs, labels=batch.labels, loss_mask=batch.loss_mask, label_sources=sources)
    assert not torch.equal(labels, batch.labels)
    assert torch.equal(found, model(*inputs, labels=labels, loss_mask=batch.loss_mask))


def test_a_share_of_the_rows_of_pairs_is_read_causally():
    rows, indices = [Documents(np.arange(9), np.array([5, 4]), np.array([3, 2]))] * 200, range(200)
    both, causal, mixed = (
        each.samples(rows, 8, 0, indices)
        for each in (Pairs(), Pairs("none"), Pairs(causal_fraction=0.25))
    )
    is_causal, has_prefix = ((mixed.spans == x.spans).flatten(1).all(1) for x in (causal, both))
    assert torch.equal(is_causal, ~has_prefix) and 30 < is_causal.sum() < 70
    assert torch.equal(mixed.loss_mask, both.loss_mask)
