"""How a step's fp16 gradients are summed and scaled. Standard library only."""

from __future__ import annotations

import math

from megatron_ext.config.layout import Layout

# From this many micro-batches on, a sum in fp16 more than doubles the gradient's error. See
# scripts/accumulation_error.py.
FP32_SUMS_FROM = 64
# In a step of 2^20 positions, the gradients of Q and K are 11% off at a scale of 2^15, 0.7% at 2^18
# and 0.07% at 2^22, since those of attention's scores underflow.
SCALE_PER_POSITION = 4
LOWEST_FIRST_SCALE = 2.0**15


def needs_fp32_sums(precision: str, layout: Layout) -> bool:
    """Tell whether a rank adds up too many micro-batches for fp16.

    bf16 and full sharding sum in fp32 as it is.
    """
    is_narrow = precision == "fp16" and layout.sharding != "full"
    return is_narrow and layout.micro_batches >= FP32_SUMS_FROM


def first_loss_scale(step_tokens: int) -> float:
    """Return the power of two at which a new fp16 run starts its loss scale.

    The loss is divided by the step's positions, so activations' gradients shrink as the step grows,
    and the scale makes up for that. Weights' gradients do not shrink and may overflow at this
    scale. How large they are depends on the model, so the trainer finds their limit by trying.
    """
    return max(LOWEST_FIRST_SCALE, 2.0 ** math.floor(math.log2(SCALE_PER_POSITION * step_tokens)))
