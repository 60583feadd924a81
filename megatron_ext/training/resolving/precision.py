"""What an fp16 run decides about its gradients: how they are summed, and their first scale."""

from __future__ import annotations

from typing import NamedTuple

from megatron_ext.config.engines import ENGINES
from megatron_ext.config.flags import Flags
from megatron_ext.config.gradients import FP32_SUMS_FROM, LOWEST_FIRST_SCALE, first_loss_scale
from megatron_ext.config.layout import Layout
from megatron_ext.training.resolving.start import StartingPoint
from megatron_ext.util.errors import UsageError

FP32_SUMS = "accumulate_allreduce_grads_in_fp32"


class Settling(NamedTuple):
    """The first updates, in which the loss scale finds the highest value that does not overflow."""

    updates: int = 0
    lowest_scale: float = 0
    highest_scale: float = 0


def fixed_fp32_sums(flags: Flags, start: StartingPoint | None) -> bool | None:
    """Return whether fp32 sums are asked for, or None where the number of micro-batches decides.

    A flag wins, and a stored run that had them keeps them.
    """
    if (
        FP32_SUMS in flags.given
        or not flags.fp16
        or not ENGINES[flags.engine].has_megatrons_buffers
    ):
        return bool(flags.values[FP32_SUMS])
    stored = start.training.settings if start and start.training else {}
    return True if stored.get(FP32_SUMS) == "True" else None


def initial_loss_scale(flags: Flags, step_tokens: int, start: StartingPoint | None) -> float:
    """Return the default of `--initial-loss-scale`. A run with a stored scaler keeps its own."""
    if not flags.fp16 or flags.loss_scale:
        return LOWEST_FIRST_SCALE
    if start and start.training and start.training.loss_scaler:
        return max(LOWEST_FIRST_SCALE, float(start.training.settings.get("initial_loss_scale", 0)))
    return first_loss_scale(step_tokens)


def scale_settling(flags: Flags) -> Settling:
    """Return how the scale settles. One that the user gave is left to the engine's scaler."""
    if not flags.fp16 or flags.loss_scale or "initial_loss_scale" in flags.given:
        return Settling()
    if flags.initial_loss_scale == LOWEST_FIRST_SCALE:
        return Settling()
    lowest = max(LOWEST_FIRST_SCALE, flags.min_loss_scale)
    return Settling(int(flags.loss_scale_window), lowest, flags.initial_loss_scale)


def _sums_in_fp32(flags: Flags) -> bool:
    if not ENGINES[flags.engine].has_megatrons_buffers:
        return bool(flags.engine_sums_in_fp32)
    return bool(flags.values[FP32_SUMS] or flags.sharding == "full")


def describe_sums(flags: Flags, layout: Layout, start: StartingPoint | None) -> dict[str, str]:
    """Return the summary's line on how an fp16 run sums its gradients, and why."""
    if not flags.fp16:
        return {}
    noun = "micro-batch" if layout.micro_batches == 1 else "micro-batches"
    count = f"{layout.micro_batches} {noun} a rank"
    text = f"{count}, summed in {'fp32' if _sums_in_fp32(flags) else 'fp16'}"
    if flags.values[FP32_SUMS] and FP32_SUMS not in flags.given:
        is_kept = fixed_fp32_sums(flags, start)
        text += " (as in the checkpoint)" if is_kept else " (too many for fp16)"
    return {"gradients": text}


def refuse_long_sums(flags: Flags, layout: Layout) -> None:
    """Refuse a long sum in fp16 that the user did not ask for."""
    is_too_long = flags.fp16 and layout.micro_batches >= FP32_SUMS_FROM and not _sums_in_fp32(flags)
    if not is_too_long or FP32_SUMS in flags.given or flags.skip_train:
        return
    cause, fix = "fp32 sums do not fit", "--sharding full or --recompute-granularity full"
    if not (engine := ENGINES[flags.engine]).has_megatrons_buffers:
        cause, fix = f"{engine.title} has no fp32 sums", "--engine megatron or a larger micro-batch"
    raise UsageError(
        f"{layout.micro_batches} micro-batches would be summed in fp16, which more than doubles "
        f"the gradient's error, and {cause}: use {fix}, or accept the error with "
        "--no-accumulate-allreduce-grads-in-fp32"
    )
