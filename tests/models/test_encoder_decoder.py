"""The encoder-decoder in one process: what sees what, and which work is done."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from megatron_ext.masks import Batch, build_batch, visible_keys
from megatron_ext.models import build_model, load_model, save_model
from megatron_ext.models.streams import DividedBatch, divide
from megatron_ext.ops import selfcheck
from megatron_ext.util.errors import UsageError

EOD, LENGTH = 0, 20
SMALL = {"hidden_size": 32, "vocab_size": 100, "init_method_std": 0.2, "seed": 0}
T5 = {"position_embedding_type": "relative", "normalization": "RMSNorm", "add_bias_linear": False}
T5 |= {"geglu": True, "scale_attention": False, "scale_output": True, "decoder_start_token_id": 7}
SHAPES = {
    "plain": {},
    "rotary": {"position_embedding_type": "rope", "num_query_groups": 2, "qk_layernorm": True},
    "t5": T5,
}


def small_model(shape="plain", **options):
    return build_model("tiny", architecture="encoder-decoder", **SMALL | SHAPES[shape] | options)


def packed_batch():
    tokens = torch.arange(1, LENGTH + 2).repeat(2, 1)
    tokens[0, [0, 8, 9]] = tokens[1, [12]] = EOD
    return build_batch(tokens, [[1, 3, 1, 5], [9, 2]], eod_id=EOD)


def losses(model, batch):
    return model(*batch[:2], batch.spans, labels=batch.labels, loss_mask=batch.loss_mask)


def gradients(model, batch):
    model.zero_grad()
    losses(model, batch).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def influence(model, batch, spans):
    """`[query, key]` over all rows: whether another token at `key` changes a logit at `query`."""
    count, rest = batch.tokens.numel(), (batch.position_ids, spans)
    changes = 50 * torch.eye(count, dtype=torch.int64).view(count, *batch.tokens.shape)
    usual = model(batch.tokens, *rest)
    found = [(model(batch.tokens + change, *rest) != usual).any(-1).flatten() for change in changes]
    return torch.stack(found, dim=1).cpu()


def allowed(batch):
    """What the decoder alone would see, at the positions that predict anything."""
    predicts = batch.spans[..., 1] == torch.arange(1, LENGTH + 1)
    return torch.block_diag(*visible_keys(batch.spans, LENGTH) & predicts[..., None])


@pytest.mark.parametrize(
    ("shape", "kernel"), [("plain", "tiled"), ("rotary", "reference"), ("t5", "softmax")]
)
def test_a_token_changes_exactly_the_positions_that_may_see_it(shape, kernel):
    model, batch = small_model(shape, attention_kernel=kernel), packed_batch()
    assert torch.equal(influence(model, batch, batch.spans), allowed(batch))


def test_the_check_notices_a_prefix_that_is_one_too_long():
    batch = packed_batch()
    leaking = batch.spans.clone()
    leaking[1, :10, 1] = 10
    assert not torch.equal(influence(small_model(num_layers=2), batch, leaking), allowed(batch))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_packed_document_is_scored_as_it_is_alone(shape):
    model, batch = small_model(shape), packed_batch()
    alone = build_batch(torch.arange(11, LENGTH + 2)[None], [5])
    together = losses(model, batch)
    torch.testing.assert_close(together[0, 10:], losses(model, alone)[0])
    assert torch.equal(together.cpu() != 0, batch.loss_mask != 0)
    logits = model(*batch[:2], batch.spans)
    by_hand = torch.nn.functional.cross_entropy(
        logits.mT, batch.labels.to(model.device), reduction="none"
    )
    torch.testing.assert_close(together, by_hand * batch.loss_mask.to(model.device))
    last = model(*batch[:2], batch.spans, last_positions=7, unpadded=True)
    torch.testing.assert_close(last, logits[:, -7:, :100])


@pytest.mark.parametrize(
    ("shape", "kernel"), [("rotary", "triton"), ("rotary", "tiled"), ("t5", "softmax")]
)
def test_each_kernel_gives_the_references_gradients(shape, kernel, with_triton):
    sizes = {"num_layers": 2, "num_attention_heads": 2} | {"num_query_groups": 1}
    found, wanted = (
        gradients(small_model(shape, attention_kernel=name, **sizes), packed_batch())
        for name in (kernel, "reference")
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)
    assert all(gradient.any() for name, gradient in found.items() if name.endswith("weight"))


@pytest.mark.parametrize("prefix", [8, 33, 57])
def test_the_logged_flops_are_those_of_the_matmuls(prefix):
    """Attention is left out: the reference kernel computes hidden scores too."""
    model = small_model("rotary", vocab_size=128, num_layers=5, attention_kernel="reference")
    batch = build_batch(torch.ones(8, 65, dtype=torch.int64), [prefix] * 8)
    padding = build_batch(torch.zeros(1, 65, dtype=torch.int64), eod_id=EOD)  # costs nothing
    batch = Batch(*map(torch.cat, zip(batch, padding, strict=True)))
    with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
        gradients(model, batch)
    counts = counter.get_flop_counts()["Global"]
    matmuls = sum(count for name, count in counts.items() if "bmm" not in str(name))
    rest = 65 - prefix
    pairs = 8 * (2 * prefix**2 + 3 * (rest * prefix + rest * (rest + 1) // 2))
    logged = model.training_flops(model.shape, batch.spans, batch.loss_mask)
    assert logged == matmuls + 12 * 32 * pairs


IN_PLACE = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 3), min_size=13, max_size=13), min_size=1, max_size=3),
       st.integers(1, 12), st.integers(1, 3))  # fmt: skip
def test_both_forms_of_each_mask_show_what_the_batch_does(rows, prefix, shards):
    spans = build_batch(torch.tensor(rows), [prefix] * len(rows), eod_id=0).spans
    visible = torch.block_diag(*visible_keys(spans, 12))
    streams = DividedBatch.from_spans(spans, shards, torch.device("cpu"))
    for mask in (streams.encoder.own, streams.decoder.own, streams.decoder.cross):
        queries, keys = mask.queries, mask.keys
        wanted = visible[queries.places][:, keys.places]
        packed = visible_keys(mask.packed, keys.size)[0]
        assert torch.equal(packed[: len(wanted), : wanted.shape[1]], wanted)
        assert (mask.packed.diff(dim=1) >= 0).all() and queries.size % shards == 0
        by_row = torch.block_diag(*visible_keys(mask.by_row, keys.width))
        at = [x.row * x.width + x.slots // x.rows for x in (queries, keys)]
        assert torch.equal(by_row[at[0]][:, at[1]], wanted)
        assert by_row.sum() == packed.sum() == wanted.sum()


@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_counted_saved_and_copied(tmp_path, shape):
    model, batch = small_model(shape, encoder_num_layers=1, decoder_num_layers=2), packed_batch()
    assert model.shape.parameter_count(128) == sum(each.numel() for each in model.parameters())
    save_model(model, tmp_path / "saved")
    for twin in (load_model(tmp_path / "saved"), copy.deepcopy(model)):
        assert twin.shape == model.shape and torch.equal(losses(twin, batch), losses(model, batch))


def test_start_up_can_check_and_time_a_kernel_on_each_of_its_masks():
    """A GPU does this with values of the batch's own size."""
    batch, values = packed_batch(), torch.randn(4, 2, 2, LENGTH, 16).unbind()
    masks = small_model().attention_spans(batch.spans)
    assert [selfcheck.find_fault_on("tiled", values, mask) for mask in masks] == [None] * 3
    prefixes, documents = 1 + 3 + 1 + 5 + 9 + 2, 6
    decoder = 2 * LENGTH - prefixes + documents
    assert [int(mask.diff().count_nonzero()) for mask in masks] == [decoder, decoder, prefixes]


def test_a_batch_without_targets_gives_every_weight_a_gradient_of_zero():
    batch = build_batch(torch.zeros(2, 9, dtype=torch.int64), eod_id=EOD)
    assert not any(each.any() for each in gradients(small_model("t5"), batch).values())


def test_what_it_cannot_do_is_refused_by_name():
    batch, tokens = packed_batch(), torch.ones(1, 9, dtype=torch.int64)
    window = torch.tensor([[[0, 1], [0, 2], [1, 3]]], dtype=torch.int32)
    for message, work in {
        "block size above 1": lambda: losses(small_model(), build_batch(tokens, [4], 2)),
        r"spans\[0, 2\] is \[1, 3\]": lambda: divide(window),
        "flex.*compiles for each": lambda: losses(small_model(attention_kernel="flex"), batch),
        "tiled.*position bias": lambda: losses(small_model("t5", attention_kernel="tiled"), batch),
        "--fp32-residual-connection": lambda: small_model(fp32_residual_connection=True, bf16=True),
        "relative needs --architecture": lambda: build_model(
            "tiny", position_embedding_type="relative"
        ),
    }.items():
        with pytest.raises(UsageError, match=message):
            work()
