"""The converter for transformers' T5, which is also T5 v1.1 and Flan-T5."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from megatron_ext.config.architectures import EncoderDecoderFacts
from megatron_ext.config.shape import Shape
from megatron_ext.convert.base import Converter, Weight
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.text_to_text import TextToText
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.util.errors import UsageError

# From a field of the shape to the configuration's key.
SIZES = {
    "encoder_num_layers": "num_layers",
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "kv_channels": "d_kv",
    "ffn_hidden_size": "d_ff",
    "vocab_size": "vocab_size",
    "layernorm_epsilon": "layer_norm_epsilon",
    "relative_attention_num_buckets": "relative_attention_num_buckets",
    "relative_attention_max_distance": "relative_attention_max_distance",
    "scale_output": "scale_decoder_outputs",
}
# From `dense_act_fn` and `is_gated_act` to the shape's switches, the longest list first.
ACTIVATIONS = {
    ("gelu_new", True): ("geglu", "openai_gelu"),
    ("gelu", True): ("geglu",),
    ("silu", True): ("swiglu",),
    ("relu", False): ("relu",),
    ("gelu_new", False): ("openai_gelu",),
    ("gelu", False): (),
}
FIXED: dict[str, Any] = {
    "architecture": EncoderDecoderFacts.name,
    "position_embedding_type": "relative",
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "scale_attention": False,
}
BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias"
GATED = Weight("DenseReluDense.wi_0", "DenseReluDense.wi_1")
CARD = """# An encoder-decoder

{parameters:,} parameters, written by megatron-ext. Objective: {objective}.
`config.json` records it as `{key}`.

{history}

Open it with `AutoModelForSeq2SeqLM`. The encoder takes the prefix, the decoder the rest.
T5's tokenizer ends each input with `</s>`. If the model was trained on other prefixes, it has a
`custom_generate` folder: load it with `trust_remote_code=True`, and `generate` writes them so.
"""


class KeysAndValues(Weight):
    """Megatron's `linear_kv` keeps each head's K and V together."""

    def split(self, tensor: torch.Tensor, shape: Shape) -> list[torch.Tensor]:
        heads = tensor.unflatten(0, (-1, 2, shape.kv_channels))
        return [part.flatten(0, 1).contiguous() for part in heads.unbind(1)]

    def join(self, parts: list[torch.Tensor], shape: Shape) -> torch.Tensor:
        heads = [part.unflatten(0, (-1, shape.kv_channels)) for part in parts]
        return torch.stack(heads, dim=1).flatten(0, 2)


class T5(Converter):
    name = "t5"
    architecture = EncoderDecoderFacts.name
    card = CARD
    layers = "decoder.block"
    weights: ClassVar = {
        "embedding.word_embeddings.": Weight("shared"),
        "encoder_bias.": Weight(f"encoder.{BIAS}", transposed=True),
        "decoder_bias.": Weight(f"decoder.{BIAS}", transposed=True),
        "self_attention.linear_qkv.layer_norm_": Weight("layer_norm"),
        "self_attention.linear_qkv.": Weight(*(f"SelfAttention.{x}" for x in "qkv"), qkv=True),
        "self_attention.linear_proj.": Weight("SelfAttention.o"),
        "pre_cross_attn_layernorm.": Weight("layer_norm"),
        "cross_attention.linear_q.": Weight("EncDecAttention.q"),
        "cross_attention.linear_kv.": KeysAndValues("EncDecAttention.k", "EncDecAttention.v"),
        "cross_attention.linear_proj.": Weight("EncDecAttention.o"),
        "mlp.linear_fc1.layer_norm_": Weight("layer_norm"),
        "mlp.linear_fc1.": Weight("DenseReluDense.wi"),
        "mlp.linear_fc2.": Weight("DenseReluDense.wo"),
        "encoder.final_layernorm.": Weight("encoder.final_layer_norm"),
        "decoder.final_layernorm.": Weight("decoder.final_layer_norm"),
        "output_layer.": Weight("lm_head"),
    }

    @staticmethod
    def pretraining_objective(tokenizer: Tokenizer | None) -> Objective:
        if tokenizer is None:
            return TextToText()
        return TextToText.for_vocabulary(tokenizer.pieces(), tokenizer.eod_id)

    def in_layer(self, stack: str, number: int, key: str) -> tuple[str, Weight]:
        """Find a tensor in its block, which lists self-attention, any cross-attention, the MLP."""
        part = 0 if key.startswith("self_") else 1
        if stack == "decoder" and key.startswith("mlp"):
            part = 2
        is_gated = key == "mlp.linear_fc1." and self.shape.is_gated
        return f"{stack}.block.{number}.layer.{part}.", GATED if is_gated else self.weights[key]

    def to_config(self) -> dict[str, Any]:
        shape = self.shape
        function, is_gated = next(
            key for key, names in ACTIVATIONS.items() if all(getattr(shape, name) for name in names)
        )
        return {key: getattr(shape, field) for field, key in SIZES.items()} | {
            "num_decoder_layers": shape.decoder_num_layers,
            "max_position_embeddings": shape.max_position_embeddings,
            "feed_forward_proj": f"gated-{function.removesuffix('_new')}" if is_gated else function,
            "dense_act_fn": function,
            "is_gated_act": is_gated,
            "tie_word_embeddings": not shape.untie_embeddings_and_output_weights,
            **dict.fromkeys(
                ("decoder_start_token_id", "pad_token_id"), shape.decoder_start_token_id or 0
            ),
            "dropout_rate": 0.0,
        }

    @staticmethod
    def to_shape(config: dict[str, Any]) -> Shape:
        # A relative bias sets no limit, so there is room for a full input and a full output.
        length = config.get("max_position_embeddings") or 2 * (config.get("n_positions") or 512)
        start = config.get("decoder_start_token_id")
        return Shape(
            **{field: config[key] for field, key in SIZES.items()},
            **FIXED | _activation(config),
            num_layers=config["num_layers"] + config["num_decoder_layers"],
            max_position_embeddings=length,
            untie_embeddings_and_output_weights=not config["tie_word_embeddings"],
            decoder_start_token_id=(config.get("pad_token_id") or 0) if start is None else start,
        )


def _activation(config: dict[str, Any]) -> dict[str, Any]:
    function, is_gated = config["dense_act_fn"], config["is_gated_act"]
    if (function, is_gated) not in ACTIVATIONS:
        known = ", ".join(f"gated {name}" if gated else name for name, gated in ACTIVATIONS)
        raise UsageError(
            f"dense_act_fn={function} with is_gated_act={is_gated} has no counterpart here, "
            f"only {known}"
        )
    return dict.fromkeys(ACTIVATIONS[function, is_gated], True)
