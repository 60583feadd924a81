"""Score a model's own answers to held-out pairs, by exact match and by chrF."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from megatron_ext.data.pair_rows import PairReader
from megatron_ext.inference.generation import continue_prompts
from megatron_ext.inference.sampling import Sampler
from megatron_ext.models.architecture import Architecture
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.util.extras import require

SPARE_TOKENS = 16  # an answer may have twice the tokens of its reference, and these


class Answer(NamedTuple):
    pair: int
    written: str
    reference: str


def write_answers(
    model: Architecture, pairs: PairReader, tokenizer: Tokenizer, length: int, batch_size: int
) -> list[Answer]:
    """Answer each pair that fits `length`, greedily. The replicas share the work."""
    sizes, replicas = pairs.sizes(), model.pg_collection.dp
    order = [int(pair) for pair in np.argsort(-sizes, kind="stable") if sizes[pair] <= length]
    batches = list(itertools.batched(order, batch_size))[replicas.rank() :: replicas.size()]
    found: list[Answer] = []
    for batch in tqdm(batches, "Answering", unit="batch", leave=False, disable=None):
        prompts, references = zip(*map(pairs.prompt_and_answer, batch), strict=True)
        limits = [2 * len(ids) + SPARE_TOKENS for ids in references]
        rows = continue_prompts(
            model, prompts, max(limits), Sampler(vocab_size=tokenizer.vocab_size)
        )
        for pair, row, limit, reference in zip(batch, rows, limits, references, strict=True):
            texts = (tokenizer.decode(ids).strip() for ids in (row.continuation[:limit], reference))
            found.append(Answer(pair, *texts))
    everyones: list[Any] = [None] * replicas.size()
    dist.all_gather_object(everyones, found, group=replicas)
    return sorted(itertools.chain(*everyones))


def answer_figures(answers: list[Answer]) -> dict[str, float]:
    _, written, references = zip(*answers, strict=True)
    chrf = require("sacrebleu", "eval").corpus_chrf(written, [references]).score
    matches = sum(each.written == each.reference for each in answers)
    return {"answers": len(answers), "exact_match": matches / len(answers), "chrf": chrf}
