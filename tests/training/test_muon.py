"""Muon against an independent implementation, and the same run in every layout."""

import math

import pytest
import torch
from gradients import assert_same_gradients, stored_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import PACKED, assert_same_run, records, refusal, train, weights

from megatron_ext.config.optimizers import MUON_COEFFICIENTS
from megatron_ext.optimizers.muon import LIFT, Matrix, deal, orthogonalize

slow = pytest.mark.slow
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --ffn-hidden-size 48"""
MUON = f"{PACKED} {LLAMA} --optimizer muon --num-layers 2"
RATE, DECAY = 1e-2, 0.1


def by_singular_values(matrix, table=MUON_COEFFICIENTS["simple"], steps=5):
    """Newton-Schulz acts on each singular value alone, so this needs none of its matmuls."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for a, b, c in [*table, *table[-1:] * steps][:steps]:
        values = a * values + b * values**3 + c * values**5
    return (left * values) @ right


def logical_rows(key, split):
    """List the rows of each matrix in a stored weight: 2 groups of 2 Q heads, K and V, of 8."""
    if "linear_qkv" in key:
        heads = torch.arange(64).view(2, 4, 8)
        parts = {"none": [heads], "heads": heads.view(8, 8)}
        return [x.flatten() for x in parts.get(split, [heads[:, :2], heads[:, 2], heads[:, 3]])]
    return torch.arange(96).chunk(2) if "linear_fc1" in key else [slice(None)]


def two_steps(folder, corpus, flags):
    """Yield each matrix's weights and momentum after the first and the second step."""
    constant = f"--lr {RATE} --lr-decay-style constant --lr-warmup-iters 0 --save-interval 1"
    train(folder, f"{MUON} {constant} --train-iters 2 {flags}", corpus=corpus)
    first, second = (stored_tensors(x, ("d", "o")) for x in sorted(folder.glob("*/iter_*")))
    for key in [key for key in first if key.startswith("decoder") and first[key].dim() == 3]:
        names = (key, f"optimizer.state.momentum_buffer.{key}")
        assert f"optimizer.state.exp_avg.{key}" not in first
        for layer in range(2):
            yield key, *(step[name][layer] for name in names for step in (first, second))


@pytest.mark.parametrize(
    ("flags", "split", "beta", "table", "scale"),
    [
        ("", "qkv", 0.9, "simple", lambda m, n: 0.2 * max(m, n) ** 0.5),
        (
            "--muon-no-split-qkv --muon-no-nesterov --muon-scale-mode unit_rms_norm "
            "--muon-coefficient-type quintic",
            *("none", 0, "quintic", lambda m, n: (m / n) ** 0.5),
        ),
        (
            "--muon-split-qkv-per-head --muon-momentum 0.95 --muon-scale-mode shape_scaling "
            "--muon-extra-scale-factor 3 --muon-coefficient-type polar_express",
            *("heads", 0.95, "polar_express", lambda m, n: 3 * max(1, m / n) ** 0.5),
        ),
    ],
    ids=["defaults", "whole", "heads"],
)
def test_the_update_is_that_of_the_definition(tmp_path, corpus, flags, split, beta, table, scale):
    checked = 0
    for key, before, after, old, new in two_steps(tmp_path, corpus, flags):
        direction = torch.lerp((new - beta * old) / (1 - beta), new, beta) if beta else new
        update = (before * (1 - RATE * DECAY) - after) / RATE
        for rows in logical_rows(key, split):
            part = direction[rows]
            expected = scale(*part.shape) * by_singular_values(part, MUON_COEFFICIENTS[table])
            assert (update[rows] - expected).norm() < 1e-3 * expected.norm(), key
            checked += 1
    assert checked == 2 * {"qkv": 7, "none": 5, "heads": 12}[split]


