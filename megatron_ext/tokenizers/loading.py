"""Open the tokenizer at a path, whatever its kind."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from megatron_ext.tokenizers import hugging_face
from megatron_ext.tokenizers.base import PROBES, Tokenizer
from megatron_ext.tokenizers.hugging_face import HUGGING_FACE_FILES, MODEL_FILE, SETTINGS_FILE
from megatron_ext.tokenizers.sentence_piece import (
    SENTENCEPIECE_FILE,
    SPACE_MARK,
    open_sentencepiece,
)
from megatron_ext.tokenizers.special import text_vocab_size
from megatron_ext.util.errors import UsageError

TOKENIZER_FILES = (SENTENCEPIECE_FILE, *HUGGING_FACE_FILES)
_BYTE_PAIR_FILES = ("vocab.json", "merges.txt")
_MANIFESTS = ("corpus.json", "sagpt.json")
# An export of a SentencePiece model has no other settings than these.
_BARE_SETTINGS = {"tokenizer_class", "auto_map", "eos_token", "bos_token", "unk_token"}
_BARE_SETTINGS |= {"pad_token", "padding_side"}


def read_tokenizer(path: Path, merges: Path | None = None) -> Tokenizer:
    """Open a tokenizer's file, folder or name on the Hub, or a vocabulary with its `merges`."""
    if merges:
        return hugging_face.open_byte_pairs(path, merges)
    if path.is_dir():
        return _open_folder(path)
    if path.is_file():
        return _open_file(path)
    if path.suffix in (".model", ".json") or path.is_absolute():
        raise UsageError(f"there is no tokenizer at {path}")
    return hugging_face.open_pretrained(path)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def require_same_tokenizer(paths: Sequence[Path]) -> None:
    """Refuse tokenizers whose vocabulary differs from that of the corpus, the first path."""
    if paths:
        choose_tokenizer({(path,): read_tokenizer(path) for path in paths})


def choose_tokenizer(tokenizers: Mapping[tuple[Path, ...], Tokenizer]) -> tuple[Path, ...]:
    """Pick the tokenizer with the most settings that encodes as the first does, and return its key.

    The keys are the tokenizers' paths, and the first tokenizer is that of the data. One with
    another vocabulary is refused, unless it only has more or fewer special tokens at its end. Then
    the longest vocabulary is picked.
    """
    (first, *_), data = next(iter(tokenizers.items()))
    vocabulary, text_size = _vocabulary(data), text_vocab_size(data)
    for (path, *_), tokenizer in tokenizers.items():
        own = _vocabulary(tokenizer)
        shorter, vocabulary = sorted((own, vocabulary), key=len)
        if vocabulary[: len(shorter)] != shorter or (
            len(own) != data.vocab_size and text_vocab_size(tokenizer) != text_size
        ):
            raise UsageError(
                f"the corpus and tokenizer in {first} differ from the tokenizer in {path}: "
                f"use the same corpus, or make one with `sagpt prepare --tokenizer {path}`"
            )
    alike = [paths for paths, tokenizer in tokenizers.items() if _encode_alike(data, tokenizer)]
    sizes = {paths: (each.vocab_size, len(each.settings)) for paths, each in tokenizers.items()}
    return max(alike or tokenizers, key=sizes.__getitem__)


def _open_file(file: Path) -> Tokenizer:
    if file.name == MODEL_FILE and _is_ours(file.parent):
        return hugging_face.open_saved(file.parent)
    if file.suffix == ".json" or (file.suffix != ".model" and _head(file).startswith(b"{")):
        return hugging_face.open_json(file)
    return open_sentencepiece(file)


def _open_folder(folder: Path) -> Tokenizer:
    names = {file.name for file in folder.iterdir()}
    sentencepiece = folder / SENTENCEPIECE_FILE
    if _is_ours(folder) and has_tokenizer(folder):
        if sentencepiece.is_file():
            return open_sentencepiece(sentencepiece)
        return hugging_face.open_saved(folder)
    if sentencepiece.is_file() and names.isdisjoint((*HUGGING_FACE_FILES, "added_tokens.json")):
        return open_sentencepiece(sentencepiece)
    if names.isdisjoint((SETTINGS_FILE, "config.json", "special_tokens_map.json")):
        return _open_unconfigured(folder, names)
    tokenizer = hugging_face.open_pretrained(folder)
    if sentencepiece.is_file() and _is_bare(folder):
        original = open_sentencepiece(sentencepiece)
        if _vocabulary(original) == _vocabulary(tokenizer) and _encode_alike(original, tokenizer):
            return original  # an export comes back as the tokenizer that it was made from
    return tokenizer


def _open_unconfigured(folder: Path, names: set[str]) -> Tokenizer:
    """Open a folder that says nothing of transformers' settings."""
    if MODEL_FILE in names:
        return hugging_face.open_json(folder / MODEL_FILE)
    if names.issuperset(_BYTE_PAIR_FILES):
        return hugging_face.open_byte_pairs(*(folder / name for name in _BYTE_PAIR_FILES))
    raise UsageError(f"there is no tokenizer at {folder}: give the tokenizer's own file or folder")


def _is_ours(folder: Path) -> bool:
    """Tell whether this is a corpus or checkpoint, whose tokenizer `Tokenizer.save` wrote."""
    files = (folder / name for name in _MANIFESTS)
    return any(file.is_file() and b'"format_version"' in _head(file) for file in files)


def _is_bare(folder: Path) -> bool:
    """Tell whether a folder has only the files and settings of an exported SentencePiece model."""
    if any(folder.glob("*.jinja")) or not all((folder / n).is_file() for n in TOKENIZER_FILES):
        return False
    return json.loads((folder / SETTINGS_FILE).read_bytes()).keys() <= _BARE_SETTINGS


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(1024)


def _vocabulary(tokenizer: Tokenizer) -> list[str]:
    return [piece.replace(SPACE_MARK, " ") for piece in tokenizer.pieces()]


def _encode_alike(one: Tokenizer, other: Tokenizer) -> bool:
    return one.eod_id == other.eod_id and all(one.encode(t) == other.encode(t) for t in PROBES)
