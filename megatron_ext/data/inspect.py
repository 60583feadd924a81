"""These functions sample a Megatron `.bin`/`.idx` pair, so they are quick however large it is."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megatron_ext.data.corpus import PROMPTS_FILE, corpus_at
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.util.errors import UsageError

# Files of up to 64 MiB are read whole, and larger ones in this many evenly spaced windows.
WINDOWS, WINDOW_BYTES = 256, 2**18
DOCUMENTS_SAMPLED = 100


def fingerprint(prefix: str) -> str:
    """Hash the sizes of the data's files and their sampled windows."""
    digest, corpus = hashlib.sha256(), corpus_at(prefix)
    prompts = [corpus.folder / PROMPTS_FILE] if corpus and corpus.has_pairs else []
    for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin"), *prompts):
        digest.update(str(path.stat().st_size).encode())
        for _, window in _windows(path):
            digest.update(window)
    return digest.hexdigest()


def index_version(prefix: str) -> int:
    """Tell apart `.idx` files that `fingerprint` only samples, by the time of writing."""
    status = Path(f"{prefix}.idx").stat()
    return status.st_mtime_ns if status.st_size > WINDOWS * WINDOW_BYTES else 0


def blend_fingerprint(fingerprints: Sequence[str], weights: list[float] | None = None) -> str:
    """Hash the fingerprints and weights of the training data, as checkpoints store it."""
    return hashlib.sha256(repr((list(fingerprints), weights)).encode()).hexdigest()[:16]


def check_tokens(prefix: str, vocab_size: int, eod_id: int | None) -> None:
    """Check sampled ids against the vocabulary, and that documents end with `eod_id` if given."""
    dataset, tokens = CheckedDataset(prefix), Path(f"{prefix}.bin")
    index = dataset.index
    size = dataset.token_range(0, len(dataset))[1] * index.dtype_size if len(dataset) else 0
    if tokens.stat().st_size < size or tokens.stat().st_size % index.dtype_size:
        raise UsageError(
            f"{tokens} is truncated or has another corpus's index, which describes {size} bytes: "
            "copy both again"
        )
    for offset, window in _windows(tokens):
        ids = np.frombuffer(window, index.dtype)
        if not 0 <= ids.min() <= ids.max() < vocab_size:  # damage is the likelier cause
            dataset.check_token_range(
                offset // index.dtype_size, offset // index.dtype_size + len(ids)
            )
        check_ids(ids, vocab_size, str(tokens))
    ends = index.document_indices[1 : DOCUMENTS_SAMPLED + 1] - 1
    last_tokens = [int(token) for end in ends for token in dataset.get(int(end))[-1:]]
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
    dtype = CheckedDataset(prefix).index.dtype
    sample = b"".join(window for _, window in _windows(Path(f"{prefix}.bin")))
    counts = np.bincount(np.frombuffer(sample, dtype))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _windows(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, content) of the sampled windows."""
    count = -(-path.stat().st_size // WINDOW_BYTES)
    with path.open("rb") as file:
        for window in np.linspace(0, count - 1, min(count, WINDOWS)).round():
            file.seek(int(window) * WINDOW_BYTES)
            yield file.tell(), file.read(WINDOW_BYTES)
