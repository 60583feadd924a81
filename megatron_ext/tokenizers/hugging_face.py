"""Hugging Face's tokenizers behind the interface of ours. Needs the `hf` extra."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.sentence_piece import SPACE_MARK, SentencePieceTokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

HUGGING_FACE_FILES = ("tokenizer.json", "tokenizer_config.json")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, model: bytes, eos_token: str) -> None:
        self.model, self._eos_token = model, eos_token
        self._backend = backend = require("tokenizers", "hf").Tokenizer.from_buffer(model)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # as text
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.eod_id = backend.token_to_id(eos_token)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._without_end_tokens(t, e.ids) for t, e in zip(texts, encoded, strict=True)]

    def _without_end_tokens(self, text: str, ids: list[int]) -> np.ndarray:
        """Encode text that spells the end token in parts, if the vocabulary took it for one."""
        if self.eod_id in ids and len(self._eos_token) > 1:
            ids, parts = [], text.split(self._eos_token)
            for index, part in enumerate(parts):
                part = (
                    self._eos_token[1:] * (index > 0)
                    + part
                    + self._eos_token[0] * (index < len(parts) - 1)
                )
                ids += self._backend.encode(part, add_special_tokens=False).ids
        return np.array(ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids])

    def save(self, folder: Path) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self._eos_token}
        for name, content in zip(
            HUGGING_FACE_FILES, (self.model, json.dumps(settings).encode()), strict=True
        ):
            (folder / name).write_bytes(content)


def open_hugging_face(source: str | Path) -> HuggingFaceTokenizer:
    """Open a folder, its `tokenizer.json` or a name on the Hub. No repository's code is run."""
    folder = Path(source).parent if Path(source).is_file() else Path(source)
    model, settings = (folder / name for name in HUGGING_FACE_FILES)
    try:
        # Reading these two files spares the seconds that transformers takes to import.
        eos = json.loads(settings.read_bytes()).get("eos_token") if settings.is_file() else None
        if model.is_file() and isinstance(eos, str):
            tokenizer = HuggingFaceTokenizer(model.read_bytes(), eos)
        else:
            loaded = require("transformers", "hf").AutoTokenizer.from_pretrained(
                str(folder), trust_remote_code=False
            )
            tokenizer = HuggingFaceTokenizer(
                loaded.backend_tokenizer.to_str().encode(), loaded.eos_token or ""
            )
    except UsageError:
        raise
    except Exception as error:  # both libraries raise all kinds
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot open {source} as a Hugging Face tokenizer: {reason}") from None
    if tokenizer.eod_id is None:
        raise UsageError(f"{source} has no end-of-sequence token to end documents with")
    return tokenizer


def convert(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """Convert a tokenizer trained here. Ids are the same, except for text that holds U+2581."""
    assert isinstance(tokenizer, SentencePieceTokenizer)
    library = require("tokenizers", "hf")
    pieces = tokenizer.pieces()
    ids = {piece: index for index, piece in enumerate(pieces)}
    # SentencePiece joins the pair whose result ranks first, and ids are in the order of rank.
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    backend = library.Tokenizer(
        library.models.BPE(ids, merges, unk_token=pieces[0], byte_fallback=True)
    )
    backend.normalizer = library.normalizers.Replace(" ", SPACE_MARK)
    steps = library.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace(SPACE_MARK, " "), steps.ByteFallback(), steps.Fuse()]
    )
    backend.add_special_tokens([pieces[tokenizer.eod_id]])
    return HuggingFaceTokenizer(backend.to_str().encode(), pieces[tokenizer.eod_id])
