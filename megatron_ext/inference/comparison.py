"""Score one or several runs on the same targets, corpus by corpus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import Manifest, read_manifest
from megatron_ext.inference.evaluation import evaluate, pooled
from megatron_ext.inference.held_out import HeldOut, held_out_sets
from megatron_ext.models.architecture import Architecture
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError


def compare(
    runs: Sequence[str],
    load: Callable[[str], Architecture],
    corpora: Sequence[Path] = (),
    *,
    seq_length: int | None = None,
    max_tokens: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Score each run on `corpora`, or else on the first trained run's validation data.

    One model is in memory at a time. `options` go to `evaluate`.
    """
    manifests = [read_manifest(find_checkpoint(run)) for run in runs]
    sets = held_out_sets(list(map(Path, runs)), corpora)
    length = min(map(trained_length, manifests)) if seq_length is None else seq_length
    trained = [manifest.objective for manifest in manifests]
    work = [(each.read(max_tokens), common_objective(trained, each, length)) for each in sets]

    def score(model: Architecture) -> dict[str, Any]:
        results = [evaluate(model, d, seq_length=length, objective=o, **options) for d, o in work]
        by_name = {each.name: result for each, result in zip(sets, results, strict=True)}
        return results[0] if len(sets) == 1 else pooled(results) | {"corpora": by_name}

    return [score(load(run)) for run in runs]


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
