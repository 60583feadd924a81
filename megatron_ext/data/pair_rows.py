"""This module reads rows of whole pairs, which Megatron blends as it does rows of text."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.data.corpus import PROMPTS_FILE, corpus_at
from megatron_ext.data.packing import Packing, pack_pairs
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.data.rows import SPLIT_WORDS, Rows
from megatron_ext.data.splits import RANDOM, documents_at
from megatron_ext.objectives.documents import Documents
from megatron_ext.util.errors import UsageError


class PairReader:
    """This reader gives some of the documents of a corpus of pairs, numbered from 0."""

    def __init__(self, dataset: CheckedDataset, documents: range | np.ndarray) -> None:
        corpus = corpus_at(dataset.path_prefix)
        if not (corpus and corpus.has_pairs):
            raise UsageError(
                f"{dataset.path_prefix} is running text, and the pairs objective needs pairs: "
                "make them with `sagpt prepare --prompt-key K --answer-key K`, or choose another "
                "--objective"
            )
        self._dataset, self._documents = dataset, documents
        self._prompts = np.asarray(np.memmap(corpus.folder / PROMPTS_FILE, "<i4", mode="r"))

    def sizes(self) -> np.ndarray:
        """Count the positions that each pair takes. Its end token is only a label."""
        if isinstance(self._documents, range):
            return self._dataset.lengths(self._documents.start, self._documents.stop) - 1
        return self._dataset.lengths(0, len(self._dataset))[self._documents] - 1

    def documents(self, packing: Packing, index: int) -> np.ndarray:
        """Return the numbers that a row's pairs have in the corpus."""
        pairs = packing.order[packing.bounds[index] : packing.bounds[index + 1]]
        return self.numbers(pairs)

    def numbers(self, pairs: np.ndarray) -> np.ndarray:
        """Return the numbers that these pairs have in the corpus."""
        chosen = self._documents
        return pairs + chosen.start if isinstance(chosen, range) else chosen[pairs]

    def prompt_and_answer(self, pair: int) -> tuple[list[int], list[int]]:
        """Return a pair's ids, without its end token."""
        number = self.numbers(np.array([pair]))
        ids, cut = self._dataset.gather(number)[0].tolist(), self._prompts[number[0]]
        return ids[:cut], ids[cut:-1]

    def row(self, packing: Packing, index: int) -> Documents:
        documents = self.documents(packing, index)
        return Documents(*self._dataset.gather(documents), self._prompts[documents])


class PairRows(Rows):
    """This dataset gives rows of whole pairs. Every epoch has the same rows, in its own order."""

    def _build_document_sample_shuffle_indices(self) -> tuple[Any, ...]:
        """Pack the pairs or open their packing, in place of Megatron's index."""
        documents = documents_at(self._documents, self.dataset_path, self.config.split)
        self._reader = PairReader(self.dataset, documents)
        length, seed = self.config.sequence_length, self.config.random_seed
        name = hashlib.sha256(repr((self.dataset_path, self._documents, length, seed)).encode())
        name.update(b"" if documents is self._documents else RANDOM.encode())
        folder = self.config.path_to_cache
        path = folder and Path(folder, f"{name.hexdigest()[:32]}-pairs.npy")
        if path and path.exists():
            stored = np.asarray(np.load(path, mmap_mode="r"))
        else:
            sizes = self._reader.sizes()
            order, bounds = pack_pairs(sizes, length, seed)
            stored = np.concatenate([[len(order), sizes[order].sum()], order, bounds])
            if path:
                np.save(path, stored)
        self._pairs, self._positions = map(int, stored[:2])
        self._packing = Packing(*np.split(stored[2:], [self._pairs]))
        return None, None, range(len(self._packing.bounds) - 1)

    def _read(self, offset: int) -> Documents:
        return self._reader.row(self._packing, offset)

    def trace(self, index: int) -> tuple[list[int], list[int]]:
        offset = self._offset(index)
        documents = self._reader.documents(self._packing, offset)
        return self._read(offset).tokens.tolist(), documents.tolist()

    @property
    def left_out(self) -> int:
        return len(self._documents) - self._pairs

    def describe(self) -> str:
        unused = 1 - self._positions / (self.epoch_size * self.config.sequence_length)
        packed = f"{self._pairs:,} pairs in {self.epoch_size:,} rows, {unused:.1%} padding"
        return f"{packed}, {self.left_out:,} too long and left out" if self.left_out else packed

    def warnings(self) -> list[str]:
        if not self.left_out:
            return []
        return [
            f"{self.left_out:,} of the {len(self._documents):,} {SPLIT_WORDS[self.index_split]} "
            f"pairs of {self.dataset_path} are longer than a row and are left out: raise "
            "--seq-length to keep them"
        ]

    def too_short(self) -> UsageError:
        fix = "raise --seq-length" if self._documents else "raise its share in --split"
        return UsageError(
            f"none of the {len(self._documents):,} {SPLIT_WORDS[self.index_split]} pairs of "
            f"{self.dataset_path} fits a row of {self.config.sequence_length} positions: {fix}"
        )
