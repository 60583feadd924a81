"""Text to token ids and back."""

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.loading import (
    TOKENIZER_FILES,
    has_tokenizer,
    read_tokenizer,
    require_same_tokenizer,
)

__all__ = [
    "TOKENIZER_FILES",
    "Tokenizer",
    "has_tokenizer",
    "read_tokenizer",
    "require_same_tokenizer",
]
