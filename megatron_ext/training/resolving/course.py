"""Planning a run's course, so that a resume changes only what its command changes."""

from __future__ import annotations

import ast
import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ext.checkpoint.manifest import TrainingRecord
from megatron_ext.config.course import DECAY_SHARE, Course
from megatron_ext.config.flags import Flags
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.util.errors import UsageError

# The flags of a group say one thing in different ways, so a command that gives one replaces all.
LENGTH = ("train_iters", "train_samples", "epochs")
WARM_UP = ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")
DECAY = ("max_steps", "lr_decay_iters", "lr_decay_samples")
WSD_DECAY = ("lr_wsd_decay_iters", "lr_wsd_decay_samples")
RAMP = ("rampup_batch_size", "step_batch_size_schedule")
ALONE = (
    "lr", "min_lr", "decoupled_lr", "decoupled_min_lr", "lr_warmup_init", "lr_decay_style",
    "lr_wsd_decay_style", "step_lr_rescale_schedule", "step_lr_rescale_warmup_samples",
    "prefix_from", "iterations_to_skip",
)  # fmt: skip
GROUPS = (LENGTH, WARM_UP, DECAY, WSD_DECAY, RAMP, *((name,) for name in ALONE))
# Megatron gets the last step alone, and `steer` then gives its scheduler the rest.
NO_SCHEDULE = {
    **dict.fromkeys(("train_samples", "lr_warmup_fraction", *DECAY, "lr_wsd_decay_samples")),
    **{"lr_warmup_iters": 0, "lr_warmup_samples": 0, "lr_wsd_decay_iters": 1},
}


def stored_values(flags: Flags, stored: TrainingRecord) -> dict[str, Any]:
    """Return the course's flags as the stored run had them."""
    names = [name for group in GROUPS for name in group]
    return {name: _parsed(stored.settings.get(name, flags.defaults[name])) for name in names}


def _parsed(value: Any) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    return value


def inherited(flags: Flags, stored: TrainingRecord | None) -> dict[str, Any]:
    """Return the stored run's value for each flag of the course that the command leaves out."""
    if stored is None:
        return {}
    old = stored_values(flags, stored)
    kept = {name: old[name] for group in GROUPS if not flags.chosen(*group) for name in group}
    if "lr" in flags.given and old["min_lr"] == old["lr"] / 10:  # by default it follows --lr
        kept.pop("min_lr", None)
    if flags.global_batch_size not in (None, stored.global_batch_size):
        kept = {name: value for name, value in kept.items() if name not in RAMP}
    return kept


def plan_course(flags: Flags, step: int, stored: TrainingRecord | None) -> Course:
    """Return the course of a new run, or of one that goes on after `step`."""
    batches = BatchSchedule.from_flags(flags, flags.seq_length, flags.global_batch_size)
    if stored is None:
        course = course_from_flags(Course(batches.stretches(0, 0)), flags.values)
        if course.last_step == 1 and not flags.chosen(*WARM_UP):  # it would have a rate of 0
            course = replace(course, warm_up=0)
        _check_new(course, flags)
        return replace(course, milestone_interval=flags.save_retain_interval)
    old, values = stored.course, stored_values(flags, stored)
    assert old
    course = old.followed_by(batches.stretches(step, stored.consumed_samples))
    asked = course_from_flags(course, flags.values)

    def taken(name: str, *deciding: str) -> dict[str, Any]:
        """Take a field from the command only if a flag that decides it has changed."""
        has_changed = any(flags.values[each] != values[each] for each in deciding)
        return {name: getattr(asked if has_changed else old, name)}

    kept = taken("skipped", "iterations_to_skip")
    if not flags.override_opt_param_scheduler:
        decay = DECAY if any(flags.values[name] for name in DECAY) else (*DECAY, *LENGTH)
        kept |= taken("budget", *LENGTH) | taken("warm_up", *WARM_UP) | taken("decay", *decay)
        is_a_share = not any(flags.values[name] for name in WSD_DECAY)
        kept |= taken("wsd_decay", *WSD_DECAY, "lr_decay_style", "max_steps", *decay * is_a_share)
        kept |= taken("weight_decay_ramp", "max_steps", *LENGTH)
    course = joined(replace(asked, **kept), old, flags, stored)
    _check_rate_is_left(course, old, flags, stored.consumed_samples)
    course = _with_switch(course, old, flags.prefix_from, values["prefix_from"], stored)
    return _with_milestones(course, flags.save_retain_interval, step)


