"""The converter for transformers' Llama, and what the families built on it share."""

from __future__ import annotations

from typing import Any, ClassVar

from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, Weight, require_settings
from megatron_ext.convert.rotary import from_rope_parameters, to_rope_parameters
from megatron_ext.util.errors import UsageError

# From a field of the shape to the configuration's key.
SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "ffn_hidden_size": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}


class LlamaLike(Converter):
    """A family with rotary positions, RMSNorm, SwiGLU and grouped queries."""

    layers = "model.layers"
    weights: ClassVar = {
        "embedding.word_embeddings.": Weight("model.embed_tokens"),
        "self_attention.linear_qkv.layer_norm_": Weight("input_layernorm"),
        "self_attention.linear_qkv.": Weight(
            "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", qkv=True
        ),
        "self_attention.linear_proj.": Weight("self_attn.o_proj"),
        "mlp.linear_fc1.layer_norm_": Weight("post_attention_layernorm"),
        "mlp.linear_fc1.": Weight("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2.": Weight("mlp.down_proj"),
        "decoder.final_layernorm.": Weight("model.norm"),
        "output_layer.": Weight("lm_head"),
    }

    def to_config(self) -> dict[str, Any]:
        shape = self.shape
        return {key: getattr(shape, field) for field, key in SIZES.items()} | {
            "head_dim": shape.kv_channels,
            "hidden_act": "silu",
            "rope_parameters": to_rope_parameters(shape),
            "tie_word_embeddings": not shape.untie_embeddings_and_output_weights,
        }


def llama_shape(config: dict[str, Any], add_bias_linear: bool = False, **fields: Any) -> Shape:
    """Read the settings that these families share. `fields` are a family's own."""
    require_settings(config, {"hidden_act": ["silu", "swish"]})
    return Shape(
        **{field: config[key] for field, key in SIZES.items()},
        **from_rope_parameters(config["rope_parameters"]),
        kv_channels=config.get("head_dim") or 0,
        untie_embeddings_and_output_weights=not config["tie_word_embeddings"],
        normalization="RMSNorm",
        swiglu=True,
        add_bias_linear=add_bias_linear,
        **fields,
    )


class Llama(LlamaLike):
    name = "llama"

    def to_config(self) -> dict[str, Any]:
        biases = dict.fromkeys(("attention_bias", "mlp_bias"), self.shape.add_bias_linear)
        return super().to_config() | biases

    @staticmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        if config["hidden_size"] % config["num_attention_heads"]:
            raise UsageError("num_attention_heads must divide hidden_size")
        if config["attention_bias"] != config["mlp_bias"]:
            raise UsageError(
                f"attention_bias={config['attention_bias']} with mlp_bias={config['mlp_bias']} "
                "has no counterpart here: Megatron has one switch for both"
            )
        return llama_shape(config, add_bias_linear=config["mlp_bias"])
