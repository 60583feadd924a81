"""Named model shapes with their training defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.config.architectures import find_architecture
from megatron_ext.config.shape import DEFAULT_ARCHITECTURE, GPT2_VOCAB_SIZE, Shape
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class Preset:
    num_layers: int
    hidden_size: int
    num_attention_heads: int
    lr: float
    global_batch_size: int
    micro_batch_size: int = 1  # on CPUs, where it divides the step; a GPU chooses its own
    seq_length: int = 1024
    vocab_size: int = GPT2_VOCAB_SIZE
    train_tokens: int = 300 * 10**9
    lr_warmup_fraction: float = 375e6 / 300e9
    log_interval: int = 1
    eval_interval: int = 1000
    save_interval: int = 1000
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # other fields of `Shape`

    @property
    def step_tokens(self) -> int:
        return self.global_batch_size * self.seq_length

    def shape(self, **overrides: Any) -> Shape:
        """Return the preset's shape with `overrides`, which may be an architecture's own fields."""
        sizes: dict[str, Any] = {
            "num_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "num_attention_heads": self.num_attention_heads,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.seq_length,
        }
        facts = find_architecture(overrides.get("architecture", DEFAULT_ARCHITECTURE))
        asked = facts.fields_from_options(overrides, self.num_layers)
        return Shape.from_fields({**sizes, **self.options, **asked})


def _llama3(layers: int, width: int, heads: int, mlp_width: int, lr: float) -> Preset:
    """Return a published Llama 3 shape, with 4M tokens a step and 15T in all."""
    options = {
        "ffn_hidden_size": mlp_width,
        "num_query_groups": 8,
        "position_embedding_type": "rope",
        "rotary_base": 500000,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "untie_embeddings_and_output_weights": True,
        "swiglu": True,
    }
    return Preset(
        layers, width, heads, lr, global_batch_size=512, seq_length=8192, vocab_size=128256,
        train_tokens=15 * 10**12, options=options,
    )  # fmt: skip


# Shapes, rates, batches, warm-up and token budget follow Table 2.1 and Appendix B of "Language
# Models are Few-Shot Learners" (Brown et al., 2020). Two misprints there are corrected: the 1.3B
# model has 16 heads of 128, and the 13B model is 5120 wide. sagpt-200b is a deeper 175B.
PRESETS = {
    "tiny": Preset(
        4, 128, 4, lr=1.5e-3, global_batch_size=24, micro_batch_size=24, seq_length=128,
        vocab_size=2048, train_tokens=300 * 24 * 128, lr_warmup_fraction=0.15,
        eval_interval=50, save_interval=100,
    ),
    "gpt3-125m": Preset(12, 768, 12, lr=6e-4, global_batch_size=512, micro_batch_size=4),
    "gpt3-350m": Preset(24, 1024, 16, lr=3e-4, global_batch_size=512, micro_batch_size=4),
    "gpt3-760m": Preset(24, 1536, 16, lr=2.5e-4, global_batch_size=512, micro_batch_size=2),
    "gpt3-1.3b": Preset(24, 2048, 16, lr=2e-4, global_batch_size=1024),
    "gpt3-2.7b": Preset(32, 2560, 32, lr=1.6e-4, global_batch_size=1024),
    "gpt3-6.7b": Preset(32, 4096, 32, lr=1.2e-4, global_batch_size=2048),
    "gpt3-13b": Preset(40, 5120, 40, lr=1e-4, global_batch_size=2048),
    "gpt3-175b": Preset(96, 12288, 96, lr=6e-5, global_batch_size=3072, save_interval=100),
    "sagpt-200b": Preset(110, 12288, 96, lr=6e-5, global_batch_size=3072, save_interval=100),
    "llama3-8b": _llama3(32, 4096, 32, 14336, lr=3e-4),
    "llama3-70b": _llama3(80, 8192, 64, 28672, lr=1.5e-4),
}  # fmt: skip


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UsageError(f"unknown preset {name!r}: choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def nearest_preset(shape: Shape) -> str:
    """Name the preset nearest in size, whose batch and learning rate suit a shape that has none."""
    size = shape.parameter_count()
    plain = (name for name, preset in PRESETS.items() if not preset.options)  # they suit any shape
    return min(plain, key=lambda n: abs(math.log(PRESETS[n].shape().parameter_count() / size)))