def course_from_flags(course: Course, values: Mapping[str, Any]) -> Course:
    """Count what the flags ask for in samples, at the course's batch sizes."""
    flags, after = SimpleNamespace(**values), course.samples_after
    budget = after(flags.train_iters) if flags.train_iters else flags.train_samples
    decay_steps = flags.max_steps or flags.lr_decay_iters
    decay = after(decay_steps) if decay_steps else flags.lr_decay_samples or budget
    last_decay_step, wsd_decay = course.step_of(decay - 1), flags.lr_wsd_decay_samples
    if steps := flags.lr_wsd_decay_iters or flags.max_steps:
        wsd_decay = decay - after(last_decay_step - steps)
    if flags.lr_decay_style == "WSD" and not wsd_decay:
        wsd_decay = math.ceil(DECAY_SHARE * decay)
    warm_up = after(flags.lr_warmup_iters) if flags.lr_warmup_iters else flags.lr_warmup_samples
    if (share := flags.lr_warmup_fraction) is not None:
        warm_up = share * decay
        if flags.train_iters and len(course.stretches) > 1:  # Megatron takes a share of the steps
            whole, part = divmod(share * last_decay_step, 1)
            warm_up = after(int(whole)) + part * len(course.samples_of(int(whole) + 1))
    course = replace(
        course,
        budget=budget,
        warm_up=warm_up,
        decay=decay,
        decay_style=flags.lr_decay_style,
        wsd_decay=wsd_decay,
        wsd_decay_style=flags.lr_wsd_decay_style,
        weight_decay_ramp=after(flags.max_steps) if flags.max_steps else budget,
        skipped=skipped_samples(course, values),
    )
    return replace(course, prefix_from=_switch(course, flags.prefix_from))


def skipped_samples(course: Course, values: Mapping[str, Any]) -> list[list[int]]:
    after = course.samples_after
    return [[after(step - 1), after(step)] for step in sorted(values["iterations_to_skip"])]


def _switch(course: Course, share: float | None) -> int:
    samples = max(course.budget, course.samples_after(course.last_step))
    return math.ceil(Fraction(str(share or 0)) * samples)


def _check_new(course: Course, flags: Flags) -> None:
    if not course.last_step:
        raise UsageError(
            f"--train-samples {course.budget} is less than one step of "
            f"{course.samples_after(1)}: raise it, or lower --global-batch-size"
        )
    if course.last_step == 1 and course.warm_up and not flags.lr_warmup_init:
        raise UsageError(
            "the run's only step would be the first of its warm-up, at a learning rate of 0: "
            "drop the warm-up, or take more steps"
        )
    if course.warm_up >= course.decay:
        raise UsageError(
            f"the learning rate would warm up for {course.warm_up:,.0f} samples, and must have "
            f"decayed after {course.decay:,}: shorten the warm-up"
        )


def joined(course: Course, old: Course, flags: Flags, stored: TrainingRecord) -> Course:
    """Scale the course's rates to go on from where `old` is, unless the flags ask for a jump."""
    scheduled = stored.scheduled_samples
    before, after = (_height_at(each, scheduled) for each in (old, course))
    is_another_rate = flags.lr != stored_values(flags, stored)["lr"] and before != after
    warms_up_anew = course.warm_up != old.warm_up and scheduled <= max(course.warm_up, old.warm_up)
    is_asked = flags.override_opt_param_scheduler or course.decay_style == "constant"
    if is_asked or is_another_rate or warms_up_anew:
        return replace(course, height=1.0)
    return replace(course, height=old.height * (before / after if after else 1))


