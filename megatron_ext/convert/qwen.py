"""The converters for Qwen2, which is Llama with QKV biases, and Qwen3, which has QK norms."""

from __future__ import annotations

from typing import Any, ClassVar

from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Weight, require_settings
from megatron_ext.convert.llama import LlamaLike, llama_shape


class Qwen2(LlamaLike):
    name = "qwen2"

    @staticmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        return llama_shape(config, add_qkv_bias=True)


class Qwen3(LlamaLike):
    name = "qwen3"
    weights: ClassVar = LlamaLike.weights | {
        "self_attention.q_layernorm.": Weight("self_attn.q_norm"),
        "self_attention.k_layernorm.": Weight("self_attn.k_norm"),
    }

    @staticmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        require_settings(config, {"attention_bias": [False]})
        return llama_shape(config, qk_layernorm=True)
