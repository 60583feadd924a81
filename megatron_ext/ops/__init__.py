"""These operators compute attention and its softmax under spans. They do not need Megatron."""

from megatron_ext.ops.dispatch import attention
from megatron_ext.ops.softmax import masked_softmax

__all__ = ["attention", "masked_softmax"]