def _height_at(course: Course, scheduled: int) -> float:
    """Return Megatron's rate after these samples, for a schedule that falls from 1 to 0."""
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]), 0, 1, 0, 0, 1, "constant", 0, 0, 1, "constant"
    )
    _shape_rate(scheduler, course)
    scheduler.num_steps = scheduled
    return scheduler.get_lr({})


def _check_rate_is_left(course: Course, old: Course, flags: Flags, consumed: int) -> None:
    goes_on = course.budget > max(old.budget, consumed) and course.height != 1
    has_fallen = flags.lr and not flags.min_lr and consumed >= old.decay
    if goes_on and has_fallen and not flags.skip_train:
        raise UsageError(
            "the learning rate has fallen to 0, so further steps would learn nothing: give "
            "--min-lr, or lengthen the run from an earlier --ckpt-step, or add "
            "--override-opt-param-scheduler to jump to the longer schedule's rate"
        )


def _with_switch(
    course: Course, old: Course, share: float | None, old_share: float | None, at: TrainingRecord
) -> Course:
    """Move the first prefix with the budget or its flag, unless the run has passed it."""
    is_same_flag = (share or 0) == (old_share or 0)
    if at.consumed_samples > old.prefix_from and not is_same_flag:
        raise UsageError(
            f"--prefix-from {share:g} comes too late: this run has had prefixes since sample "
            f"{old.prefix_from:,}. Drop the flag, or go back with --ckpt-step"
        )
    if at.consumed_samples > old.prefix_from or (is_same_flag and course.budget == old.budget):
        return replace(course, prefix_from=old.prefix_from)
    return replace(course, prefix_from=max(at.consumed_samples, _switch(course, share)))


def _with_milestones(course: Course, interval: int | None, step: int) -> Course:
    if interval in (None, course.milestone_interval):
        return course
    ended = [[course.milestone_interval, step]] if course.milestone_interval else []
    earlier = [*course.earlier_milestones, *ended]
    return replace(course, milestone_interval=interval, earlier_milestones=earlier)


def steer(scheduler: Any, course: Course, scheduled: int) -> None:
    """Put Megatron's scheduler on the course, after this many samples."""
    _shape_rate(scheduler, course)
    for rates in (vars(scheduler), *scheduler.optimizer.param_groups):
        if "max_lr" in rates:  # a group has its own under --decoupled-lr
            asked = rates.setdefault("asked_max_lr", rates["max_lr"])
            lowest = rates.get("min_lr", scheduler.min_lr)
            scaled = lowest + course.height * (asked - lowest)
            rates["max_lr"] = asked if course.height == 1 else scaled
    scheduler.step(scheduled - scheduler.num_steps)


def _shape_rate(scheduler: Any, course: Course) -> None:
    scheduler.lr_warmup_steps, scheduler.lr_decay_steps = course.warm_up, course.decay
    scheduler.lr_decay_style, scheduler.wsd_decay_steps = course.decay_style, course.wsd_decay
    scheduler.lr_wsd_decay_style = course.wsd_decay_style
    scheduler.wd_incr_steps = course.weight_decay_ramp


def describe_course(course: Course) -> str:
    """Return the summary's line on where the run ends, and on what happens on the way."""
    parts = [f"{course.budget:,} samples, to step {course.last_step:,}"]
    if course.prefix_from >= course.budget:
        parts.append("no prefixes")
    elif course.prefix_from:
        parts.append(f"causal until prefixes begin in step {course.step_of(course.prefix_from):,}")
    if course.height != 1:
        parts.append(
            "the learning rate goes on from where it was (--override-opt-param-scheduler would "
            "jump to the flags' schedule)"
        )
    return "; ".join(parts)
