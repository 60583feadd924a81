import itertools
import random
from collections import Counter

import pytest
import torch

from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

EOD = 0
ROW = torch.tensor([5, 6, 7, 8, 9, EOD, EOD, 1, 2, 3, 4, 5, 6, 7, 8])  # 6, 1 and 8 tokens
PACKED = {"eod_id": EOD, "reset_attention_mask": True}


def draws(objective, count=400, seed=1):
    return [objective.draw_prefixes(ROW, seed, index) for index in range(count)]


@pytest.mark.parametrize(
    ("block_size", "ranges"),
    [(1, [(1, 5), (1, 1), (1, 7)]), (2, [(2, 4), (2, 2), (2, 6)]), (4, [(4, 4)] * 3)],
)
def test_uniform_prefixes_cover_exactly_their_range(block_size, ranges):
    per_document = zip(*draws(PrefixLM(block_size=block_size, **PACKED)), strict=True)
    for lengths, (low, high) in zip(per_document, ranges, strict=True):
        counts = Counter(lengths)
        assert sorted(counts) == list(range(low, high + 1))
        assert max(counts.values()) < 2 * min(counts.values())


def test_a_row_is_one_document_by_default():
    assert {tuple(p) for p in draws(PrefixLM(eod_id=EOD))} == {(n,) for n in range(1, len(ROW))}


def test_a_fixed_length_is_capped_so_that_short_documents_keep_a_target():
    assert draws(PrefixLM(6, **PACKED), 2) == [[5, 1, 6]] * 2
    assert draws(PrefixLM(1, block_size=2, **PACKED), 1) == [[2, 2, 2]]
    assert PrefixLM(99).batch(ROW[None], draws(PrefixLM(99), 1)).loss_mask.sum() == 1


def test_a_last_document_without_an_input_gets_no_prefix():
    assert PrefixLM(2, **PACKED).draw_prefixes(torch.tensor([1, 2, EOD, 3]), 0, 0) == [2]


def test_the_causal_fraction_is_the_share_without_a_prefix():
    assert draws(PrefixLM("none", block_size=2), 2) == [[2], [2]]
    assert draws(PrefixLM(5, causal_fraction=0.25)).count([1]) == pytest.approx(100, abs=25)
    assert draws(PrefixLM(5, causal_fraction=1)) == [[1]] * 400


def test_prefixes_depend_on_the_seed_and_the_index_alone():
    objective = PrefixLM(**PACKED)
    expected = draws(objective, 20)
    random.seed(7)
    torch.manual_seed(7)
    before = random.getstate(), torch.get_rng_state().tolist()
    assert [objective.draw_prefixes(ROW, 1, i) for i in reversed(range(20))] == expected[::-1]
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    other = draws(objective, 20, seed=2)
    assert other != expected and other[:-1] != expected[1:]


@pytest.mark.parametrize(
    ("attention", "positions", "loss"), list(itertools.product([False, True], repeat=3))
)
def test_each_end_of_document_switch_has_its_own_effect(attention, positions, loss):
    objective = PrefixLM(
        eod_id=EOD, reset_attention_mask=attention, reset_position_ids=positions, eod_mask_loss=loss
    )
    batch = objective.batch(torch.tensor([[1, 2, EOD, 3, 4, 5, 6]]), [2])
    starts, ends = batch.spans[0].T.tolist()
    assert starts == ([0, 0, 0, 3, 3, 3] if attention else [0] * 6)
    assert ends == ([2, 2, 3, 5, 5, 6] if attention else [2, 2, 3, 4, 5, 6])
    assert batch.position_ids[0].tolist() == ([0, 1, 2] * 2 if positions else [0, 1, 2, 3, 4, 5])
    assert batch.loss_mask[0].tolist() == [0, 1, not (attention or loss), not attention, 1, 1]


def test_eod_mask_loss_drops_every_label_of_a_block_that_lies_in_a_later_document():
    objective = PrefixLM(block_size=2, eod_id=EOD, eod_mask_loss=True)
    batch = objective.batch(torch.tensor([[1, 2, 3, EOD, 4, 5, 6, 7]]), None)
    assert batch.loss_mask[0].tolist() == [1, 1, 0, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"prefix_length": 0}, "--prefix-length"),
        ({"prefix_length": "half"}, "--prefix-length"),
        ({"block_size": 0}, "--block-size"),
        ({"causal_fraction": 1.5}, "--causal-fraction"),
        ({"causal_fraction": float("nan")}, "--causal-fraction"),
    ],
)
def test_a_bad_value_names_its_flag(fields, flag):
    with pytest.raises(UsageError, match=flag):
        PrefixLM(**fields)
