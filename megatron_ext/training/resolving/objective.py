"""Choosing a run's objective, and giving it the special tokens and the epochs that it needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.config.course import Course
from megatron_ext.config.flags import Flags
from megatron_ext.data.epochs import epoch_size
from megatron_ext.data.splits import RANDOM
from megatron_ext.objectives.base import Objective, find_objective, objective_flags
from megatron_ext.tokenizers.special import find_tokens, with_tokens
from megatron_ext.training.flags.checks import objective_mistakes
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.training.resolving.course import RAMP
from megatron_ext.training.resolving.drafting import adapter_defaults, require_same_outputs
from megatron_ext.training.resolving.source import Source
from megatron_ext.training.resolving.start import StartingPoint, refuse_differences
from megatron_ext.util.errors import UsageError

FEWEST_STEPS = 16  # of a run of --epochs whose batch was left open


def build_objective(
    flags: Flags, source: Source | None = None, start: StartingPoint | None = None
) -> Objective:
    """Build the objective from flags whose length is resolved. Without a `source`, check them."""
    eod_id, ids = (source.eod_id, source.special_ids) if source else (0, {})
    if flags.own_objective:
        return replace(flags.own_objective, eod_id=eod_id, special_ids=ids)
    values = adapter_defaults(flags, start) | flags.chosen(*objective_flags())
    values |= {"special_ids": ids, "draft_tokens": flags.draft_tokens} | _prompting(source, start)
    return find_objective(flags.objective).from_flags(values, eod_id, flags.seq_length)


def _prompting(source: Source | None, start: StartingPoint | None) -> dict[str, Any]:
    """Say how the data writes a prompt. A run keeps its way when `--reweight` adds other data."""
    if start and start.resumes:
        stored = start.manifest.final_objective.record()
        return {name: stored[name] for name in ("chat", "prompt_frame") if name in stored}
    return {"chat": source.kinds == {"chat"}, "prompt_frame": source.prompt_frame} if source else {}


def fit_source(source: Source, flags: Flags, start: StartingPoint | None, multiple: int) -> Source:
    """Decide what depends on both the data and the objective, on one rank."""
    if mistakes := list(objective_mistakes(flags)):
        raise UsageError("\n".join(mistakes))
    objective = build_objective(flags, source, start)
    require_same_outputs(objective, flags, start)
    if start and start.resumes:  # first, since another objective may also need another vocabulary
        there, here = (_settings(each) for each in (start.manifest.final_objective, objective))
        refuse_differences(start, there, {name: here[name] for name in here if name in there})
    if names := objective.special_tokens(flags.seq_length):
        source = _with_special_tokens(source, names, start)
    if (flags.split or "").startswith(RANDOM) and not objective.reads_pairs:
        raise UsageError(f"--split {flags.split} shuffles pairs alone: drop {RANDOM!r}")
    if flags.epochs:
        steps = _steps_for_epochs(source, flags, objective, start, multiple)
        source = replace(source, flags=source.flags | steps)
    return source


def with_added_tokens(start: StartingPoint | None, source: Source) -> StartingPoint | None:
    """Give the starting weights' shape the rows that the special tokens need."""
    if not (start and source.added_rows) or start.resumes:
        return start
    shape, old_size = start.manifest.shape, source.vocab_size - source.added_rows
    if shape.vocab_size != old_size:  # the flags ask for another size, which is refused later
        return start
    manifest = replace(start.manifest, shape=replace(shape, vocab_size=source.vocab_size))
    return replace(start, manifest=manifest, added_rows=source.added_rows)


def _settings(objective: Objective) -> dict[str, Any]:
    """Return the settings that a resume must keep. The special tokens' ids follow from them."""
    record = {name: value for name, value in objective.record().items() if name != "special_ids"}
    return {"objective": record.pop("custom_name", objective.name)} | record


def _with_special_tokens(
    source: Source, names: Sequence[str], start: StartingPoint | None
) -> Source:
    """Find the tokens in the tokenizer, or else put them after the last id."""
    if tokenizer := source.tokenizer():
        ids = find_tokens(with_tokens(tokenizer, names), names)
    else:
        ids = dict(start.manifest.objective.special_ids) if start else {}
        missing = [name for name in dict.fromkeys(names) if name not in ids]
        ids |= {name: source.vocab_size + at for at, name in enumerate(missing)}
    size = max(source.vocab_size, max(ids.values()) + 1)
    added_rows = source.added_rows + size - source.vocab_size
    return replace(source, special_ids=ids, vocab_size=size, added_rows=added_rows)


def _steps_for_epochs(
    source: Source, flags: Flags, objective: Objective, start: StartingPoint | None, multiple: int
) -> dict[str, int]:
    """Count the steps that read the corpora `--epochs` times, and lower a preset's batch to fit."""
    if not source.training:
        raise UsageError("--mock-data has no epochs: give --train-iters in place of --epochs")
    sizes = (flags.split, flags.seq_length, flags.seed)
    rows = sum(epoch_size(prefix, objective, *sizes) for prefix, _ in source.training)
    samples = math.ceil(flags.epochs * rows)
    stored, step = (start.training, start.step) if start else (None, 0)
    batch, fitting = flags.global_batch_size, max(1, samples // FEWEST_STEPS // multiple) * multiple
    if not (stored or source.fine_tuning or flags.chosen("global_batch_size", *RAMP)):
        batch = batch if samples >= FEWEST_STEPS * batch else min(batch, fitting)
    batches = BatchSchedule.from_flags(flags, flags.seq_length, batch)
    course = Course(batches.stretches(step, stored.consumed_samples if stored else 0))
    steps = max(step, course.step_of(samples - 1), 1)
    if rows and not stored and course.samples_after(steps) - samples > min(rows, samples / 2):
        raise UsageError(
            f"--epochs {flags.epochs:g} is {samples:,} rows, and whole steps of {batch} would read "
            f"{course.samples_after(steps) / rows:.1f} epochs: give --global-batch-size "
            f"{min(fitting, batch)}, a shorter --seq-length or more --epochs"
        )
    return {"train_iters": steps, "global_batch_size": batch}
