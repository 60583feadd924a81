"""Counting the steps whose gradients overflowed, and giving up on a run that cannot learn."""

from __future__ import annotations

import math

from megatron_ext.training.processes.ranks import SharedError
from megatron_ext.training.resolving.precision import Settling

MAX_IN_A_ROW = 10  # at a scale that cannot fall
FORWARD_OVERFLOW = (
    "the forward pass overflows fp16, which no loss scale mends: use --bf16, or drop --fp16 "
    "to train in fp32"
)
RAISE_INTERVAL = 50  # updates: a raise that overflows costs one repeated step, or 2% of the time


class Overflows:
    """Counts overflows. Every rank sees the same steps, so all of them raise together."""

    def __init__(
        self, precision: str, static_scale: float | None, earlier_updates: int, settling: Settling
    ) -> None:
        self._is_fp16, self._earlier_updates = precision == "fp16", earlier_updates
        self._scale_adapts = self._is_fp16 and not static_scale
        self._in_a_row = self._updates = 0
        self._scale, self._settling, self._loss_is_finite = 1.0, settling, True

    def go_back(self, updates: int) -> None:
        """Count on from a checkpoint that had this many updates."""
        self._earlier_updates, self._updates, self._in_a_row = updates, 0, 0

    def may_repeat(self, scale: float) -> bool:
        """Tell whether a step that overflows at this scale is repeated at half of it."""
        updates, settling = self._earlier_updates + self._updates, self._settling
        return updates < settling.updates and scale / 2 >= settling.lowest_scale

    def may_raise(self, scale: float) -> bool:
        """Tell whether the update that was just counted is followed by a try at twice the scale.

        The engine's scaler would keep the scale that one early spike left for its whole window.
        """
        updates, settling = self._earlier_updates + self._updates, self._settling
        is_due = updates < settling.updates and updates % RAISE_INTERVAL == 0
        return is_due and 2 * scale <= settling.highest_scale

    def count(self, step: int, overflowed: bool, scale: float, loss: float) -> str | None:
        """Count a step, and return a line for the console: for the 1st, 2nd, 4th, ... in a row."""
        self._updates += not overflowed
        self._in_a_row = self._in_a_row + 1 if overflowed else 0
        self._scale, self._loss_is_finite = scale, math.isfinite(loss)
        if self._in_a_row >= MAX_IN_A_ROW and not self._scale_adapts:
            raise SharedError(f"the {MAX_IN_A_ROW} steps up to step {step} {self._advice()}")
        if self._in_a_row.bit_count() != 1:
            return None
        streak = f" ({self._in_a_row} in a row)" if self._in_a_row > 1 else ""
        if not self._loss_is_finite:
            return f"step {step}  skipped: the loss is not finite{streak}"
        return f"step {step}  skipped: the gradients overflowed at loss scale {scale:g}{streak}"

    def require_an_update(self, is_finished: bool) -> None:
        """Refuse to end without one, unless a resume has made some or can still make them."""
        if self._updates:
            return
        never_learned = is_finished and not self._earlier_updates
        if self._in_a_row and (never_learned or not self._scale_adapts):
            raise SharedError(f"no step updated the weights: they all {self._advice()}")
        if never_learned:
            raise SharedError("no step updated the weights: --iterations-to-skip holds them all")

    def _advice(self) -> str:
        if not self._is_fp16:
            return "had gradients that are not finite. Go back with --ckpt-step and a lower --lr"
        if not self._loss_is_finite:
            return f"were skipped, the last with a loss that is not finite: {FORWARD_OVERFLOW}"
        overflowed = f"overflowed and were skipped, the last at loss scale {self._scale:g}"
        if self._scale_adapts:
            return f"{overflowed}. Lower --initial-loss-scale, or raise --train-iters"
        return f"{overflowed}. Lower --loss-scale, or leave it out for a scale that adapts"
