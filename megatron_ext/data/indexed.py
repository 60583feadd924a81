"""This module writes Megatron's `.bin` and `.idx` files in constant memory.

Megatron's `IndexedDatasetBuilder` takes 6 s and 750 MB to import, and holds lists with an entry
for every document. The tests hold these files to its bytes.
"""

from __future__ import annotations

import shutil
import struct
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from megatron_ext.data.corpus import INDEX_FILE, TOKENS_FILE, Corpus

_HEADER = struct.Struct("<9sQBQQ")
HEADER_BYTES = _HEADER.size
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_ENTRIES_AT_ONCE = 1 << 16


class Block(NamedTuple):
    """A block is a run of encoded documents, ready to be written."""

    tokens: np.ndarray  # consecutive documents, each with its end token
    lengths: np.ndarray  # int32
    prompt_lengths: np.ndarray | None = None  # int32, if the documents are pairs


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")  # Megatron's threshold


def pack(documents: Sequence[np.ndarray], eod_id: int, dtype: np.dtype) -> Block:
    """Join documents, each followed by `eod_id`. Those without tokens are left out."""
    lengths = np.fromiter(map(len, documents), np.int32, len(documents))
    lengths = lengths[lengths > 0]
    tokens = np.concatenate(documents).astype(dtype)
    return Block(np.insert(tokens, lengths.cumsum(), eod_id), lengths + 1)


def write_indexed(folder: Path, blocks: Iterable[Block], dtype: np.dtype) -> None:
    """Write both files, with one sequence a document as in Megatron's GPT preprocessing."""
    with (
        open(folder / TOKENS_FILE, "wb") as tokens,
        open(folder / INDEX_FILE, "wb") as index,
        tempfile.TemporaryFile(dir=folder) as offsets,
    ):
        index.seek(HEADER_BYTES)
        count = 0
        for block in blocks:
            starts = block.lengths.cumsum(dtype=np.int64) - block.lengths
            offsets.write((tokens.tell() + starts * dtype.itemsize).astype("<i8").tobytes())
            index.write(block.lengths.astype("<i4").tobytes())
            tokens.write(block.tokens.tobytes())
            count += len(block.lengths)
        offsets.seek(0)
        shutil.copyfileobj(offsets, index)
        _write_range(index, count + 1)
        index.seek(0)
        index.write(index_header(dtype, count))


def first_document(corpus: Corpus) -> list[int]:
    (length,) = np.fromfile(corpus.folder / INDEX_FILE, "<i4", 1, offset=HEADER_BYTES)
    return np.fromfile(corpus.folder / TOKENS_FILE, token_dtype(corpus.vocab_size), length).tolist()


def index_header(dtype: np.dtype, documents: int) -> bytes:
    return _HEADER.pack(b"MMIDIDX", 1, _DTYPE_CODES[dtype.name], documents, documents + 1)


def _write_range(file: IO[bytes], stop: int) -> None:
    for start in range(0, stop, _ENTRIES_AT_ONCE):
        file.write(np.arange(start, min(stop, start + _ENTRIES_AT_ONCE), dtype="<i8").tobytes())
