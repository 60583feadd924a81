"""This module extends Megatron's reader of `.bin` and `.idx` files to check each block it reads."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megatron_ext.data.corpus import INDEX_FILE, TOKENS_FILE, corpus_at, read_checksums
from megatron_ext.data.indexed import HEADER_BYTES
from megatron_ext.util.errors import UsageError


class CheckedDataset(IndexedDataset):
    """This dataset checks a corpus's documents against any checksums. Opening it is O(1)."""

    def initialize(self, path_prefix: str, *options: Any) -> None:
        corpus = corpus_at(path_prefix)
        self._checksums = read_checksums(corpus.folder) if corpus else None
        if self._checksums:  # Megatron reads the header and the last entry at once
            size = self._checksums.sizes[INDEX_FILE]
            self._checksums.check_file(INDEX_FILE, 0, HEADER_BYTES)
            self._checksums.check_file(INDEX_FILE, size - 8, size)
        if not Path(f"{path_prefix}.bin").stat().st_size:
            raise UsageError(f"{path_prefix}.bin is empty: copy it again, or make it again")
        try:
            super().initialize(path_prefix, *options)
            assert self.index.document_indices[-1] == len(self), "its counts disagree"
        except (AssertionError, IndexError, OverflowError, ValueError, struct.error) as error:
            raise UsageError(
                f"{path_prefix} is not a readable Megatron corpus ({error}): "
                f"copy {path_prefix}.idx again, or make it again"
            ) from None

    def __del__(self) -> None:
        """Do nothing: Megatron's prints a traceback if opening had failed."""

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> Any:
        """Read `length` tokens of a document, from `offset` on."""
        if self._checksums:
            start, stop = self.token_range(int(idx), int(idx) + 1)
            start += int(offset)
            self.check_token_range(start, stop if length is None else start + int(length))
        return super().get(idx, offset, length)

    def gather(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read whole documents, and return their tokens end to end, and their lengths."""
        index, checksums = self.index, self._checksums
        if checksums:
            entries = HEADER_BYTES + np.concatenate([4 * documents, 4 * len(self) + 8 * documents])
            checksums.check_ranges(INDEX_FILE, entries, entries + 8, self._index_bytes)
        starts, lengths = index.sequence_pointers[documents], index.sequence_lengths[documents]
        if checksums:
            stops = starts + lengths.astype(np.int64) * index.dtype_size
            checksums.check_ranges(TOKENS_FILE, starts, stops, self._token_bytes)
        places = zip(lengths.tolist(), starts.tolist(), strict=True)
        parts = [self.bin_reader.read(index.dtype, *place) for place in places]
        return np.concatenate(parts), lengths

    def token_range(self, first: int, stop: int) -> tuple[int, int]:
        """Find where documents `first` to `stop`, at least one, lie among all tokens."""
        offsets = HEADER_BYTES + 4 * len(self)
        for document in {first, stop - 1}:
            self._check_index(offsets + 8 * document, offsets + 8 * document + 8)
        start, last = (
            int(self.index.sequence_pointers[document]) // self.index.dtype_size
            for document in (first, stop - 1)
        )
        return start, last + int(self.lengths(stop - 1, stop)[0])

    def lengths(self, first: int, stop: int) -> np.ndarray:
        """Read the lengths of documents `first` to `stop`."""
        self._check_index(HEADER_BYTES + 4 * first, HEADER_BYTES + 4 * stop)
        return self.sequence_lengths[first:stop]

    def check_token_range(self, start: int, stop: int) -> None:
        if self._checksums:
            size = self.index.dtype_size
            self._checksums.check(TOKENS_FILE, start * size, stop * size, self._token_bytes)

    def _check_index(self, start: int, stop: int) -> None:
        if self._checksums:
            self._checksums.check(INDEX_FILE, start, stop, self._index_bytes)

    def _token_bytes(self, start: int, stop: int) -> np.ndarray:
        return self.bin_reader.read(np.uint8, stop - start, start)

    def _index_bytes(self, start: int, stop: int) -> memoryview:
        return self.index.bin_buffer[start:stop]
