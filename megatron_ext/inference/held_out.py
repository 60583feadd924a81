"""The tokens that `sagpt eval` reads, and its default sequence length."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.inspect import check_tokens
from megatron_ext.tokenizers import has_tokenizer, require_same_tokenizer
from megatron_ext.util.errors import UsageError


def trained_length(run: Path) -> int:
    manifest = read_manifest(find_checkpoint(run))
    order = manifest.training.data_order if manifest.training else {}
    return order.get("seq_length", manifest.shape.max_position_embeddings)


def held_out_tokens(run: Path, corpus: Path | None) -> np.ndarray:
    """Map all of `corpus`, or else the validation split of the run's own corpus, into memory."""
    folder = find_checkpoint(run)
    manifest = read_manifest(folder)
    low, high = 0.0, 1.0
    if corpus is None:
        training = manifest.training
        if not (training and training.corpus):
            raise UsageError(f"{run} was not trained on one prepared corpus: give --corpus")
        corpus = folder.parent / training.corpus
        low, share, _ = parse_and_normalize_split(training.data_order["split"])
        high = low + share
    prefix = read_corpus(corpus).prefix
    require_same_tokenizer([path for path in (corpus, folder) if has_tokenizer(path)])
    check_tokens(prefix, manifest.shape.vocab_size, None)
    index = IndexedDataset(prefix).index
    first, stop = (
        int(index.sequence_lengths[: round(bound * len(index))].sum(dtype=np.int64))
        for bound in (low, high)
    )
    if first == stop:
        raise UsageError(f"the validation share of {corpus} holds no document: give --corpus")
    return np.memmap(f"{prefix}.bin", index.dtype, mode="r")[first:stop]
