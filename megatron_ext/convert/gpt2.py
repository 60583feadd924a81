"""The converter for transformers' GPT-2."""

from __future__ import annotations

from typing import Any, ClassVar

from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, Weight, require_settings

TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
SUPPORTED: dict[str, list[Any]] = {
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "activation_function": ["gelu", "gelu_python", *TANH_GELUS],
}


class GPT2(Converter):
    name = "gpt2"
    layers = "transformer.h"
    weights: ClassVar = {
        "embedding.word_embeddings.": Weight("transformer.wte"),
        "embedding.position_embeddings.": Weight("transformer.wpe"),
        "self_attention.linear_qkv.layer_norm_": Weight("ln_1"),
        "self_attention.linear_qkv.": Weight("attn.c_attn", qkv=True, transposed=True),
        "self_attention.linear_proj.": Weight("attn.c_proj", transposed=True),
        "mlp.linear_fc1.layer_norm_": Weight("ln_2"),
        "mlp.linear_fc1.": Weight("mlp.c_fc", transposed=True),
        "mlp.linear_fc2.": Weight("mlp.c_proj", transposed=True),
        "decoder.final_layernorm.": Weight("transformer.ln_f"),
        "output_layer.": Weight("lm_head"),
    }

    def to_config(self) -> dict[str, Any]:
        shape = self.shape
        return {
            "vocab_size": shape.vocab_size,
            "n_positions": shape.max_position_embeddings,
            "n_embd": shape.hidden_size,
            "n_layer": shape.num_layers,
            "n_head": shape.num_attention_heads,
            "n_inner": shape.ffn_hidden_size,
            "activation_function": TANH_GELUS[0] if shape.openai_gelu else "gelu",
            "layer_norm_epsilon": shape.layernorm_epsilon,
            "tie_word_embeddings": not shape.untie_embeddings_and_output_weights,
        } | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)

    @staticmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        require_settings(config, SUPPORTED)
        return Shape(
            num_layers=config["n_layer"],
            hidden_size=config["n_embd"],
            num_attention_heads=config["n_head"],
            vocab_size=config["vocab_size"],
            max_position_embeddings=config["n_positions"],
            ffn_hidden_size=config["n_inner"] or 0,
            layernorm_epsilon=config["layer_norm_epsilon"],
            untie_embeddings_and_output_weights=not config["tie_word_embeddings"],
            openai_gelu=config["activation_function"] in TANH_GELUS,
        )
