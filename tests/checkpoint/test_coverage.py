"""The check of a save's plan: as exact as counting, and without comparing pairs of shards."""

import json
import random

import numpy as np
import pytest

from megatron_ext.bench.save_plan import simulated_plans
from megatron_ext.checkpoint.coverage import covers_once
from megatron_ext.checkpoint.tensors import UNFLATTENED, LinearSavePlanner, strategy
from megatron_ext.cli import main


def tiling(draw, offsets, sizes):
    axis = draw.randrange(len(sizes))
    if sizes[axis] < 2 or draw.random() < 0.2:
        return [(list(offsets), list(sizes))]
    cut, first, second, corner = draw.randrange(1, sizes[axis]), [*sizes], [*sizes], [*offsets]
    first[axis], second[axis], corner[axis] = cut, sizes[axis] - cut, offsets[axis] + cut
    return tiling(draw, offsets, first) + tiling(draw, corner, second)


def test_it_agrees_with_counting_each_element():
    draw, verdicts = random.Random(0), []
    for _ in range(1000):
        shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 3))]
        boxes = tiling(draw, [0] * len(shape), shape)
        for _ in range(draw.randrange(3)):  # a moved box keeps the volume right
            draw.choice(draw.choice(boxes))[draw.randrange(len(shape))] = draw.randrange(4)
        counts = np.zeros([9] * len(shape), int)
        counts[tuple(map(slice, shape))] = -1
        for offsets, sizes in boxes:
            counts[tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))] += 1
        verdicts.append(covers_once(shape, boxes))
        assert verdicts[-1] == (not counts.any())
    assert 300 < sum(verdicts) < 700


def test_a_plan_with_a_rank_missing_or_twice_is_refused():
    plans = simulated_plans(14, layers=2)
    for wrong in (plans[1:], [*plans, plans[3]], [plans[1], *plans[1:]]):
        with pytest.raises(ValueError, match="overlap or leave a gap"):
            LinearSavePlanner().create_global_plan(wrong)


def test_only_stock_megatron_compares_pairs_for_the_same_plan(monkeypatch):
    from megatron.core.dist_checkpointing.strategies import global_plan_validation

    plans, compared = simulated_plans(14, layers=2), []
    monkeypatch.setattr(global_plan_validation, "check_box_overlap", lambda *x: compared.append(x))
    ours = LinearSavePlanner().create_global_plan(plans)
    assert not compared
    assert ours == strategy.MCoreSavePlanner(**UNFLATTENED).create_global_plan(plans)
    assert compared


def test_the_benchmark(capfd):
    command = ["bench", "save-plan", "--num-layers", "1", "--rounds", "1"]
    assert main([*command, "--json"]) == 0
    small, large = json.loads(capfd.readouterr().out)["rows"]
    assert (small["ranks"], large["ranks"]) == (64, 640)
    assert large["shards"] > 5 * small["shards"]
    assert main([*command, "--ranks", "4"]) == 0
    assert main([*command, "--ranks", "3"]) == 2