def test_the_default_update_is_torchs_and_has_adams_size(tmp_path, corpus):
    updates, errors = [], []
    for key, before, after, old, new in two_steps(tmp_path, corpus, ""):
        for rows in logical_rows(key, "qkv"):
            weight = torch.nn.Parameter(before[rows].clone())
            theirs = torch.optim.Muon([weight], RATE, DECAY, 0.9, adjust_lr_fn="match_rms_adamw")
            theirs.state[weight]["momentum_buffer"] = old[rows].clone()
            weight.grad = ((new - 0.9 * old) / 0.1)[rows]
            theirs.step()
            updates.append((after - before)[rows].flatten())
            errors.append((weight - after[rows]).flatten())
            assert 0.1 < updates[-1].square().mean().sqrt() / RATE < 0.25
    assert torch.cat(errors).norm() < 0.1 * torch.cat(updates).norm()  # torch's is in bf16


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(list(MUON_COEFFICIENTS)))
def test_any_shape_is_orthogonalized(rows, columns, name):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    stack = (LIFT * matrix / matrix.norm())[None].clone()
    orthogonalize(stack, MUON_COEFFICIENTS[name], 6)
    expected = by_singular_values(matrix, MUON_COEFFICIENTS[name], 6)
    assert (stack[0] / LIFT - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("fall", [0, 1, 8], ids=["flat", "as a gradient", "nearly of rank one"])
def test_fp16_neither_overflows_nor_loses_the_direction(fall):
    torch.manual_seed(0)
    matrix = torch.randn(128, 512) * torch.arange(1.0, 129)[:, None] ** -fall
    matrix = torch.linalg.qr(torch.randn(128, 128))[0] @ matrix
    stack = (LIFT * matrix / matrix.norm()).half()[None]
    orthogonalize(stack, MUON_COEFFICIENTS["simple"], 5)
    expected = by_singular_values(matrix)
    assert (stack[0] / LIFT - expected).norm() < (0.15 if fall == 8 else 0.02) * expected.norm()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 12), st.integers(1, 32), st.sampled_from([768, 4096, 12288]))
def test_the_ranks_share_the_matrices_evenly(layers, ranks, width):
    shapes = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)]
    matrices = [
        Matrix(str(number), (layer,), 0, 1, 1, shape)
        for layer in range(layers)
        for number, shape in enumerate(shapes)
    ]
    rounds = deal(matrices, range(ranks))
    assert sorted(each for owners in rounds for each in owners) == sorted(matrices)
    waited = 0
    for owners in rounds:
        owned = [[each for each in owners if owners[each] == rank] for rank in range(ranks)]
        waited += max(sum(each.work for each in own) for own in owned)
        held = max(sum(math.prod(each.shape) for each in own) for own in owned)
        assert held <= max(2**25, 4 * width**2)
    works = [each.work for each in matrices]
    assert waited <= 1.1 * sum(works) / ranks + 1.5 * max(works)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (MUON, [(3, "--sharding full"), (2, "TP 2"), (2, "--sharding none")]),
        pytest.param(MUON, [(6, "TP 2"), (4, "CP 2 PP 2"), (1, "")], marks=slow),
        pytest.param(
            "--optimizer muon --architecture encoder-decoder --num-layers 2",
            [(2, "TP 2"), (3, ""), (2, "PP 2")],
            marks=slow,
        ),
    ],
    ids=["few ranks", "many ranks", "encoder-decoder"],
)
def test_each_leg_may_have_another_layout(tmp_path, corpus, model, layouts):
    """The switch to prefixes lies in the second leg."""
    model += " --prefix-from 0.55"
    train(tmp_path / "one", f"{model} --sharding none", corpus=corpus)
    for ranks, flags in layouts:
        train(tmp_path / "legs", f"{model} {flags} --exit-interval 3", corpus=corpus, ranks=ranks)
    assert_same_run(records(tmp_path / "legs"), records(tmp_path / "one"))
    assert_same_gradients(tmp_path / "legs", tmp_path / "one", 1e-4)
    expected = weights(tmp_path / "one")
    torch.testing.assert_close(weights(tmp_path / "legs"), expected, rtol=0, atol=2e-4)


def test_what_it_cannot_do_is_refused_by_name(tmp_path, corpus):
    flags = f"{MUON} --muon-tp-mode blockwise --muon-coefficient-type aol --muon-momentum 1"
    message = refusal(tmp_path, f"{flags} --engine deepspeed", corpus=corpus)
    for words in ("tp-mode", "coefficient-type must be", "momentum must", "--optimizer muon"):
        assert words in message
