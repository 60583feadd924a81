"""Adding drafts to a run: what the starting weights must be, and what an adapter must keep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.config.flags import Flags
from megatron_ext.config.shape import DRAFT_FIELDS, Shape, anchor_count
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.drafts import Drafting
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError


def with_asked_drafter(shape: Shape, asked: Mapping[str, Any]) -> Shape:
    """Give starting weights the drafter that the flags ask for, whichever they had."""
    return replace(shape, **{name: asked.get(name, 0) for name in DRAFT_FIELDS})


def keeps_drafter(stored: Shape, shape: Shape) -> bool:
    return all(getattr(stored, name) == getattr(shape, name) for name in DRAFT_FIELDS)


def adapter_defaults(flags: Flags, start: StartingPoint | None) -> dict[str, Any]:
    """Return the objective's defaults for a frozen model, which reads a prompt as it did.

    Its drafts learn its own choices. A model that is still learning would be led astray by them.
    """
    if not (flags.draft_adapter_rank and start):
        return {}
    base, defaults = start.manifest.objective, {"draft_labels": "model"}
    if base.prompt_prefix(flags.seq_length) == 1:
        return defaults | {"prefix_length": "none"}
    fixed = getattr(base, "prefix_length", None)
    return defaults | ({"prefix_length": fixed} if isinstance(fixed, int) else {})


def require_same_outputs(objective: Objective, flags: Flags, start: StartingPoint | None) -> None:
    """Refuse an adapter run after which the model would continue a prompt in another way."""
    if not (flags.draft_adapter_rank and start):
        return
    base = start.manifest.objective
    if not isinstance(base, Drafting) or base.block_size > 1:
        raise UsageError(
            f"--draft-adapter-rank needs a model that was trained on prefixes or pairs, one token "
            f"a step, and {start.folder} was trained on: {base}"
        )
    lengths = range(1, start.manifest.shape.max_position_embeddings + 1)
    if any(base.prompt_prefix(n) != objective.prompt_prefix(n) for n in lengths):
        raise UsageError(
            f"--draft-adapter-rank changes none of the model's outputs, so it must read a prompt "
            f"as {start.folder} does ({base}): drop --prefix-length and --causal-fraction"
        )


def draft_mistakes(flags: Flags, shape: Shape, start: StartingPoint | None) -> Iterator[str]:
    """Yield what is wrong with the flags on drafts. The shape's fields are filled in."""
    if not shape.draft_tokens:
        for name in flags.chosen("draft_anchors", "draft_weight", "draft_labels"):
            yield f"{flags.given[name]} needs --draft-tokens"
        return
    length, depth = flags.seq_length, shape.draft_tokens
    anchors = anchor_count(flags.draft_anchors, length)
    if flags.own_objective:
        yield "--draft-tokens needs --objective prefix or pairs, and this program brings its own"
    if depth >= length or anchors > length:
        yield f"--draft-tokens and --draft-anchors must fit a row of --seq-length {length}"
    if shape.draft_adapter_rank and start is None:
        yield "--draft-adapter-rank freezes the model, so it needs --pretrained-checkpoint"
    elif shape.draft_adapter_rank and start:
        stored = with_asked_drafter(start.manifest.shape, shape.as_fields())
        if stored != shape:
            yield (
                "--draft-adapter-rank changes none of the model's outputs, so it cannot lengthen "
                f"it: keep --seq-length to {stored.max_position_embeddings}, and drop rotary flags"
            )


def describe_drafts(start: StartingPoint | None, shape: Shape, positions: int) -> dict[str, str]:
    """Return the summary's line on the drafter, if the run or its starting weights have one."""
    stored = start.manifest.shape if start else shape
    parts = []
    if shape.draft_tokens:
        parts.append(f"{shape.draft_tokens} tokens ahead, in {positions} more positions a row")
    if rank := shape.draft_adapter_rank:
        count = f"{shape.drafter_parameters:,} parameters learn"
        parts.append(f"the model is frozen, and {count} in adapters of rank {rank}")
    if stored.draft_tokens and not keeps_drafter(stored, shape):
        flags = f"--draft-tokens {stored.draft_tokens}"
        if stored.draft_adapter_rank:
            flags += f" --draft-adapter-rank {stored.draft_adapter_rank}"
        parts.append(f"the starting weights' drafter is left out ({flags} would keep it)")
    return {"drafts": "; ".join(parts)} if parts else {}
