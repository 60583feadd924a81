"""Changing one token changes exactly the logits of the positions whose span holds it."""

import pytest
import torch

from megatron_ext.masks import build_batch, visible_keys
from megatron_ext.models import build_model
from megatron_ext.ops.kernels import KERNELS, Workload

EOD, LENGTH = 0, 20  # Megatron's fused softmax, which ignores masks, would accept this length
MASKS = {
    "causal": {},
    "prefix": {"prefix_lengths": [7]},
    "blocks": {"prefix_lengths": [5], "block_size": 3},
    "packed": {"eod_id": EOD},
    "packed-prefix": {"prefix_lengths": [[1, 3, 1, 5]], "eod_id": EOD},
    "packed-blocks": {"prefix_lengths": [3], "block_size": 2, "eod_id": EOD},
}
SMALL = {"num_layers": 2, "hidden_size": 64, "vocab_size": 100, "init_method_std": 0.1, "seed": 0}


def batch_for(mask):
    tokens = torch.arange(1, LENGTH + 2)[None]
    tokens[0, [0, 8, 9]] = EOD
    return build_batch(tokens, **MASKS[mask])


@torch.no_grad()
def influence(model, batch, spans):
    """`[query, key]`: whether another token at `key` changes any bit of the logits at `query`."""
    tokens = batch.tokens.repeat(LENGTH, 1)
    rest = batch.position_ids.repeat(LENGTH, 1), spans.repeat(LENGTH, 1, 1)
    changed = tokens + 50 * torch.eye(LENGTH, dtype=torch.int64, device=tokens.device)
    return (model(changed, *rest) != model(tokens, *rest)).any(dim=-1).T.cpu()


def assert_obeys(model, batch, spans=None):
    found = influence(model, batch, batch.spans if spans is None else spans)
    assert torch.equal(found, visible_keys(batch.spans, LENGTH)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_every_mask_and_kernel(kernel, mask, dtype):
    heads = 1 if kernel == "triton" else 4  # the interpreter takes its time for each
    model = build_model(
        "tiny", attention_kernel=kernel, params_dtype=dtype, num_attention_heads=heads, **SMALL
    )
    if obstacle := KERNELS[kernel].obstacle(Workload(model.device, dtype, model.shape.kv_channels)):
        pytest.skip(obstacle)
    assert_obeys(model, batch_for(mask))


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("positions", ["learned_absolute", "rope"])
def test_positions_and_grouped_queries(positions, groups):
    model = build_model("tiny", position_embedding_type=positions, num_query_groups=groups, **SMALL)
    assert_obeys(model, batch_for("packed-blocks"))


def test_the_check_fails_on_a_mask_that_leaks_one_key():
    batch = batch_for("prefix")
    leaking = batch.spans.clone()
    leaking[0, 12, 1] += 1
    with pytest.raises(AssertionError):
        assert_obeys(build_model("tiny", **SMALL), batch, leaking)


def test_the_check_fails_on_a_model_that_is_silently_causal():
    with pytest.raises(AssertionError):
        assert_obeys(build_model("tiny", **SMALL), batch_for("prefix"), batch_for("causal").spans)


def test_the_same_attention_module_inside_a_hybrid_model():
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules

    from megatron_ext.models import layer_spec
    from megatron_ext.models.attention import SpanAttention

    gpt = build_model("tiny", **SMALL | {"num_layers": 4})
    config = gpt.config
    config.perform_initialization = True
    parts = layer_spec(config).submodules

    def layer(*names):
        chosen = TransformerLayerSubmodules(**{name: getattr(parts, name) for name in names})
        return ModuleSpec(TransformerLayer, submodules=chosen)

    layers = HybridStackSubmodules(
        attention_layer=layer("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=parts.input_layernorm,
    )
    torch.manual_seed(0)
    model = HybridModel(
        config,
        ModuleSpec(HybridStack, submodules=layers),
        vocab_size=128,
        max_sequence_length=LENGTH,
        hybrid_layer_pattern="*-*-",
        position_embedding_type="rope",
        pg_collection=gpt.pg_collection,
    ).to(gpt.device)
    assert sum(isinstance(module, SpanAttention) for module in model.modules()) == 2
    batch = batch_for("packed-blocks")
    assert_obeys(model, batch._replace(tokens=batch.tokens.to(gpt.device)))
