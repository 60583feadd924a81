"""The datasets give an objective's samples of the token rows, in an order set by the seed alone."""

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

from megatron_ext.data.mixture import Mixture, members
from megatron_ext.data.pair_rows import PairRows
from megatron_ext.data.rows import ENDLESS, Rows, RowsBuilder, epoch_offset
from megatron_ext.masks import Batch
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.checks import check_form, check_leaks, split_samples
from megatron_ext.util.errors import UsageError


@dataclass(eq=False)
class Samples(torch.utils.data.Dataset):
    """This is an endless dataset whose sample `i` is what the objective makes of row `i`."""

    rows: Any
    split: Split
    objective: Objective
    length: int
    seed: int
    period: int  # samples after which it repeats
    since: int = 0  # the sample that reads row 0, after the weights have changed
    corpora: Sequence[Rows] = ()  # of a blend: each has a period of its own after the blend's
    strides: bool = False  # see `Mixture`
    prefix_from: int = 0  # the samples before this one are causal

    def __len__(self) -> int:
        return ENDLESS

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        if torch.utils.data.get_worker_info() is not None:
            _ignore_outside_sigterm()
        return [Batch(*fields) for fields in zip(*self.batch(indices), strict=True)]

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return the samples at `indices` as the objective makes them, in one batch."""
        rows: Any = [self._row(index) for index in indices]
        if not self.objective.reads_pairs:
            rows = torch.from_numpy(np.stack(rows))
        indices = [index % self.period for index in indices]
        causal, is_early = self.objective.causal(), torch.tensor(indices) < self.prefix_from
        if causal is None or not is_early.any():
            return self.objective.samples(rows, self.length, self.seed, indices)
        batch = causal.samples(rows, self.length, self.seed, indices)
        if not is_early.all():
            later = self.objective.samples(rows, self.length, self.seed, indices)
            for field, of_later in zip(batch, later, strict=True):
                field[~is_early] = of_later[~is_early]
        return batch

    def of_both_masks(self, rows: int, count: int) -> list[range]:
        """Return the indices of `count` micro-batches, in turn from before and after the switch."""
        firsts = (0, self.prefix_from) if self.prefix_from else (0,)
        starts = (firsts[n % len(firsts)] + n // len(firsts) * rows for n in range(count))
        return [range(start, start + rows) for start in starts]

    def _row(self, index: int) -> Any:
        periods, index = divmod(max(0, index - self.since), self.period)
        # In validation the blend's period comes first, then one for each corpus.
        if corpus := periods % (1 + len(self.corpora)):
            return self.corpora[corpus - 1][index]["row"]
        if self.split != Split.train:
            return self.rows[index % len(self.rows)]["row"]
        rows, row = locate_row(self.rows, index, self.seed, self.strides)
        return rows[row]["row"]


def locate_row(blend: Any, index: int, seed: int, strides: bool) -> tuple[Rows, int]:
    """Return the corpus that a training sample comes from, and its index there."""
    # Megatron ends a blend without weights after one epoch, in which each row is read once.
    epoch, offset = divmod(index, len(blend))
    is_lone = not hasattr(blend, "datasets")
    if epoch and (is_lone or strides):
        epoch, offset = 0, epoch_offset(index, len(blend), f"{seed}/blend")
    if is_lone:
        return blend, offset
    member = blend.datasets[blend.dataset_index[offset]]
    return member, epoch * member.epoch_size + int(blend.dataset_sample_index[offset])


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
    config: GPTDatasetConfig,
    objective: Objective,
    train_size: int,
    eval_size: int,
    mixture: Mixture | None = None,
    prefix_from: int = 0,
) -> list[Samples | None]:
    """Build the training, validation and test sets. Every evaluation sees the same samples."""
    length, config = config.sequence_length, copy.copy(config)
    config.sequence_length = objective.row_length(length) - 1  # Megatron adds one token
    sizes = [train_size, max(1, eval_size), max(1, eval_size)]
    if objective.reads_pairs and config.mock:
        raise UsageError(
            f"--mock-data has no pairs for --objective {objective.name}: give --corpus"
        )
    kind = PairRows if objective.reads_pairs else Rows
    splits = RowsBuilder(config, kind, sizes, evaluates=eval_size > 0).build()
    if splits[0] is None:
        raise UsageError(
            f"--split {config.split} leaves nothing to train on: raise its first share"
        )
    if not splits[0]:
        raise splits[0].too_short()
    mixture, common = mixture or Mixture(), (objective, length, config.random_seed)
    mixture.seek(splits[0])
    train = Samples(splits[0], Split.train, *common, ENDLESS, mixture.since, (), mixture.strides)
    _check_samples(train)
    train.prefix_from = prefix_from
    valid, test = (
        Samples(splits[split.value], split, *common, sizes[1]) if splits[split.value] else None
        for split in (Split.valid, Split.test)
    )
    if valid and len(members(valid.rows)) > 1:
        valid.corpora = members(valid.rows)
    return [train, valid, test]


def _check_samples(samples: Samples) -> None:
    """Refuse an objective whose first samples are malformed, or plainly show their own labels."""
    objective, block = samples.objective, samples.objective.block_size
    for sample in split_samples(samples.batch(range(objective.trial_samples)), objective.name):
        check_form(sample, objective.positions(samples.length), objective.name)
        is_shifted = torch.equal(sample.labels[:-block], sample.tokens[block:])
        if is_shifted or sample.label_places is not None:
            check_leaks(sample, block, objective.name)
