"""Naming the rank that keeps the others waiting."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from megatron.core import parallel_state
from megatron.training.callbacks import CallbackContext

from megatron_ext.training.processes import stacks
from megatron_ext.training.processes.blame import name_ranks
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.processes.waits import WaitClock
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Settings

PEER_FACTOR = 1.3  # against the ranks that have the same work
STAGE_FACTOR = 2.0  # against the other pipeline stages, whose work is only roughly known
MIN_EXCESS_SECONDS, MIN_EXCESS_SHARE = 0.1, 0.1  # the latter of a step
PATIENCE = 5  # measured steps in a row
# The ranks compare their times in an all-reduce on the host, whose cost grows with their number.
MIN_STEPS_APART, SECONDS_APART_PER_RANK = 4, 0.05
SECONDS_BEFORE_REPEATING = 3600


class Place(NamedTuple):
    """Ranks in the same place have the same work."""

    stage: int
    context_shard: int
    parameters: int


def find_slow(
    seconds: Sequence[float], places: Sequence[Place], step_seconds: float, compares_stages: bool
) -> dict[int, float]:
    """Return the ranks that worked too long in one step, each with the time expected of it."""
    by_place = defaultdict(list)
    for place, own in zip(places, seconds, strict=True):
        by_place[place].append(own)
    # The lower median, so that of two ranks the faster one sets the standard.
    usual = {place: statistics.median_low(times) for place, times in by_place.items()}
    by_stages = {place: _expected_of_stage(place, usual) for place in usual if compares_stages}
    least_excess = max(MIN_EXCESS_SECONDS, MIN_EXCESS_SHARE * step_seconds)
    slow = {}
    for rank, (place, own) in enumerate(zip(places, seconds, strict=True)):
        standards = [(by_stages.get(place, math.inf), STAGE_FACTOR), (usual[place], PEER_FACTOR)]
        for expected, factor in standards:
            if own > max(factor * expected, expected + least_excess):
                slow[rank] = expected
    return slow


def _expected_of_stage(place: Place, usual: dict[Place, float]) -> float:
    """Return the slowest other stage's time, with an allowance for having more parameters."""
    scaled = [
        seconds * max(1, place.parameters / max(1, other.parameters))
        for other, seconds in usual.items()
        if other.stage != place.stage
    ]
    return max(scaled, default=math.inf)


class Stragglers:
    """Measures each rank's own work in some steps: the step's time, less its waits in collectives.

    Every rank gets all the times, so all agree on which step to measure next.
    """

    def __init__(self, settings: Settings, recorder: Recorder, ranks: Ranks) -> None:
        self._recorder, self._ranks, flags = recorder, ranks, settings.flags
        self._logged_ranks = flags.straggler_minmax_count if flags.log_straggler else 0
        self._log_interval = settings.schedule.log_interval
        # An encoder's and a decoder's stages read rows of different lengths.
        self._compares_stages = len(settings.run.shape.stacks) == 1
        self._clock = WaitClock(settings.choices.device)
        self._began: float | None = None
        self._steps_until_measured = 2  # the first step compiles
        self._places: list[Place] = []
        self._streaks: dict[int, int] = {}
        self._last_named: dict[int, float] = {}

    def begin_step(self, context: CallbackContext) -> None:
        self._steps_until_measured -= 1
        is_due = self._steps_until_measured <= 0 and self._ranks.size > 1
        if is_due or self._is_logged(context.train_state.iteration + 1):
            self._clock.start()
            self._began = time.perf_counter()

    def end_step(self, context: CallbackContext) -> None:
        """Compare the ranks' times, after the other callbacks have ended the step. Collective."""
        if self._began is None:
            return
        elapsed, self._began = time.perf_counter() - self._began, None
        times = [0.0] * self._ranks.size
        times[self._ranks.rank] = elapsed - self._clock.stop()
        is_saving = stacks.background_save() is not None
        elapsed, any_saves, *times = self._ranks.maximum([elapsed, is_saving, *times])
        self._places = self._places or self._ranks.gather(_own_place(context))
        step = context.train_state.iteration + 1
        if self._is_logged(step):
            self._log(step, times)
        if not any_saves:  # a save gives the ranks unequal work
            self._judge(step, times, elapsed)
        apart = max(MIN_STEPS_APART, math.ceil(SECONDS_APART_PER_RANK * len(times) / elapsed))
        is_unsure = any(streak < PATIENCE for streak in self._streaks.values())
        self._steps_until_measured = 1 if is_unsure else apart

    def _is_logged(self, step: int) -> bool:
        return bool(self._logged_ranks) and step % self._log_interval == 0

    def _log(self, step: int, times: list[float]) -> None:
        def listed(ranks: list[int]) -> str:
            shown = ranks[: self._logged_ranks]
            return ", ".join(f"rank {r} on {self._ranks.hosts[r]} {times[r]:.3f} s" for r in shown)

        order = sorted(range(len(times)), key=times.__getitem__)
        self._recorder.say(f"step {step}  most work: {listed(order[::-1])}; least: {listed(order)}")

    def _judge(self, step: int, times: list[float], elapsed: float) -> None:
        slow, now = find_slow(times, self._places, elapsed, self._compares_stages), time.monotonic()
        self._streaks = {rank: self._streaks.get(rank, 0) + 1 for rank in slow}
        named = [
            rank
            for rank, streak in self._streaks.items()
            if streak >= PATIENCE
            and now - self._last_named.get(rank, -math.inf) >= SECONDS_BEFORE_REPEATING
        ]
        if not named:
            return
        self._last_named |= dict.fromkeys(named, now)
        hosts, worst = self._ranks.hosts, max(named, key=times.__getitem__)
        verbs = "is slow and keeps" if len(named) == 1 else "are slow and keep"
        message = (
            f"{name_ranks(named, hosts)} {verbs} the others waiting: {times[worst]:.2f} s of work "
            f"in a step, where {slow[worst]:.2f} s is expected"
        )
        named_hosts = sorted({hosts[rank] for rank in named})
        self._recorder.event("straggler", step, message, ranks=named, hosts=named_hosts)


def _own_place(context: CallbackContext) -> Place:
    named = (each for chunk in context.model for each in chunk.named_parameters())
    # The input embedding is only looked up, so its size says nothing about the stage's work.
    parameters = (parameter for name, parameter in named if "embedding." not in name)
    # DeepSpeed's full sharding empties a parameter, and keeps its size beside it.
    count = sum(getattr(each, "ds_numel", each.numel()) for each in parameters)
    is_pipeline = parallel_state.get_pipeline_model_parallel_world_size() > 1
    return Place(
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_context_parallel_rank(),
        count if is_pipeline else 0,
    )
