"""The datasets: an objective's samples of Megatron's token rows, ordered by the seed alone."""

from __future__ import annotations

import copy
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.utils import Split

from megatron_ext.data.rows import ENDLESS, RowsBuilder, epoch_offset
from megatron_ext.masks import Batch, build_batch
from megatron_ext.objectives.base import Objective
from megatron_ext.util.errors import UsageError


@dataclass(eq=False)
class Samples(torch.utils.data.Dataset):
    """An endless dataset whose sample `i` is what the objective makes of row `i`."""

    rows: Any
    split: Split
    objective: Objective
    length: int
    seed: int
    period: int  # samples after which it repeats

    def __len__(self) -> int:
        return ENDLESS

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        if torch.utils.data.get_worker_info() is not None:
            _ignore_outside_sigterm()
        indices = [index % self.period for index in indices]
        rows = torch.from_numpy(np.stack([self._row(index) for index in indices]))
        batch = self.objective.samples(rows, self.length, self.seed, indices)
        return [Batch(*fields) for fields in zip(*batch, strict=True)]

    def _row(self, index: int) -> np.ndarray:
        if self.split == Split.train:  # Megatron ends a blend without weights after one epoch
            index = epoch_offset(index, len(self.rows), f"{self.seed}/blend")
        return self.rows[index % len(self.rows)]["row"]


@functools.cache
def _ignore_outside_sigterm() -> None:
    """Ignore the TERM that Slurm and torchrun send a loader worker: its rank still needs it."""
    parent: Any = multiprocessing.parent_process()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()


def build_samples(
    config: GPTDatasetConfig, objective: Objective, train_size: int, eval_size: int
) -> list[Samples | None]:
    """Build the training, validation and test sets. Every evaluation sees the same samples."""
    length, config = config.sequence_length, copy.copy(config)
    config.sequence_length = objective.row_length(length) - 1  # Megatron adds one token
    sizes = [train_size, max(1, eval_size), max(1, eval_size)]
    splits = RowsBuilder(config, sizes, evaluates=eval_size > 0).build()
    if splits[0] is None:
        raise UsageError(
            f"--split {config.split} leaves nothing to train on: raise its first share"
        )
    if not splits[0]:
        raise splits[0].too_short()
    seed = config.random_seed
    _check_sample(Samples(splits[0], Split.train, objective, length, seed, ENDLESS))
    return [
        Samples(rows, split, objective, length, seed, period) if rows else None
        for rows, split, period in zip(splits, Split, [ENDLESS, *sizes[1:]], strict=True)
    ]


def _check_sample(samples: Samples) -> None:
    """Refuse an objective whose first sample is malformed, or plainly shows its own labels."""
    sample, objective, length = samples.__getitems__([0])[0], samples.objective, samples.length
    model = build_batch(torch.zeros(1, length + 1, dtype=torch.int64))
    for name, given, (wanted,) in zip(Batch._fields, sample, model, strict=True):
        if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
            raise UsageError(
                f"the {objective.name} objective gives a sample's {name} as {given.dtype} "
                f"{list(given.shape)}: make it {wanted.dtype} {list(wanted.shape)}"
            )
    block = objective.block_size
    leaks = (torch.arange(length) + block < sample.spans[:, 1]) & (sample.loss_mask != 0)
    if leaks.any() and torch.equal(sample.labels[:-block], sample.tokens[block:]):
        raise UsageError(
            f"the {objective.name} objective lets position {int(leaks.nonzero()[0])} see its "
            "label: end its span earlier, or do not score it"
        )
