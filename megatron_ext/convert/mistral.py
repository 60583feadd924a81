"""The converter for Mistral, which is Llama without biases and with an optional sliding window."""

from __future__ import annotations

from typing import Any

from megatron_ext.config.shape import Shape
from megatron_ext.convert.llama import LlamaLike, llama_shape


class Mistral(LlamaLike):
    name = "mistral"

    def to_config(self) -> dict[str, Any]:
        return super().to_config() | {"sliding_window": None}

    @staticmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        return llama_shape(config)
