"""Quick looks into a Megatron `.bin`/`.idx` pair, however large it is."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megatron_ext.util.errors import UsageError

# Files of up to 64 MiB are read whole, and larger ones in this many evenly spaced windows.
WINDOWS, WINDOW_BYTES = 256, 2**18
DOCUMENTS_SAMPLED = 100


def fingerprint(prefix: str) -> str:
    """Hash the sizes of both files and their sampled windows."""
    digest = hashlib.sha256()
    for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
        if not path.is_file():
            raise UsageError(f"{path} does not exist: a data path is the name before .bin and .idx")
        digest.update(str(path.stat().st_size).encode())
        for window in _windows(path):
            digest.update(window)
    return digest.hexdigest()


def check_tokens(prefix: str, vocab_size: int, eod_id: int | None) -> None:
    """Check sampled ids against the vocabulary, and that documents end with `eod_id` if given."""
    try:
        dataset = IndexedDataset(prefix)
        index = dataset.index
        size = int(index.sequence_lengths.sum(dtype=np.int64)) * np.dtype(index.dtype).itemsize
    except (AssertionError, ValueError, OSError, struct.error) as error:
        raise UsageError(f"{prefix} is not a readable Megatron corpus: {error}") from None
    tokens = Path(f"{prefix}.bin")
    if tokens.stat().st_size < size:
        raise UsageError(f"{tokens} is truncated: its index describes {size} bytes")
    for window in _windows(tokens):
        check_ids(np.frombuffer(window, index.dtype), vocab_size, str(tokens))
    ends = index.document_indices[1 : DOCUMENTS_SAMPLED + 1] - 1
    last_tokens = [int(token) for end in ends for token in dataset[int(end)][-1:]]
    if eod_id is not None and last_tokens and eod_id not in last_tokens:
        raise UsageError(
            f"the documents of {prefix} do not end with the end-of-document id {eod_id} (the first "
            f"ends with {last_tokens[0]}): give the right --null-tokenizer-eod-id or tokenizer"
        )


def check_ids(ids: np.ndarray, vocab_size: int, where: str) -> None:
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= vocab_size:
        raise UsageError(
            f"{where} holds the token id {low if low < 0 else high}, beyond the vocabulary of "
            f"{vocab_size}: use its own tokenizer, or --vocab-size {high + 1} or more"
        )


def unigram_entropy(prefix: str) -> float:
    """Estimate the entropy of the token frequencies, in nats a token like the loss."""
    dtype = IndexedDataset(prefix).index.dtype
    counts = np.bincount(np.frombuffer(b"".join(_windows(Path(f"{prefix}.bin"))), dtype))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _windows(path: Path) -> Iterator[bytes]:
    count = -(-path.stat().st_size // WINDOW_BYTES)
    with path.open("rb") as file:
        for window in np.linspace(0, count - 1, min(count, WINDOWS)).round():
            file.seek(int(window) * WINDOW_BYTES)
            yield file.read(WINDOW_BYTES)
