"""Find, add and spell the special tokens that an objective needs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.sentence_piece import SPACE_MARK


def find_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> dict[str, int]:
    """Look up those of `names` that the vocabulary has. T5's own file puts a space before them."""
    ids = {piece: index for index, piece in enumerate(tokenizer.pieces())}
    found = {name: ids.get(name, ids.get(SPACE_MARK + name)) for name in names}
    return {name: index for name, index in found.items() if index is not None}


def with_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> Tokenizer:
    """Append those of `names` that the vocabulary lacks. No text changes its ids."""
    found = find_tokens(tokenizer, names) if names else {}
    missing = [name for name in dict.fromkeys(names) if name not in found]
    return tokenizer.extended(missing) if missing else tokenizer


def text_vocab_size(tokenizer: Tokenizer) -> int:
    """Count the vocabulary's entries without the special tokens at its end.

    The end token counts as an ordinary entry.
    """
    special = set(tokenizer.special_ids().values()) - {tokenizer.eod_id}
    return next(size for size in range(tokenizer.vocab_size, 0, -1) if size - 1 not in special)


def encode_with(encode: Callable[[str], list[int]], ids: Mapping[str, int], text: str) -> list[int]:
    """Encode text in which the names in `ids` stand for those tokens."""
    if not ids:
        return encode(text)
    names = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
    parts = filter(None, re.split(f"({names})", text))
    return [token for part in parts for token in ([ids[part]] if part in ids else encode(part))]


def decode_with(tokenizer: Tokenizer, ids: Mapping[str, int], tokens: Sequence[int]) -> str:
    """Decode `tokens`, and spell out those in `ids`."""
    names = {index: name for name, index in ids.items()}
    parts: list[str] = []
    plain: list[int] = []
    for is_named, run in itertools.groupby(tokens, names.__contains__):
        if is_named:
            parts += [names[token] for token in run]
        # Text is decoded after the text before it, since a tokenizer may drop a leading space.
        else:
            before = tokenizer.decode(plain)
            plain += run
            parts.append(tokenizer.decode(plain)[len(before) :])
    return "".join(parts)
