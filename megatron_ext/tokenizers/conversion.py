"""Rebuild a SentencePiece model from the tokenizers library's parts. Needs the `hf` extra.

transformers' own conversions each assume one family's normalisation, and change others' ids.
"""

from __future__ import annotations

import re
from typing import Any

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.sentence_piece import SPACE_MARK
from megatron_ext.tokenizers.special import text_vocab_size
from megatron_ext.util.extras import require

# With this unigram score, text that spells an entry is encoded by its characters instead.
_NEVER = -1000.0


def rebuild(tokenizer: Tokenizer) -> tuple[bytes, dict[str, str]]:
    """Convert a SentencePiece model to the content of a `tokenizer.json` and its special tokens."""
    proto = require("sentencepiece.sentencepiece_model_pb2", "hf").ModelProto()
    proto.ParseFromString(tokenizer.model)
    # A tokenizer trained here spells the space mark in bytes. The rebuilt one does the same if its
    # vocabulary holds real spaces in place of the mark.
    space = " " if tokenizer.trained_here else SPACE_MARK
    for entry in proto.pieces:
        entry.piece = entry.piece.replace(SPACE_MARK, space)
    backend = _backend(proto)
    backend.normalizer = _normalizer(proto.normalizer_spec, space)
    backend.decoder = _decoder(proto.normalizer_spec, space)
    # Training never reads a start token, so one trained here has none to offer.
    roles = ("eos",) if tokenizer.trained_here else ("eos", "bos", "unk", "pad")
    ids = {role: getattr(proto.trainer_spec, f"{role}_id") for role in roles}
    ids["eos"] = tokenizer.eod_id
    settings = {f"{role}_token": proto.pieces[n].piece for role, n in ids.items() if n >= 0}
    appended = [entry.piece for entry in proto.pieces[text_vocab_size(tokenizer) :]]
    backend.add_special_tokens([*settings.values(), *appended])
    return backend.to_str().encode(), settings


def _backend(proto: Any) -> Any:
    library, spec = require("tokenizers", "hf"), proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        matched = (proto.SentencePiece.NORMAL, proto.SentencePiece.USER_DEFINED)
        scores = [(e.piece, e.score if e.type in matched else _NEVER) for e in proto.pieces]
        return library.Tokenizer(library.models.Unigram(scores, spec.unk_id, spec.byte_fallback))
    symbols = [entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED]
    model = library.models.BPE(
        {entry.piece: index for index, entry in enumerate(proto.pieces)},
        _merges(proto),
        unk_token=proto.pieces[spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=bool(symbols),  # no merge leads to a symbol that the user defined
    )
    backend = library.Tokenizer(model)
    if symbols:
        pattern = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        backend.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(pattern), "isolated")
    return backend


def _merges(proto: Any) -> list[tuple[str, str]]:
    """List the merges by rank. SentencePiece joins the pair whose result scores highest."""
    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    ranked = sorted(scores, key=lambda piece: -scores[piece])
    splits = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in splits if left in scores and right in scores]


def _normalizer(spec: Any, space: str) -> Any:
    library = require("tokenizers", "hf")
    kinds, steps = library.normalizers, []
    if spec.precompiled_charsmap:
        steps.append(kinds.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(kinds.Replace(library.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(kinds.Prepend(space))
    return kinds.Sequence([*steps, kinds.Replace(" ", space)])


def _decoder(spec: Any, space: str) -> Any:
    kinds = require("tokenizers", "hf").decoders
    steps = [kinds.Replace(space, " "), kinds.ByteFallback(), kinds.Fuse()]
    return kinds.Sequence([*steps, kinds.Strip(" ", 1, 0)] if spec.add_dummy_prefix else steps)
