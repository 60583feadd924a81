"""Build the benchmarks' baselines: stock Megatron's GPT and transformers' GPT-2."""

from __future__ import annotations

from typing import Any

import megatron_ext.training  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.enums import AttnMaskType

from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.convert.gpt2 import GPT2
from megatron_ext.masks import visible_keys
from megatron_ext.models.decoder import SemiAutoregressiveGPT
from megatron_ext.util.extras import require


def stock_megatron(ours: SemiAutoregressiveGPT, causal: bool) -> GPTModel:
    """Build Megatron's GPT with our weights. Unless causal, it takes the mask of `hidden_keys`."""
    spec = get_gpt_layer_local_spec()
    if not causal:
        spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.arbitrary
    model = GPTModel(
        ours.config, spec, ours.vocab_size, ours.max_sequence_length,
        share_embeddings_and_output_weights=True, pg_collection=ours.pg_collection,
    )  # fmt: skip
    model.to(ours.device, ours.config.params_dtype).load_state_dict(ours.state_dict())
    return model


def transformers_gpt2(ours: SemiAutoregressiveGPT) -> Any:
    """Build transformers' GPT-2 with our weights."""
    transformers, converter = require("transformers", "hf"), GPT2(ours.shape)
    settings = converter.to_config() | {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))
    for name, tensor in converter.export_weights(model_shards(ours)).items():
        model.get_parameter(name).data.copy_(tensor)
    return model.to(ours.device, ours.config.params_dtype)


def hidden_keys(spans: torch.Tensor) -> torch.Tensor:
    """Build Megatron's dense mask `[b, 1, s, s]`, which is True where a key is hidden."""
    return ~visible_keys(spans, spans.shape[1])[:, None]
