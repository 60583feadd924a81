"""How Megatron's GPT and transformers' GPT-2 name and arrange the same weights."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.config.shape import Shape
from megatron_ext.masks import Batch, build_batch, visible_keys
from megatron_ext.util.errors import UsageError

# From the stem of Megatron's checkpoint key. Both go on with "weight" or "bias".
NAMES = {
    "embedding.word_embeddings.": "transformer.wte.",
    "embedding.position_embeddings.": "transformer.wpe.",
    "decoder.layers.self_attention.linear_qkv.layer_norm_": "transformer.h.{}.ln_1.",
    "decoder.layers.self_attention.linear_qkv.": "transformer.h.{}.attn.c_attn.",
    "decoder.layers.self_attention.linear_proj.": "transformer.h.{}.attn.c_proj.",
    "decoder.layers.mlp.linear_fc1.layer_norm_": "transformer.h.{}.ln_2.",
    "decoder.layers.mlp.linear_fc1.": "transformer.h.{}.mlp.c_fc.",
    "decoder.layers.mlp.linear_fc2.": "transformer.h.{}.mlp.c_proj.",
    "decoder.final_layernorm.": "transformer.ln_f.",
    "output_layer.": "lm_head.",
}
OBJECTIVE_KEY = "sagpt_objective"
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")


def name_of(piece: ShardedTensor) -> str:
    kind = "weight" if piece.key.endswith("weight") else "bias"
    return NAMES[piece.key.removesuffix(kind)].format(piece.global_offset[0]) + kind


def to_gpt2(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Megatron keeps each head's Q, K and V together, and GPT-2's layers store `[in, out]`."""
    if ".c_attn." in name:
        tensor = (
            tensor.unflatten(0, (shape.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        )
    return (tensor.t() if ".c_" in name else tensor).contiguous()


def from_gpt2(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    tensor = tensor.t() if ".c_" in name else tensor
    if ".c_attn." in name:
        tensor = (
            tensor.unflatten(0, (3, shape.num_attention_heads, -1)).transpose(0, 1).flatten(0, 2)
        )
    return tensor.contiguous()


def gpt2_config(shape: Shape) -> dict[str, Any]:
    """The arguments of `GPT2Config`."""
    config = {
        "vocab_size": shape.vocab_size,
        "n_positions": shape.max_position_embeddings,
        "n_embd": shape.hidden_size,
        "n_layer": shape.num_layers,
        "n_head": shape.num_attention_heads,
        "n_inner": shape.ffn_hidden_size,
        "activation_function": TANH_GELUS[0] if shape.openai_gelu else "gelu",
        "layer_norm_epsilon": shape.layernorm_epsilon,
        "tie_word_embeddings": not shape.untie_embeddings_and_output_weights,
    }
    expressed = vars(shape_of_gpt2(config))
    if lost := [f"{k}={v}" for k, v in vars(shape).items() if v != expressed[k]]:
        raise UsageError(f"transformers' GPT-2 cannot express {', '.join(lost)}")
    return config | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def shape_of_gpt2(config: dict[str, Any]) -> Shape:
    usual = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    unusual = [name for name, value in usual.items() if config.get(name, value) != value]
    unusual += ["activation_function"] * (
        config["activation_function"] not in ("gelu", *TANH_GELUS)
    )
    if unusual:
        raise UsageError(f"{unusual[0]}={config[unusual[0]]} has no counterpart here")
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


def additive_mask(spans: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The 4D mask for transformers, which misreads a boolean one."""
    hidden = ~visible_keys(spans, spans.shape[1])[:, None]
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def probe(shape: Shape) -> tuple[Batch, torch.Tensor]:
    """A causal row and one with a prefix, to compare two models on."""
    length = min(32, shape.max_position_embeddings)
    tokens = torch.randint(
        shape.vocab_size, (2, length + 1), generator=torch.Generator().manual_seed(0)
    )
    batch = build_batch(tokens, [1, length // 2])
    return batch, additive_mask(batch.spans)


def require_same_logits(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    difference = float((ours - theirs).abs().max())
    if not difference <= 1e-4 * max(1.0, float(theirs.abs().max())):
        raise UsageError(
            f"the converted model's logits differ by {difference:.3g}, so nothing was written. "
            "Are its weights finite, and is transformers at version 5?"
        )
    return difference
