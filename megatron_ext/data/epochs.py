"""`--epochs` needs the rows of an epoch counted before the datasets are built."""

from __future__ import annotations

from megatron_ext.data.packing import pack_pairs
from megatron_ext.data.pair_rows import PairReader
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.data.splits import documents_at, share_of
from megatron_ext.objectives.base import Objective


def epoch_size(prefix: str, objective: Objective, split: str | None, length: int, seed: int) -> int:
    """Count the training rows of a corpus, all of which is for training without a `split`."""
    dataset = CheckedDataset(prefix)
    documents = share_of(split, 0, len(dataset))
    if objective.reads_pairs:
        pairs = PairReader(dataset, documents_at(documents, prefix, split))
        return len(pack_pairs(pairs.sizes(), length, seed).bounds) - 1
    tokens = dataset.token_range(0, len(documents))[1] if documents else 0
    return max(0, tokens - 1) // (objective.row_length(length) - 1)
