"""Score one or several runs on the same targets, corpus by corpus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import Manifest, read_manifest
from megatron_ext.data.pair_rows import PairReader
from megatron_ext.inference.answers import answer_figures, write_answers
from megatron_ext.inference.evaluation import evaluate, pooled
from megatron_ext.inference.held_out import HeldOut, held_out_sets
from megatron_ext.models.architecture import Architecture
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require


def compare(
    runs: Sequence[str],
    load: Callable[[str], Architecture],
    corpora: Sequence[Path] = (),
    *,
    seq_length: int | None = None,
    max_tokens: int | None = None,
    generates: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Score each run on `corpora`, or else on the first trained run's validation data.

    Each run after the first gets its `difference` from the first, in the loss of each read as it
    was trained. One model is in memory at a time. `options` go to `evaluate`.
    """
    manifests = [read_manifest(find_checkpoint(run)) for run in runs]
    sets = held_out_sets(list(map(Path, runs)), corpora)
    length = min(map(trained_length, manifests)) if seq_length is None else seq_length
    trained = [manifest.objective for manifest in manifests]
    work = [(x, x.read(max_tokens), common_objective(trained, x, length)) for x in sets]
    if generates and not all(each.corpus.has_pairs for each in sets):
        raise UsageError(
            "--generate answers pairs, and this is running text: give a --corpus of pairs"
        )
    if generates:
        require("sacrebleu", "eval")

    def score(model: Architecture) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        results, matches, answers = [], [], []
        for held_out, data, objective in work:
            clusters = held_out.clusters()
            evaluated = partial(evaluate, seq_length=length, objective=objective, clusters=clusters)
            results.append(evaluated(model, data, **options))
            if generates and isinstance(data, PairReader):
                tokenizer = read_tokenizer(held_out.corpus.folder)
                answers += (
                    own := write_answers(model, data, tokenizer, length, options["batch_size"])
                )
                results[-1] |= answer_figures(own)
                chats, are_right = (
                    clusters[[x.pair for x in own]],
                    [x.written == x.reference for x in own],
                )
                matches.append([np.bincount(chats), np.bincount(chats, are_right)])
        targets, *losses = np.concatenate([each.pop("by_document") for each in results], axis=1)
        is_causal = model.objective.prompt_prefix(length) <= model.objective.block_size
        named = zip(("as_trained", "prefix", "causal"), (losses[is_causal], *losses), strict=True)
        sums = {name: np.stack([targets, each]) for name, each in named}
        by_name = {each.name: result for each, result in zip(sets, results, strict=True)}
        figures = results[0] if len(sets) == 1 else pooled(results) | {"corpora": by_name}
        if generates:
            sums["exact_match"] = np.concatenate(matches, axis=1)
            figures |= answer_figures(answers)
        return figures, sums

    (first, of_first), *others = (score(load(run)) for run in runs)
    for figures, sums in others:
        found = {name: paired_difference(each, of_first[name]) for name, each in sums.items()}
        as_trained = found.pop("as_trained")
        figures["difference"] = {"loss": as_trained.pop("mean"), **as_trained, **found}
    return [first, *(figures for figures, _ in others)]


def paired_difference(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    """Compare two means over the same items, given each document's count and sum, `[2, n]`.

    The items of one document are not independent, so the standard error is clustered by document
    (Miller 2024). One document alone has none.
    """
    counts, differences = ours[0], ours[1] - theirs[1]
    mean, documents = differences.sum() / counts.sum(), int(np.count_nonzero(counts))
    spread = np.square(differences - mean * counts).sum() * documents / max(1, documents - 1)
    error = float(np.sqrt(spread) / counts.sum()) if documents > 1 else None
    return {"mean": float(mean), "standard_error": error, "documents": documents}


def common_objective(trained: Sequence[Objective], data: HeldOut, length: int) -> Objective:
    """Choose an objective that every model can read: the first model's, or else prefix LM."""
    first = trained[0]
    blocks = {each.block_size for each in trained} | ({1} if data.corpus.has_pairs else set())
    if len(blocks) > 1:
        raise UsageError(
            f"the block sizes {sorted(blocks)} cannot score the same targets: evaluate such "
            "models one at a time, on running text"
        )
    if data.corpus.has_pairs:
        return Pairs(chat=data.corpus.kind == "chat")
    if missing := [name for name in first.special_tokens(length) if name not in first.special_ids]:
        raise UsageError(
            f"--seq-length {length} needs {missing[0]}, which the model lacks: give a shorter one"
        )
    needed = {name: first.special_ids[name] for name in first.special_tokens(length)}
    are_alike = all(
        each.name == first.name and needed.items() <= each.special_ids.items() for each in trained
    )
    return first if are_alike and not first.reads_pairs else PrefixLM(block_size=first.block_size)


def trained_length(manifest: Manifest) -> int:
    order = manifest.training.data_order if manifest.training else {}
    return order.get("seq_length", manifest.shape.max_position_embeddings)
