"""From Megatron's rows of tokens to masked samples, in an order fixed by the seed alone."""

from __future__ import annotations

import functools
import math
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.utils import Split

from megatron_ext.masks import Batch
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

ENDLESS = 2**48


class Rows(GPTDataset):
    """Rows of `s + 1` tokens. Every epoch has the same rows, in an order of its own.

    Megatron shuffles all epochs together, so a longer run would reorder its earlier samples.
    """

    def __init__(self, tokens: Any, path: Any, documents: Any, wanted: Any, *rest: Any) -> None:
        super().__init__(tokens, path, documents, None, *rest)
        self.epoch_size = len(self.shuffle_index)
        self._wanted = wanted or 0

    def __len__(self) -> int:
        return max(self._wanted, self.epoch_size) if self.epoch_size else 0

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        offset = _epoch_offset(int(index), self.epoch_size, f"{self.config.random_seed}/epoch")
        return {"row": self._query_document_sample_shuffle_indices(offset)[0]}

    def _build_document_sample_shuffle_indices(self) -> tuple[np.ndarray, ...]:
        if self._get_num_tokens_per_epoch() <= self.config.sequence_length:
            return (np.empty(0),) * 3
        return super()._build_document_sample_shuffle_indices()


class MockRows(Rows, MockGPTDataset):
    pass


def _epoch_offset(index: int, size: int, seed: str) -> int:
    """Later epochs take a random stride through the shuffled rows, which needs no table."""
    epoch, offset = divmod(index, size)
    if not epoch:
        return offset
    draw = random.Random(f"{seed} {epoch}").random
    shift, stride = int(draw() * size), int(draw() * size)
    while math.gcd(stride, size) != 1:
        stride += 1
    return (offset * stride + shift) % size


class Samples(torch.utils.data.Dataset):
    """Sample `i` is row `i` under the prefixes drawn for `i`. It repeats after `period` samples."""

    def __init__(
        self, rows: Any, split: Split, objective: PrefixLM, seed: int, period: int
    ) -> None:
        self.rows, self.split, self.objective = rows, split, objective
        self.seed, self.period = seed, period

    def __len__(self) -> int:
        return ENDLESS

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        if torch.utils.data.get_worker_info() is not None:
            _obey_only_the_parent()
        indices = [index % self.period for index in indices]
        rows = torch.from_numpy(np.stack([self._row(index) for index in indices]))
        prefixes = [
            self.objective.draw_prefixes(row, self.seed, index)
            for row, index in zip(rows, indices, strict=True)
        ]
        return [
            Batch(*fields) for fields in zip(*self.objective.batch(rows, prefixes), strict=True)
        ]

    def _row(self, index: int) -> np.ndarray:
        """Megatron ends a blend without weights after one epoch."""
        if self.split == Split.train:
            index = _epoch_offset(index, len(self.rows), f"{self.seed}/blend")
        return self.rows[index % len(self.rows)]["row"]


@functools.cache
def _obey_only_the_parent() -> None:
    """Slurm and torchrun send TERM to loader workers too, whose rank must still finish its step."""

    parent: Any = multiprocessing.parent_process()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()


def build_samples(
    config: GPTDatasetConfig, objective: PrefixLM, train_size: int, eval_size: int
) -> list[Samples | None]:
    """Training, validation and test samples, on every rank. Each evaluation sees the same ones."""
    sizes = [train_size, max(1, eval_size), max(1, eval_size)]
    builder = BlendedMegatronDatasetBuilder(
        MockRows if config.mock else Rows, sizes, lambda: True, config
    )
    try:
        splits = builder.build()
    except IndexError as error:  # one corpus of a blend has no row in some split
        raise UsageError(f"{error} Is one corpus shorter than a sample?") from None
    if not splits[0]:
        raise UsageError(
            f"the training data is shorter than one sample of {config.sequence_length + 1} tokens: "
            "add text, or lower --seq-length"
        )
    return [
        Samples(rows, split, objective, config.random_seed, period) if rows else None
        for rows, split, period in zip(splits, Split, [ENDLESS, *sizes[1:]], strict=True)
    ]
