"""A prepared corpus is checked against what `sagpt prepare` recorded, before it is used."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np

from megatron_ext.data.checksums import DamagedCorpusError
from megatron_ext.data.corpus import (
    INDEX_FILE,
    MANIFEST,
    PROMPTS_FILE,
    TOKENS_FILE,
    Corpus,
    corpus_at,
    read_checksums,
)
from megatron_ext.data.indexed import HEADER_BYTES, index_header, token_dtype
from megatron_ext.tokenizers import TOKENIZER_FILES

READ_WHOLE_BYTES = 2**28  # a larger corpus is checked block by block, as it is read
HASHED_BYTES = 2**36  # without checksums; hashing more would outlast the other ranks' timeout
_ENTRIES_AT_ONCE = 1 << 20


def check_corpus(corpus: Corpus) -> None:
    """Check all of a corpus that is small or has no checksums.

    Of a larger one, only the tokenizer and the prompt lengths are checked here. Its tokens and its
    index are checked as they are read.
    """
    checksums = read_checksums(corpus.folder)
    is_read_whole = _size(corpus) <= (READ_WHOLE_BYTES if checksums else HASHED_BYTES)
    if checksums:
        for name in checksums.sizes:
            if is_read_whole or name not in (TOKENS_FILE, INDEX_FILE):
                checksums.check_file(name)
    if is_read_whole and _content_hash(corpus) != corpus.fingerprint:
        raise DamagedCorpusError(
            f"the corpus is damaged or was changed: in {corpus.folder}, {TOKENS_FILE}, "
            f"{INDEX_FILE} and the tokenizer do not match the hash in {MANIFEST}: copy the corpus "
            "again, or run `sagpt prepare` again"
        )


def unchecked_warning(prefix: str) -> str | None:
    """Word a warning for a prepared corpus that has no checksums and is too large to hash."""
    corpus = corpus_at(prefix)
    if corpus is None or _size(corpus) <= HASHED_BYTES or read_checksums(corpus.folder):
        return None
    return (
        f"{corpus.folder} has no checksums and is too large to hash at each start, so damage would "
        f"go unnoticed: `sagpt prepare` with --tokenizer {corpus.folder} and the same input "
        "writes the same tokens with checksums"
    )


def _size(corpus: Corpus) -> int:
    return sum((corpus.folder / name).stat().st_size for name in (TOKENS_FILE, INDEX_FILE))


def _content_hash(corpus: Corpus) -> str | None:
    """Compute the hash that the writer recorded, or None if the index contradicts itself."""
    paths = (corpus.folder / name for name in TOKENIZER_FILES)
    digest = hashlib.sha256(next((path.read_bytes() for path in paths if path.is_file()), b""))
    with open(corpus.folder / TOKENS_FILE, "rb") as tokens:
        hashlib.file_digest(tokens, lambda: digest)
    if (lengths := _document_lengths(corpus.folder / INDEX_FILE, corpus)) is None:
        return None
    digest.update(hashlib.sha256(lengths.data).digest())
    if corpus.has_pairs:
        digest.update((corpus.folder / PROMPTS_FILE).read_bytes())
    return digest.hexdigest()[:32]


def _document_lengths(path: Path, corpus: Corpus) -> np.ndarray | None:
    """Map the lengths, if the rest of the index, which the hash leaves out, follows from them."""
    index, count = np.memmap(path, mode="r"), corpus.documents
    dtype = token_dtype(corpus.vocab_size)
    if index[:HEADER_BYTES].tobytes() != index_header(dtype, count):
        return None
    lengths = np.frombuffer(index, "<i4", count, HEADER_BYTES)
    offsets, documents = np.split(
        np.frombuffer(index, "<i8", -1, HEADER_BYTES + 4 * count), [count]
    )
    end = 0
    for first in range(0, count, _ENTRIES_AT_ONCE):
        part = slice(first, min(count, first + _ENTRIES_AT_ONCE))
        sizes = lengths[part].astype(np.int64) * dtype.itemsize
        if not np.array_equal(offsets[part], end + sizes.cumsum() - sizes):
            return None
        if not np.array_equal(documents[part], np.arange(part.start, part.stop)):
            return None
        end += int(sizes.sum())
    return lengths if documents[-1] == count else None
