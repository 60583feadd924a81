"""Turn text into token ids and back."""

# There is no `__all__`, which would make these names public. Users call `models.load_tokenizer`.
from megatron_ext.tokenizers.base import Tokenizer as Tokenizer
from megatron_ext.tokenizers.exporting import export_tokenizer as export_tokenizer
from megatron_ext.tokenizers.loading import TOKENIZER_FILES as TOKENIZER_FILES
from megatron_ext.tokenizers.loading import choose_tokenizer as choose_tokenizer
from megatron_ext.tokenizers.loading import has_tokenizer as has_tokenizer
from megatron_ext.tokenizers.loading import read_tokenizer as read_tokenizer
from megatron_ext.tokenizers.loading import require_same_tokenizer as require_same_tokenizer
