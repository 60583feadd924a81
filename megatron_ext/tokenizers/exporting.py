"""Write a tokenizer for transformers, and check what `AutoTokenizer` makes of it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ext.tokenizers.base import PROBES, Tokenizer
from megatron_ext.tokenizers.hugging_face import (
    CLASS_SETTINGS,
    PLAIN_CLASS,
    HuggingFaceTokenizer,
    auto_tokenizer,
    convert,
    pipeline,
)
from megatron_ext.util.errors import UsageError

_PLAIN = {"tokenizer_class": PLAIN_CLASS}
# For some model types, such as qwen2, AutoTokenizer heeds the class only if there is an auto_map.
_PINNED = _PLAIN | {"auto_map": {"AutoTokenizer": [None, f"transformers.{PLAIN_CLASS}"]}}
_CHECKED_SETTINGS = ("bos_token", "pad_token", "unk_token", "model_max_length", *CLASS_SETTINGS)
_SAMPLED_ENTRIES = 2000


def export_tokenizer(tokenizer: Tokenizer, folder: Path, padding_side: str | None = None) -> Any:
    """Write a tokenizer, check it, and return it as `AutoTokenizer` loads it.

    Write `config.json` first: the model's type can decide the tokenizer's class. Given a
    `padding_side`, a tokenizer without a pad token pads there, with its end token.
    """
    tokenizer.save(folder)
    converted = convert(tokenizer)
    wanted, settings = pipeline(converted.model), dict(converted.settings)
    if padding_side and not settings.get("pad_token"):
        settings |= {"pad_token": settings["eos_token"], "padding_side": padding_side}
    for override in ({}, _PLAIN, _PINNED):
        HuggingFaceTokenizer(converted.model, settings | override).save(folder)
        try:
            loaded = auto_tokenizer(folder)
        except Exception:  # a model's own class may reject another kind of vocabulary
            if override is _PINNED:
                raise
            continue
        is_plain = type(loaded).__name__ == "TokenizersBackend"
        if is_plain or pipeline(loaded.backend_tokenizer.to_str().encode()) == wanted:
            break
    check_exported(tokenizer, loaded, settings if tokenizer.settings else {})
    return loaded


def to_transformers(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer as `AutoTokenizer` would load it from an export."""
    with tempfile.TemporaryDirectory() as folder:
        return export_tokenizer(tokenizer, Path(folder))


def check_exported(tokenizer: Tokenizer, loaded: Any, settings: Mapping[str, Any]) -> None:
    """Refuse a tokenizer of transformers' whose ids or settings are not those of `tokenizer`."""
    for name, ours, theirs in (*_ids(tokenizer, loaded), *_settings(tokenizer, loaded, settings)):
        if ours != theirs:
            raise UsageError(
                f"transformers cannot reproduce this tokenizer: for {name}, training used "
                f"{ours!r:.200} and AutoTokenizer gives {theirs!r:.200}"
            )


def _ids(tokenizer: Tokenizer, loaded: Any) -> list[tuple[str, Any, Any]]:
    """Encode fixed texts, and texts made of entries from all over the vocabulary."""
    sample = range(0, tokenizer.vocab_size, tokenizer.vocab_size // _SAMPLED_ENTRIES + 1)
    own = [tokenizer.decode(sample[at : at + 8]) for at in range(0, len(sample), 8)]
    # In training, text that spells a special token stays text.
    special = [token.content for token in loaded.added_tokens_decoder.values() if token.special]
    texts = [*PROBES, *(text for text in own if text.isascii() and text.isprintable())]
    return [
        (repr(text), tokenizer.encode(text), loaded.encode(text, add_special_tokens=False))
        for text in texts
        if not any(token in text for token in special)
    ]


def _settings(tokenizer: Tokenizer, loaded: Any, wanted: Mapping[str, Any]) -> list[Any]:
    settings = dict(wanted)
    if isinstance(templates := settings.get("chat_template"), list):
        settings["chat_template"] = {entry["name"]: entry["template"] for entry in templates}
    names = [name for name in (*_CHECKED_SETTINGS, "chat_template") if name in settings]
    pairs = [(name, settings[name], getattr(loaded, name)) for name in names]
    return [("the end token", tokenizer.eod_id, loaded.eos_token_id), *pairs]
