import pytest

from megatron_ext.config.presets import PRESETS, find_preset
from megatron_ext.models import build_model
from megatron_ext.util.errors import UsageError


def assert_counts_agree(model):
    assert model.device.type == "meta"
    real = sum(parameter.numel() for parameter in model.parameters())
    assert model.shape.parameter_count(model.shape.padded_vocab_size()) == real


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_count_is_the_real_models(name):
    model = build_model(name, device="meta")
    assert model.shape == PRESETS[name].shape()
    assert_counts_agree(model)


@pytest.mark.parametrize(
    "overrides",
    [
        {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True},
        {"num_query_groups": 2, "kv_channels": 16, "qk_layernorm": True},
        {"add_bias_linear": False, "untie_embeddings_and_output_weights": True},
        {"add_bias_linear": False, "add_qkv_bias": True, "ffn_hidden_size": 96, "vocab_size": 100},
    ],
    ids=lambda overrides: "-".join(overrides),
)
def test_the_count_follows_the_shape(overrides):
    assert_counts_agree(build_model("tiny", device="meta", **overrides))


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "tiny"])
def test_a_preset_is_the_size_that_its_name_says(name):
    size = name.rpartition("-")[2]
    named = float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]]
    assert PRESETS[name].shape().parameter_count() == pytest.approx(named, rel=0.02)


def test_the_llama_presets_have_the_published_counts():
    counts = [PRESETS[name].shape().parameter_count() for name in ("llama3-8b", "llama3-70b")]
    assert counts == [8_030_261_248, 70_553_706_496]


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(UsageError, match="gpt3-175b"):
        find_preset("gpt4")


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_layers": 0},
        {"num_attention_heads": 3},
        {"num_query_groups": 3},
        {"position_embedding_type": "alibi"},
        {"swiglu": True, "squared_relu": True},
    ],
)
def test_an_impossible_shape_is_refused_by_name(overrides):
    with pytest.raises(UsageError, match=next(iter(overrides))):
        PRESETS["tiny"].shape(**overrides)


@pytest.mark.parametrize(
    ("asked", "stacks"),
    [
        ({}, (2, 2)),
        ({"num_layers": 5}, (2, 3)),
        ({"encoder_num_layers": 3}, (3, 1)),
        ({"decoder_num_layers": 3}, (1, 3)),
        ({"num_layers": 9, "decoder_num_layers": 3}, (6, 3)),
        ({"encoder_num_layers": 5, "decoder_num_layers": 2}, (5, 2)),
        ({"num_layers": 1}, None),
        ({"encoder_num_layers": 4}, None),
        ({"num_layers": 6, "encoder_num_layers": 2, "decoder_num_layers": 2}, None),
        ({"architecture": "decoder", "decoder_num_layers": 2}, None),
        ({"architecture": "decoder", "encoder_num_layers": 2}, None),
    ],
)
def test_the_layers_are_divided_between_the_stacks(asked, stacks):
    asked = {"architecture": "encoder-decoder"} | asked
    if stacks is None:
        with pytest.raises(UsageError, match="num-layers"):
            PRESETS["tiny"].shape(**asked)
    else:
        shape = PRESETS["tiny"].shape(**asked)
        assert (shape.encoder_num_layers, shape.decoder_num_layers) == stacks
