"""The tokens that `sagpt eval` reads, and its default sequence length."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import TrainingRecord, read_manifest
from megatron_ext.data.corpus import Corpus, read_corpus
from megatron_ext.data.inspect import blend_fingerprint, check_tokens, fingerprint
from megatron_ext.data.integrity import check_corpus, unchecked_warning
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.tokenizers import has_tokenizer, require_same_tokenizer
from megatron_ext.util.errors import UsageError


def trained_length(run: Path) -> int:
    manifest = read_manifest(find_checkpoint(run))
    order = manifest.training.data_order if manifest.training else {}
    return order.get("seq_length", manifest.shape.max_position_embeddings)


def held_out_tokens(run: Path, corpus: Path | None, limit: int | None = None) -> np.ndarray:
    """Check and map up to `limit` tokens of `corpus`, or else of the run's validation split."""
    folder = find_checkpoint(run)
    manifest = read_manifest(folder)
    low, share = 0.0, 1.0
    if corpus is not None:
        opened = _checked(corpus)
    elif manifest.training and manifest.training.corpus:
        opened = _own_corpus(run, folder.parent / manifest.training.corpus, manifest.training)
        low, share, _ = parse_and_normalize_split(manifest.training.data_order["split"])
    else:
        raise UsageError(f"{run} was not trained on one prepared corpus: give --corpus")
    require_same_tokenizer([path for path in (opened.folder, folder) if has_tokenizer(path)])
    check_tokens(opened.prefix, manifest.shape.vocab_size, None)
    dataset = CheckedDataset(opened.prefix)
    first, last = (round(bound * len(dataset)) for bound in (low, low + share))
    if first == last:
        raise UsageError(
            f"the validation share of {opened.folder} holds no document: give --corpus"
        )
    start, stop = dataset.token_range(first, last)
    stop = stop if limit is None else min(stop, start + limit)
    dataset.check_token_range(start, stop)
    return np.memmap(f"{opened.prefix}.bin", dataset.index.dtype, mode="r")[start:stop]


def _checked(folder: Path) -> Corpus:
    corpus = read_corpus(folder)
    check_corpus(corpus)
    if warning := unchecked_warning(corpus.prefix):
        print(f"sagpt: warning: {warning}", file=sys.stderr)
    return corpus


def _own_corpus(run: Path, folder: Path, training: TrainingRecord) -> Corpus:
    """Open the corpus that a run was trained on, and refuse another in its place."""
    if not folder.is_dir():
        raise UsageError(
            f"{run} was trained on {folder}, which is gone: put it back, or give --corpus"
        )
    corpus = _checked(folder)
    if blend_fingerprint([fingerprint(corpus.prefix)]) != training.data_order["corpus"]:
        raise UsageError(
            f"{folder} has changed since {run} was trained on it, so its validation split is not "
            f"the run's: put the old corpus back, or score the new one with --corpus {folder}"
        )
    return corpus
