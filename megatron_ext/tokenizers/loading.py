"""Opening the tokenizer at a path, whatever its kind."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.hugging_face import HUGGING_FACE_FILES, open_hugging_face
from megatron_ext.tokenizers.sentence_piece import SENTENCEPIECE_FILE, open_sentencepiece
from megatron_ext.util.errors import UsageError

TOKENIZER_FILES = (SENTENCEPIECE_FILE, *HUGGING_FACE_FILES)


def read_tokenizer(path: Path) -> Tokenizer:
    """Open a SentencePiece `.model` file or its folder, or a Hugging Face folder, file or name."""
    file = path / SENTENCEPIECE_FILE if path.is_dir() else path
    if file.is_file() and file.name != HUGGING_FACE_FILES[0]:
        return open_sentencepiece(file)
    if path.suffix == ".model" or (path.is_absolute() and not path.exists()):
        raise UsageError(f"there is no tokenizer at {path}")
    return open_hugging_face(path)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (SENTENCEPIECE_FILE, HUGGING_FACE_FILES[0]))


def require_same_tokenizer(paths: Sequence[Path]) -> None:
    """Refuse tokenizers whose vocabulary differs from that of the corpus, the first path."""
    tokenizers = [read_tokenizer(path) for path in paths]
    entries = [tokenizer.decode(range(tokenizer.vocab_size)) for tokenizer in tokenizers]
    for path, other in zip(paths, entries, strict=True):
        if other != entries[0]:
            raise UsageError(
                f"the corpus and tokenizer in {paths[0]} differ from the tokenizer in {path}: "
                f"use the same corpus, or make one with `sagpt prepare --tokenizer {path}`"
            )
