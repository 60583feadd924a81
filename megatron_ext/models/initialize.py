"""Initial weights that depend on the seed alone, never on the layout or the device."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.transformer import TransformerConfig

# Each band of rows has a seed of its own, so a rank draws little more than what it holds.
BAND_ROWS = 64


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@torch.no_grad()
def initialize(shards: Iterable[ShardedTensor], config: TransformerConfig, seed: int) -> None:
    """Fill the shards from the distributions that Megatron's configuration names."""
    with torch.random.fork_rng(devices=[]):
        for shard in shards:
            if shard.key.endswith((".adapter.up", ".lora.up")):  # it starts by adding nothing
                shard.data.zero_()
            elif shard.key.endswith(".lora.down"):  # as PEFT draws it
                _draw(shard, partial(torch.nn.init.kaiming_uniform_, a=5**0.5), seed)
            elif shard.data.dim() == 2:
                _draw(shard, _distribution(shard.key, config), seed)
            else:
                is_gain = shard.key.endswith("weight") and not config.layernorm_zero_centered_gamma
                shard.data.fill_(is_gain)


def _distribution(key: str, config: TransformerConfig) -> Callable[[torch.Tensor], object]:
    if key.startswith("embedding."):
        return config.embedding_init_method
    if key.endswith(("linear_proj.weight", "linear_fc2.weight")):
        return config.output_layer_init_method
    return config.init_method


def _draw(shard: ShardedTensor, fill: Callable[[torch.Tensor], object], seed: int) -> None:
    *layer, top, left = shard.global_offset
    rows, columns = shard.local_shape
    band = torch.empty(BAND_ROWS, shard.global_shape[-1], dtype=torch.float32, device="cpu")
    for band_top in range(top - top % BAND_ROWS, top + rows, BAND_ROWS):
        # torch's CPU generator keeps 32 bits of a seed. Counting up from one seed a tensor makes
        # sure that no two bands of it are equal.
        first_seed = derive_seed(seed, shard.key, *layer)
        torch.default_generator.manual_seed(first_seed + band_top // BAND_ROWS)
        fill(band)
        low, high = max(top, band_top), min(top + rows, band_top + BAND_ROWS)
        shard.data[low - top : high - top] = band[
            low - band_top : high - band_top, left : left + columns
        ]
