"""Which documents of a corpus `--split` gives to training, to validation and to the test."""

from __future__ import annotations

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

from megatron_ext.data.corpus import PROMPTS_FILE, corpus_at

RANDOM = "random:"  # before the shares, which Megatron's parser still reads
TURN_TOKENS = 4  # the fewest by which a chat's next prompt is longer


def share_of(split: str | None, number: int, count: int) -> range:
    """Return the places of one share among `count` documents. Without a split, all."""
    shares = parse_and_normalize_split(split) if split else []
    low, share = (sum(shares[:number]), shares[number]) if shares else (0, 1)
    return range(round(low * count), round((low + share) * count))


def documents_at(places: range, prefix: str, split: str | None) -> range | np.ndarray:
    """Return the documents at these places. A random split shuffles pairs, alike in every run."""
    corpus = corpus_at(prefix)
    if not (split and split.startswith(RANDOM) and corpus and corpus.has_pairs):
        return places
    groups = pair_groups(prefix)
    # NumPy keeps this generator's stream frozen.
    ranks = np.random.RandomState(0).permutation(groups[-1] + 1)
    return ranks[groups].argsort(kind="stable")[places.start : places.stop]


def pair_groups(prefix: str) -> np.ndarray:
    """Number each pair's group. A chat's turns stay together, since each repeats those before."""
    corpus = corpus_at(prefix)
    assert corpus
    if corpus.kind != "chat":
        return np.arange(corpus.documents)
    prompts = np.fromfile(corpus.folder / PROMPTS_FILE, "<i4")
    return np.cumsum(np.diff(prompts, prepend=prompts[0]) < TURN_TOKENS) - 1
