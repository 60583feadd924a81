"""Measure the data loader's tokens per second on one core, for each objective."""

from __future__ import annotations

import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.tokenizers import MegatronTokenizer

from megatron_ext.data.builtin import builtin_documents, prepare_builtin
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.dataset import build_samples
from megatron_ext.data.pair_files import PairRecords
from megatron_ext.data.writer import corpus_output
from megatron_ext.masks import Batch, build_batch
from megatron_ext.objectives import Row
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.custom import Custom
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import members

MICRO_BATCH, BATCHES_A_ROUND = 8, 16


class HalfAndHalf:
    """This is the simplest custom objective. Its time shows the cost of checking the samples."""

    name = "half-and-half"

    def sample(self, row: Row) -> Batch:
        return build_batch(row.tokens[None], [row.length // 2])


def run(length: int, rounds: int) -> dict[str, Any]:
    """Time whole batches, from the checked corpus to collated tensors, on the built-in text."""
    if rounds < 1 or not 8 <= length <= 2**16:
        raise UsageError("--rounds must be at least 1, and --seq-length from 8 to 65536")
    objectives = [kind() for kind in members(Objective).values() if kind.is_selectable]
    rows, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader worker
    with tempfile.TemporaryDirectory() as folder:
        text = prepare_builtin(Path(folder, "text"))
        pairs = _prepare_pairs(text, Path(folder, "pairs"))
        for objective in [*objectives, Custom.adapt(HalfAndHalf())]:
            corpus = pairs if objective.reads_pairs else text
            batches = _batches(corpus, _ready(objective, corpus, length), length)
            seconds = statistics.median([_time(batches) for _ in range(rounds + 1)][1:])
            rows.append(
                {
                    "objective": objective.name,
                    "tokens_a_document": corpus.tokens / corpus.documents,
                    "tokens_per_second": BATCHES_A_ROUND * MICRO_BATCH * length / seconds,
                }
            )
    torch.set_num_threads(threads)
    return {"seq_length": length, "micro_batch_size": MICRO_BATCH, "rows": rows}


def _prepare_pairs(text: Corpus, folder: Path) -> Corpus:
    """Pair each line with the next. Short pairs cost the most, since each is read and checked."""
    lines = (line for each in builtin_documents() for line in re.findall(r"\S.*", each))
    with corpus_output(folder, wait=False):
        pairs = zip(lines, lines, strict=False)
        return PairRecords().write(pairs, read_tokenizer(text.folder), folder, workers=1)


def _ready(objective: Any, corpus: Corpus, length: int) -> Objective:
    """Give an objective the corpus's end token, and ids for the special tokens that it needs."""
    ids = {name: corpus.vocab_size + at for at, name in enumerate(objective.special_tokens(length))}
    return replace(objective, eod_id=corpus.eod_id, **({"special_ids": ids} if ids else {}))


def _batches(corpus: Corpus, objective: Objective, length: int) -> Iterator[Batch]:
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=length,
        blend=([corpus.prefix], None),
        split="1",
        path_to_cache=str(corpus.folder.parent),
        tokenizer=MegatronTokenizer.from_pretrained(
            metadata_path={"library": "null-text"}, vocab_size=corpus.vocab_size
        ),
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    samples: Any = build_samples(config, objective, 1, 0)[0]
    return iter(torch.utils.data.DataLoader(samples, MICRO_BATCH))


def _time(batches: Iterator[Batch]) -> float:
    """Time one round of batches.

    Only this thread's CPU time counts, so other work on the machine matters less.
    """
    start = time.thread_time()
    for _ in range(BATCHES_A_ROUND):
        next(batches)
    return time.thread_time() - start
