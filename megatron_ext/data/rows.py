"""This module opens Megatron's token rows and their blends without a pass over the documents."""

from __future__ import annotations

import math
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.utils import Split

from megatron_ext.data.reader import CheckedDataset
from megatron_ext.util.errors import UsageError

ENDLESS = 2**48
SPLIT_WORDS = {Split.train: "training", Split.valid: "validation", Split.test: "test"}


class Rows(GPTDataset):
    """This dataset gives rows of a corpus's tokens. Each epoch has the same rows in a new order.

    Megatron shuffles all epochs together, so a longer run would reorder its earlier samples.
    """

    first_row = 0  # where an earlier mixture has left off

    def __init__(self, tokens: Any, path: Any, documents: range, wanted: Any, *rest: Any) -> None:
        self._documents = documents
        super().__init__(tokens, path, documents, None, *rest)
        self.epoch_size = len(self.shuffle_index)
        self._wanted = wanted or 0

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: GPTDatasetConfig) -> Any:
        return CheckedDataset(dataset_path, mmap=config.mmap_bin_files)

    def __len__(self) -> int:
        return max(self._wanted, self.epoch_size) if self.epoch_size else 0

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"row": self._read(self._offset(index))}

    def trace(self, index: int) -> tuple[list[int], list[int]]:
        """Return a row's tokens, and the numbers of its documents in the corpus."""
        tokens, documents = self._query_document_sample_shuffle_indices(self._offset(index))[:2]
        return tokens.tolist(), documents.tolist()

    def _offset(self, index: int) -> int:
        seed = f"{self.config.random_seed}/epoch"
        return epoch_offset(self.first_row + int(index), self.epoch_size, seed)

    def _read(self, offset: int) -> Any:
        return self._query_document_sample_shuffle_indices(offset)[0]

    def describe(self) -> str:
        return f"{self.epoch_size:,} rows"

    def warnings(self) -> list[str]:
        return []

    def too_short(self) -> UsageError:
        """Word the refusal of a corpus, or a share of one, that has no row."""
        fixes = "add text, or lower --seq-length"
        if len(self._documents) < len(self.dataset):
            fixes = f"raise its share in --split, {fixes}"
        return UsageError(
            f"the {SPLIT_WORDS[self.index_split]} data of {self.dataset_path} is shorter than one "
            f"sample of {self.config.sequence_length + 1} tokens, with "
            f"{self._count_tokens(self._documents)} in {len(self._documents)} of its "
            f"{len(self.dataset):,} documents: {fixes}"
        )

    def _build_document_sample_shuffle_indices(self) -> tuple[np.ndarray, ...]:
        length = self.config.sequence_length
        # The first documents settle it, unless Megatron's tools left empty ones among them.
        counts = map(self._count_tokens, (self._documents[: length + 1], self._documents))
        if not any(count > length for count in counts):
            return (np.empty(0),) * 3
        return super()._build_document_sample_shuffle_indices()

    def _get_num_tokens_per_epoch(self) -> int:
        """Count the tokens. Megatron asks only to build an index, and then needs the array too."""
        self.indices = np.arange(self._documents.start, self._documents.stop, dtype=np.int32)
        return self._count_tokens(self._documents)

    def _count_tokens(self, documents: range) -> int:
        return int(self.dataset.lengths(documents.start, documents.stop).sum(dtype=np.int64))


class MockRows(Rows, MockGPTDataset):
    build_low_level_dataset = staticmethod(MockGPTDataset.build_low_level_dataset)

    def _count_tokens(self, documents: range) -> int:
        return int(self.dataset.sequence_lengths[documents.start : documents.stop].sum())


class RowsBuilder(BlendedMegatronDatasetBuilder):
    """This builder makes the three splits on one rank. Rank 0 must go first, to write the index.

    Megatron's builder lists every document on every rank, and waits at barriers that rank 0
    never reaches once it has refused the data.
    """

    def __init__(
        self, config: GPTDatasetConfig, rows: type[Rows], sizes: list[int], evaluates: bool
    ) -> None:
        super().__init__(MockRows if config.mock else rows, sizes, lambda: True, config)
        self._evaluates = evaluates

    def _build_megatron_dataset_splits(self, path: Any, split: Any, sizes: Any) -> list[Any]:
        tokens = self.cls.build_low_level_dataset(path, self.config)
        count = self.cls.numel_low_level_dataset(tokens)
        shares = [share and range(*(round(bound * count) for bound in share)) for share in split]
        return [
            None
            if documents is None
            else self.cls(tokens, path, documents, size, name, self.config)
            for documents, size, name in zip(shares, sizes, Split, strict=True)
        ]

    def _build_megatron_datasets_parallel(self, paths: Any, split: Any, sizes: Any) -> list[Any]:
        def build(path: str, wanted: list[int | None]) -> list[Any]:
            # Rows repeat, so a blend with weights cannot draw too many of them.
            endless = [size and ENDLESS for size in wanted]
            return self._build_megatron_dataset_splits(path, split, endless)

        with ThreadPoolExecutor(self.config.num_dataset_builder_threads) as pool:
            return [list(members) for members in zip(*pool.map(build, paths, sizes), strict=True)]

    def build_generic_dataset(self, cls: Any, _built: Any, _wait: Any, *args: Any) -> Any:
        """Blend one split's corpora. Held-out data that is unused or has no row is left out."""
        members = args[0]
        short = [rows for rows in members if not len(rows)]
        if not short:
            return cls(*args)
        is_needed = self._evaluates and len(short) < len(members)
        if is_needed or short[0].index_split == Split.train:
            raise UsageError(f"{short[0].too_short()}, or leave it out of the blend")
        return None


def epoch_offset(index: int, size: int, seed: str) -> int:
    """Map an index to a row. Later epochs take a random stride, which needs no stored order."""
    epoch, offset = divmod(index, size)
    if not epoch:
        return offset
    draw = random.Random(f"{seed} {epoch}").random
    shift, stride = int(draw() * size), int(draw() * size)
    while math.gcd(stride, size) != 1:
        stride += 1
    return (offset * stride + shift) % size
