"""Open the documents that `sagpt eval` reads: whole corpora, or a run's validation data."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import TrainingRecord, read_manifest
from megatron_ext.data.corpus import TOKENS_FILE, Corpus, corpus_names, has_manifest, read_corpus
from megatron_ext.data.inspect import blend_fingerprint, check_tokens, fingerprint
from megatron_ext.data.integrity import check_corpus, unchecked_warning
from megatron_ext.data.pair_rows import PairReader
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.data.splits import documents_at, pair_groups, share_of
from megatron_ext.tokenizers import has_tokenizer, require_same_tokenizer
from megatron_ext.util.errors import UsageError


class HeldOut(NamedTuple):
    name: str
    corpus: Corpus
    documents: range | np.ndarray  # the latter of a random split

    def read(self, limit: int | None = None) -> np.ndarray | PairReader:
        """Check and map the first `limit` tokens, or open the pairs that lie wholly within them."""
        dataset, documents = CheckedDataset(self.corpus.prefix), self.documents
        if self.corpus.has_pairs:
            ends = (PairReader(dataset, documents).sizes() + 1).cumsum(dtype=np.int64)
            pairs = PairReader(dataset, documents[: ends.searchsorted(limit or ends[-1], "right")])
            if not isinstance(documents, range):
                return pairs  # they lie apart, and each is checked as it is read
        start, stop = dataset.token_range(documents[0], documents[-1] + 1)
        stop = stop if limit is None else min(stop, start + limit)
        dataset.check_token_range(start, stop)
        if self.corpus.has_pairs:
            return pairs
        return np.memmap(f"{self.corpus.prefix}.bin", dataset.index.dtype, mode="r")[start:stop]

    def clusters(self) -> np.ndarray:
        """Number each pair's chat from 0. For text, give the place at which each document ends."""
        if self.corpus.has_pairs:
            return np.unique(pair_groups(self.corpus.prefix)[self.documents], return_inverse=True)[
                1
            ]
        dataset = CheckedDataset(self.corpus.prefix)  # which must outlive the view of its lengths
        return dataset.lengths(self.documents[0], self.documents[-1] + 1).cumsum(dtype=np.int64)


def held_out_sets(runs: Sequence[Path], corpora: Sequence[Path]) -> list[HeldOut]:
    """Open `corpora`, or else the first trained run's validation data.

    Data whose tokenizer or vocabulary does not suit all of `runs` is refused.
    """
    folders = [find_checkpoint(run) for run in runs]
    manifests = [read_manifest(folder) for folder in folders]
    split = None
    opened = [_checked(corpus) for corpus in dict.fromkeys(corpora)]
    if not opened:
        at = next((at for at, manifest in enumerate(manifests) if manifest.training), 0)
        training = manifests[at].training
        opened = _own_corpora(runs[at], folders[at].parent, training) if training else []
        if not (training and opened):
            raise UsageError(f"{runs[at]} names no prepared corpus to validate on: give --corpus")
        split = training.data_order["split"]
    sets = []
    for name, corpus in zip(corpus_names([each.prefix for each in opened]), opened, strict=True):
        for folder in folders:
            require_same_tokenizer(
                [path for path in (corpus.folder, folder) if has_tokenizer(path)]
            )
        check_tokens(corpus.prefix, min(each.shape.vocab_size for each in manifests), None)
        if not (places := share_of(split, 1, corpus.documents)):
            raise UsageError(
                f"the validation share of {corpus.folder} holds no document: give --corpus"
            )
        sets.append(HeldOut(name, corpus, documents_at(places, corpus.prefix, split)))
    return sets


def _checked(folder: Path) -> Corpus:
    corpus = read_corpus(folder)
    check_corpus(corpus)
    if warning := unchecked_warning(corpus.prefix):
        print(f"sagpt: warning: {warning}", file=sys.stderr)
    return corpus


def _own_corpora(run: Path, base: Path, training: TrainingRecord) -> list[Corpus]:
    """Open the corpora that a run was validated on.

    The list is empty if other tools made any of them.
    """
    if training.corpus:
        return [_own_corpus(run, base / training.corpus, training.data_order["corpus"])]
    stored = {base / each["prefix"]: each["fingerprint"] for each in training.validation}
    for prefix in stored:
        is_gone = not prefix.parent.exists()
        if prefix.name != Path(TOKENS_FILE).stem or not (is_gone or has_manifest(prefix.parent)):
            return []
    return [_own_corpus(run, at.parent, blend_fingerprint([each])) for at, each in stored.items()]


def _own_corpus(run: Path, folder: Path, digest: str) -> Corpus:
    """Open a corpus that a run was trained on, and refuse another in its place."""
    if not folder.is_dir():
        raise UsageError(
            f"{run} was trained on {folder}, which is gone: put it back, or give --corpus"
        )
    corpus = _checked(folder)
    if blend_fingerprint([fingerprint(corpus.prefix)]) != digest:
        raise UsageError(
            f"{folder} has changed since {run} was trained on it, so its validation split is not "
            f"the run's: put the old corpus back, or score the new one with --corpus {folder}"
        )
    return corpus
