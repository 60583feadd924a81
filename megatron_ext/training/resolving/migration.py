"""Bring the training record of an earlier format version up to today's, as it is read.

Nothing else in the trainer asks which release wrote a checkpoint.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.folders import CONFIRMING_STEPS
from megatron_ext.checkpoint.manifest import Manifest, TrainingRecord
from megatron_ext.config.course import Course
from megatron_ext.config.flags import Flags
from megatron_ext.config.presets import PRESETS
from megatron_ext.training.flags.parser import full_parser
from megatron_ext.training.resolving import course as courses
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.training.resolving.changes import stored_form
from megatron_ext.training.resolving.recipe import usual_recipe
from megatron_ext.util.errors import UsageError
from megatron_ext.util.files import read_versioned


def migrated(folder: Path, manifest: Manifest, flags: Flags) -> Manifest:
    """Fill in what versions 1 and 2 lack. `flags` stand in where a run has lost its own."""
    stored, step = manifest.training, manifest.step
    if stored is None or stored.course:
        return manifest
    if not stored.settings:
        stored = replace(stored, settings=_settings(_given(folder, step) or flags, stored))
    mixture = {name: value for name, value in stored.mixture.items() if name != "in_order"}
    # A run that judged no step is trusted, except for its last few.
    health = {"judge": {"trusted_step": max(-1, step - CONFIRMING_STEPS)}} | stored.health
    stored = replace(
        stored,
        course=_course(stored, step, flags),
        mixture=mixture | ({} if "in_order" in stored.mixture else {"strides": True}),
        health=health,
        choices=_with_graphs(stored),
    )
    return replace(manifest, training=stored)


def _given(folder: Path, step: int) -> Flags | None:
    """Read the flags of the job that wrote a checkpoint of version 1, which only `run.json` has."""
    parser, words = full_parser(), []
    with contextlib.suppress(UsageError, LookupError, TypeError, AttributeError):
        starts = read_versioned(folder.parent.parent / "run.json", 1)["starts"]
        for flag, value in [x["flags"] for x in starts if x["step"] < step][-1].items():
            if action := parser._option_string_actions.get(flag):
                values = [value] if action.nargs is None else value.split() * (action.nargs != 0)
                words += [flag, *values]
        return parser.read(words)[0]
    return None


def _settings(given: Flags, stored: TrainingRecord) -> dict[str, str]:
    step_tokens = stored.global_batch_size * stored.data_order["seq_length"]
    recipe = usual_recipe(given, PRESETS[stored.preset], step_tokens)
    return stored_form(given.filled(recipe, {"prefix_from": None}))


def _course(stored: TrainingRecord, step: int, flags: Flags) -> Course:
    """Count in samples what the run's flags said in steps."""
    old = flags.filled({}, courses.stored_values(flags, stored))
    batches = BatchSchedule.from_flags(
        old, stored.data_order["seq_length"], stored.global_batch_size
    )
    course = courses.course_from_flags(Course(batches.stretches(0, 0)), old.values)
    if course.samples_after(step) != stored.consumed_samples:  # the batch had changed before
        moved = replace(course, stretches=batches.stretches(step, stored.consumed_samples))
        budget = old.train_samples or moved.samples_after(old.train_iters)
        course = replace(moved, budget=budget, skipped=courses.skipped_samples(moved, old.values))
    interval = stored.settings.get("save_retain_interval")
    return replace(course, milestone_interval=int(interval) if interval else None)


def _with_graphs(stored: TrainingRecord) -> dict[str, Any]:
    """Keep a GPU run's micro-batch and kernel, although `auto` now offers one more fast path."""
    made_for = dict(stored.choices.get("made_for", {}))
    had_all = stored.settings.get("fast_paths") in (None, "['all']")
    if had_all and "loss" in made_for.get("fast_paths", ""):  # which needs the compiler too
        made_for["fast_paths"] += " graphs"
    return stored.choices | {"made_for": made_for}
