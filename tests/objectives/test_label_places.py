"""A sample may say where each label comes from, and the leak check holds it to that."""

import copy
import pickle
from dataclasses import dataclass, replace

import pytest
import torch
from megatron.core.datasets.utils import Split

from megatron_ext.data import dataset
from megatron_ext.masks import NOWHERE, Batch, build_batch
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.checks import SampleError
from megatron_ext.objectives.custom import Custom

ROW, MASK = 12, 99
DRAFTS = [(5, 1), (5, 3), (9, 2)]  # each anchor and how far ahead it asks; the last leaves the row
LENGTH = ROW + len(DRAFTS)
TEXT = torch.arange(1, LENGTH + 2)


def with_drafts(text=TEXT, prefix=4, **options):
    """Build a row, followed by positions that have an anchor's span and a later label."""
    row = build_batch(text[None, : ROW + 1], [prefix], **options)
    anchors, ahead = torch.tensor(DRAFTS).T
    drafts = Batch(
        tokens=torch.full((1, len(DRAFTS)), MASK),
        position_ids=row.position_ids[:, anchors] + ahead,
        labels=row.labels[:, anchors + ahead],
        loss_mask=row.loss_mask[:, anchors + ahead],
        spans=row.spans[:, anchors],
    )
    places = torch.cat([torch.arange(ROW), anchors + ahead]) + options.get("block_size", 1)
    batch = Batch(*(torch.cat(pair, dim=1) for pair in zip(row, drafts, strict=True)))
    return batch.with_label_places(places.masked_fill(places >= ROW, NOWHERE)[None])


def as_a_users_objective(batch, block=1):
    class Drafting:
        name, block_size = "drafting", block

        def sample(self, row):
            return batch

    return replace(Custom.adapt(Drafting()), eod_id=0)


def as_a_file_of_the_package(batch, block=1):
    @dataclass(frozen=True)
    class Drafting(Objective):
        name, block_size = "drafting", block

        def samples(self, rows, length, seed, indices):
            return batch

    return Drafting()


@pytest.fixture(params=[as_a_users_objective, as_a_file_of_the_package])
def load(request):
    """Check a batch as the start of a run does, and return the sample that the loader gives."""

    def load(batch, block=1):
        objective, rows = request.param(batch, block), [{"row": TEXT.numpy()}]
        samples = dataset.Samples(rows, Split.valid, objective, LENGTH, seed=0, period=1)
        dataset._check_samples(samples)
        return samples.__getitems__([0])[0]

    return load


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TEXT, {}),
        (TEXT, {"block_size": 2}),
        (torch.ones_like(TEXT), {}),
        (torch.tensor([7, 7, 7, 7, 7, 7, 7, 7, 0, 7, 7, 7, 7]), {"eod_id": 0, "prefix": 2}),
    ],
    ids=["distinct", "blocks", "repeated", "packed"],
)
def test_drafts_pass_and_the_step_gets_a_plain_batch(load, text, options):
    batch = with_drafts(text, **options)
    sample = load(batch, options.get("block_size", 1))
    assert type(sample) is Batch
    assert all(torch.equal(got, given[0]) for got, given in zip(sample, batch, strict=True))


def test_a_draft_that_sees_its_label_is_refused(load):
    batch = with_drafts()
    batch.spans[0, 13, 1] = 9  # up to its label, which is at 9
    load(batch)
    batch.spans[0, 13, 1] = 10
    with pytest.raises(SampleError, match="lets position 13 see its label:"):
        load(batch)


def leaking_through_the_prefix():
    """Let position 0 see position 7, and score only the draft whose label lies there."""
    batch = with_drafts()
    batch.spans[0, 0, 1] = 8
    return batch._replace(loss_mask=(torch.arange(LENGTH) == 12).float()[None])


def test_a_draft_that_sees_its_label_through_another_position_is_refused(load):
    with pytest.raises(SampleError, match="lets position 12 see its label, through"):
        load(leaking_through_the_prefix())


def test_a_position_outside_its_own_span_still_sees_its_own_token(load):
    batch = with_drafts()
    batch.tokens[0, 13], batch.label_places[0, 13] = batch.labels[0, 13], 13
    with pytest.raises(SampleError, match="position 13 see its label, which is its own token"):
        load(batch)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        *((at, f"label of position 12 at {at}, which does not") for at in (11, 13, LENGTH, -2)),
        (NOWHERE, "lets position 12 see its label at 7"),
    ],
)
def test_a_wrong_place_cannot_hide_a_leak(load, place, message):
    batch = leaking_through_the_prefix()
    batch.label_places[0, 12] = place
    with pytest.raises(SampleError, match=message):
        load(batch)


@pytest.mark.parametrize("spoil", [torch.Tensor.int, torch.Tensor.tolist, torch.Tensor.squeeze])
def test_malformed_places_are_refused(load, spoil):
    batch = with_drafts()
    with pytest.raises(SampleError, match=r"label places as a torch.int64 tensor \[1, 15\]"):
        load(batch.with_label_places(spoil(batch.label_places)))


def test_a_batch_with_places_still_has_five_fields_and_its_copies_keep_them():
    batch = with_drafts()
    tokens, position_ids, labels, loss_mask, spans = batch
    assert Batch(tokens, position_ids, labels, loss_mask, spans).label_places is None
    copies = batch._replace(tokens=labels), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))
    assert all(torch.equal(each.label_places, batch.label_places) for each in copies)
