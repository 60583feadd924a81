"""Which tokenizer Megatron's tokenizer flags name."""

from __future__ import annotations

from pathlib import Path

from megatron_ext.config.flags import Flags
from megatron_ext.util.errors import UsageError

_SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
_NAMED_TYPES = (None, "HuggingFaceTokenizer")  # their --tokenizer-model may be a name on the Hub
_BYTE_PAIR_TYPES = (*_NAMED_TYPES, "GPT2BPETokenizer", "NullTokenizer")


def named_tokenizers(flags: Flags) -> list[tuple[Path, ...]]:
    """List the tokenizers that the flags name, each as the arguments of `read_tokenizer`.

    Megatron's GPT2BPETokenizer would download GPT-2's files instead of reading the given ones.
    """
    named = [paths for paths in (_model(flags), _byte_pairs(flags)) if paths]
    if named and (changes := flags.chosen("special_tokens", "metadata_path")):
        raise UsageError(
            f"{flags.given[next(iter(changes))]} would change the tokenizer in {named[0][0]}: "
            "drop it, and give --tokenizer-model a tokenizer that is saved with those changes"
        )
    return named


def _model(flags: Flags) -> tuple[Path, ...]:
    kind, model = flags.tokenizer_type, flags.tokenizer_model
    if not model or kind == "TikTokenizer":  # only Megatron reads that one
        return ()
    if Path(model).exists() or kind in _NAMED_TYPES:
        return (Path(model),)
    if kind in _SENTENCEPIECE_TYPES:
        raise UsageError(f"--tokenizer-model {model} does not exist: give the tokenizer's file")
    return ()


def _byte_pairs(flags: Flags) -> tuple[Path, ...]:
    files = {"--vocab-file": flags.vocab_file, "--merge-file": flags.merge_file}
    given = [flag for flag, file in files.items() if file]
    if given and flags.tokenizer_type not in _BYTE_PAIR_TYPES:
        raise UsageError(
            f"{given[0]} is not read with --tokenizer-type {flags.tokenizer_type}: "
            "use GPT2BPETokenizer, or give the tokenizer to --tokenizer-model instead"
        )
    for flag, file in files.items() if given else ():
        if not file:
            raise UsageError(f"{given[0]} needs {flag} beside it")
        if not Path(file).is_file():
            raise UsageError(f"{flag} {file} is not a file: check the path")
    return tuple(Path(files[flag]) for flag in given)
