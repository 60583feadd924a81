"""Fitting a run to its device: the micro-batch, fp32 sums, and what a resume keeps of both."""

from __future__ import annotations

import importlib.util
from dataclasses import asdict, replace
from typing import Any

from megatron_ext.checkpoint.manifest import TrainingRecord
from megatron_ext.config.flags import Flags
from megatron_ext.config.kernels import find_kernel
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.run import Run
from megatron_ext.ops.kernels import rank_kernels
from megatron_ext.planner.budget import MemoryBudget, largest_divisor
from megatron_ext.training.processes.device import DeviceFacts
from megatron_ext.training.resolving.settings import DeviceChoices
from megatron_ext.training.tuning.layer_inputs import LayerInputs
from megatron_ext.util.errors import UsageError


def check_precision(flags: Flags, capability: tuple[int, int] | None) -> None:
    if flags.bf16 and not flags.fp8 and capability is not None and capability < (8, 0):
        raise UsageError(
            "--bf16 needs an A100 or newer, and this GPU is sm_{}{}: use --fp16".format(*capability)
        )


def check_fp8(flags: Flags, run: Run, gpu: DeviceFacts) -> None:
    """Refuse FP8 where it cannot run. A CPU emulates it."""
    if not run.fp8:
        return
    shape, layer, tp = run.shape, LayerInputs(run, gpu.device), run.layout.tp
    sizes = [shape.hidden_size, layer.qkv_width, layer.heads * shape.kv_channels]
    sizes += [shape.ffn_hidden_size // tp, layer.own_length * layer.rows]
    is_old = gpu.capability is not None and gpu.capability < (8, 9)
    needs = {
        f"an H100, an L40 or newer, and this GPU is a {gpu.name}": is_old,
        "--bf16": not flags.bf16,
        "--architecture decoder, whose micro-batches have one length": shape.facts.divides_rows,
        "a rank's widths and a micro-batch's tokens to be multiples of 16, and they are "
        + ", ".join(map(str, sizes)): any(size % 16 for size in sizes),
        "Triton": not importlib.util.find_spec("triton"),
    }
    if unmet := [need for need, is_unmet in needs.items() if is_unmet]:
        raise UsageError(f"--fp8-format needs {unmet[0]}")


def fit_to_device(
    asked: Run, flags: Flags, gpu: DeviceFacts, stored: TrainingRecord | None, summed_rows: int
) -> tuple[Run, DeviceChoices]:
    """Choose the micro-batch and fp32 sums. A resume on the same kind of GPU keeps its choices.

    Under a batch size schedule, the run has the sizes' common divisor as its global batch size.
    `summed_rows` is the largest size if the number of micro-batches decides on fp32 sums, or 0.
    """
    check_precision(flags, gpu.capability)
    run, kept = asked, {}
    if stored and gpu.is_gpu and stored.choices.get("made_for") == _made_for(run, flags, gpu):
        kept = stored.choices

    budget = MemoryBudget(gpu.free_bytes, gpu.total_bytes, summed_rows)
    if kept and budget.with_micro_batch(run, kept["micro_batch_size"]).fp32_gradients:
        kept = kept if run.fp32_gradients else {}  # the sums take room that it did not have
    if gpu.is_gpu and summed_rows and not kept and _is_priced(run):
        budget = budget.with_affordable_sums(run, _keeps_scores(run, gpu))
    size, reason = _micro_batch(run, flags, gpu, budget, kept)
    run = budget.with_micro_batch(run, size)
    kernel_is_kept = bool(kept) and run.kernel == "auto"
    choices = DeviceChoices(
        device=gpu.device,
        micro_batch_reason=reason,
        kernel_is_kept=kernel_is_kept,
        scores_fit=not (gpu.is_gpu and _is_priced(run)) or budget.fits(run, keeps_scores=True),
        graphs_fit=lambda kernel: not _is_priced(run) or budget.fits_graphs(run, kernel),
        made_for=_made_for(replace(run, layout=asked.layout), flags, gpu),
    )
    return replace(run, kernel=kept["kernel"]) if kernel_is_kept else run, choices


def _micro_batch(
    run: Run, flags: Flags, gpu: DeviceFacts, budget: MemoryBudget, kept: dict[str, Any]
) -> tuple[int, str]:
    """Return the micro-batch size, and the summary's reason for it."""
    if flags.micro_batch_size:
        return flags.micro_batch_size, ""
    if kept:
        return kept["micro_batch_size"], " (as in the checkpoint)"
    eval_rows = 0 if flags.eval_micro_batch_size else flags.eval_global_batch_size or 0
    if gpu.is_gpu and run.layout.even_stages and _is_priced(run):
        size = budget.largest_micro_batch(run, _keeps_scores(run, gpu), eval_rows)
        return size, f" (chosen for {gpu.free_bytes / 2**30:.0f} GiB of free memory)"
    preset = PRESETS[flags.preset]
    most = preset.micro_batch_size * preset.seq_length // run.seq_length
    reason = " (the preset's, since this run's memory cannot be predicted)" if gpu.is_gpu else ""
    return largest_divisor(run.layout, most, eval_rows), reason


def _keeps_scores(run: Run, gpu: DeviceFacts) -> bool:
    """Tell whether every kernel that the run could take keeps `[s, s]` scores."""
    kernels = rank_kernels(run.kernel, LayerInputs(run, gpu.device).workload)
    return all(find_kernel(name).keeps_scores for name, _ in kernels)


def _is_priced(run: Run) -> bool:
    """Tell whether the optimizer declares its memory."""
    return find_optimizer(run.optimizer).state_bytes(run.optimizer_options) is not None


def _made_for(run: Run, flags: Flags, gpu: DeviceFacts) -> dict[str, Any]:
    """Return what the choices depend on. Checkpoints store this, so its keys must not change."""
    return asdict(run.layout) | {
        "device": gpu.name,
        "seq_length": run.seq_length,
        "precision": run.dtype,
        "engine": run.engine,
        "recompute": run.recompute,
        "dropout": run.has_dropout,
        "fp32_gradients": run.gradient_dtype == "fp32",
        "fast_paths": " ".join(run.fast_paths or ()),
        "optimizer": run.optimizer,
        "adafactor_beta1": flags.adafactor_beta1,
    }
