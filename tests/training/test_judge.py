"""The rule that tells a divergence from a spike, on made-up curves."""

import json
import math
import random

import pytest

from megatron_ext.training.health.judge import Judge
from megatron_ext.training.health.way_back import Rollback, plan_rollback, within_the_run

PATIENCE, GUESSING = 20, math.log(50_000)


def findings(losses, norms=None, judge=None):
    judge = judge or Judge(PATIENCE, GUESSING)
    norms = norms or [1.0] * len(losses)
    found = (judge.judge(n, *pair) for n, pair in enumerate(zip(losses, norms, strict=True), 1))
    return [(step, finding) for step, finding in enumerate(found, 1) if finding]


def healthy(draw, steps):
    """A falling loss with noise of any size, and sometimes a second kind of batch."""
    noise, share, gap = 10 ** draw.uniform(-3, 0), draw.choice([0, 0.02, 0.1, 0.5]), draw.random()
    return [
        (2 + 9 / (1 + step / 30)) * draw.lognormvariate(0, noise / 3)
        + 4 * gap * (draw.random() < share)
        for step in range(steps)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_a_healthy_curve_never_diverges_and_any_blow_up_does(seed):
    draw = random.Random(seed)
    losses = healthy(draw, 600)
    assert "diverged" not in dict(findings(losses)).values()
    at = draw.randrange(1, 500)
    found = findings([*losses[:at], *(100 * loss for loss in losses[at:])])
    (step,) = [step for step, finding in found if finding == "diverged"]
    assert at < step <= at + PATIENCE


@pytest.mark.parametrize("seed", range(10))
def test_a_judge_that_is_stored_and_read_back_decides_alike(seed):
    draw = random.Random(seed)
    losses = healthy(draw, 200)
    losses[100:125] = [draw.choice([30.0, 3.0, 30.0, math.nan]) for _ in range(25)]
    whole, judge = Judge(PATIENCE, GUESSING), Judge(PATIENCE, GUESSING)
    for step, loss in enumerate(losses, 1):
        stored = json.loads(json.dumps(judge.record(), allow_nan=False))
        judge = Judge.from_record(PATIENCE, GUESSING, stored)
        assert judge.judge(step, loss, loss) == whole.judge(step, loss, loss)
    assert judge == whole


def test_a_spike_recovers_and_holds_back_trust_until_then():
    judge = Judge(PATIENCE, GUESSING)
    assert findings([2.0] * 50 + [5.0] * 19 + [2.0] * 18, judge=judge) == [(51, "spike")]
    assert judge.trusted_step == 40
    assert judge.judge(88, 2.0, 1.0) == "recovered"
    for step in range(89, 99):
        judge.judge(step, 2.0, 1.0)
    assert judge.trusted_step == 88


def test_a_loss_that_stays_up_diverges_although_it_becomes_the_history():
    assert findings([2.0] * 50 + [2.4] * 200) == [(51, "spike"), (70, "diverged")]


def test_a_climb_too_slow_to_stand_out_diverges():
    found = findings([2.0] * 50 + [2 + step / 500 for step in range(1000)])
    assert [finding for _, finding in found] == ["spike", "diverged"] and found[-1][0] < 700


def test_a_large_gradient_alone_is_a_spike_and_no_divergence():
    found = findings([2.0] * 150, [1.0] * 100 + [50.0] * 50)
    assert [finding for _, finding in found] == ["spike", "recovered"] and found[0][0] == 101


def test_one_overflow_of_the_forward_pass_recovers_and_four_do_not():
    assert findings([2.0] * 30 + [math.nan] + [2.0] * 9) == [(31, "spike"), (36, "recovered")]
    assert findings([2.0] * 30 + [math.nan] * 9) == [(31, "spike"), (34, "diverged")]


def test_an_easy_first_batch_or_a_start_worse_than_guessing_is_no_spike():
    assert findings([0.1] + [3.0, 4.0] * 30) == findings([25.0, 30.0, 20.0] + [9.0] * 30) == []


@pytest.mark.parametrize(
    ("tail", "is_bad"), [([5.0], False), ([5.0] * 5, True), ([500.0], True), ([math.inf], True)]
)
def test_the_end_of_a_run_needs_less_evidence(tail, is_bad):
    judge = Judge(PATIENCE, GUESSING)
    findings([2.0] * 30 + tail, judge=judge)
    assert judge.ends_badly(tail[-1]) == is_bad


def test_tries_at_one_place_widen_and_a_new_place_starts_anew():
    first = plan_rollback(100, 120, 139, PATIENCE, [])
    second = plan_rollback(100, 140, 159, PATIENCE, [first])
    assert (first, second) == (Rollback(100, 115, 139, 1), Rollback(100, 130, 179, 2))
    assert plan_rollback(400, 402, 402, PATIENCE, [first, second]) == Rollback(400, 401, 421, 1)
    assert within_the_run(first, 120, 130).last_skipped == 125
    assert within_the_run(first, 120, 124) is None
