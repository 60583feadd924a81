"""Benchmark a model's forward and backward pass against stock Megatron's and transformers'."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from megatron_ext.bench import stock, timing, whole_step
from megatron_ext.bench.cases import training_batch
from megatron_ext.bench.memory import peak_bytes
from megatron_ext.config.presets import find_preset
from megatron_ext.masks import Batch, additive_mask
from megatron_ext.models import build_model
from megatron_ext.models.layer import use_fast_paths
from megatron_ext.ops.kernels import Workload, rank_kernels
from megatron_ext.training.tuning.fast_paths import offered_paths
from megatron_ext.util.errors import UsageError


def run(
    preset: str = "gpt3-125m",
    seq_length: int | None = None,
    micro_batch_size: int | None = None,
    prefix_length: int | str = "uniform",
    rounds: int = 3,
    engine: str = "megatron",
    global_batch_size: int | None = None,
    only: str | None = None,
    fp8: str | None = None,
) -> dict[str, Any]:
    """Time the passes of one micro-batch, and the whole step. The result is ready for JSON."""
    device = timing.default_device()
    length = find_preset(preset).seq_length if seq_length is None else seq_length
    rows = {"cpu": 2, "cuda": 8}[device.type] if micro_batch_size is None else micro_batch_size
    if min(length, rows, rounds) < 1:
        raise UsageError("the length, the batch size and the rounds must be positive")
    if fp8 and (only != "whole-step" or device.type != "cuda"):
        raise UsageError("--fp8-format needs --only whole-step, and a GPU")
    figures = {"preset": preset, "engine": engine, "prefix_length": prefix_length, "rounds": rounds}
    # The whole step goes first, while this process holds none of the device's memory.
    if only != "passes":
        sizes = {"micro": micro_batch_size, "global": global_batch_size}
        if device.type == "cpu":
            sizes = {"micro": rows, "global": global_batch_size or rows}
        flags = [f"--{name}-batch-size={size}" for name, size in sizes.items() if size is not None]
        flags += [f"--engine={engine}", *([f"--fp8-format={fp8}"] if fp8 else [])]
        figures["whole_step"] = whole_step.run(preset, length, prefix_length, rounds, flags)
    figures |= timing.setting(device)
    if only != "whole-step":
        figures |= _passes(preset, rows, length, prefix_length, rounds, engine)
    return figures


def _passes(
    preset: str, rows: int, length: int, prefix_length: int | str, rounds: int, engine: str
) -> dict[str, Any]:
    """Time forward and backward without the optimizer: fp32 on a CPU, 16 bits on a GPU."""
    device = timing.default_device()
    dtype = timing.training_dtype(device)
    # The vocabulary has no padding, so that all contenders compute the same loss.
    vocab_size = find_preset(preset).shape().padded_vocab_size()
    batch = training_batch(prefix_length, rows, length, vocab_size)
    ours = build_model(
        preset, seq_length=length, vocab_size=vocab_size, params_dtype=dtype, seed=0,
        attention_softmax_in_fp32=False,
    )  # fmt: skip
    use_fast_paths(ours, frozenset(offered_paths(device)))
    steps = _contenders(ours, batch, prefix_length == "none", engine)
    timing.require_agreement(steps, max(8 * torch.finfo(dtype).eps, 1e-3))
    times = timing.median_milliseconds(steps, device, rounds)
    memory = {name: peak_bytes(steps[name], device) / 2**20 for name in ("ours", "megatron")}
    work = Workload(device, dtype, ours.shape.kv_channels, queries=length)
    targets = int(batch.loss_mask.sum())
    flops = ours.shape.training_flops(rows * length, targets, int(batch.spans.diff().sum()))
    return {
        "shape": [rows, length],
        "dtype": timing.DTYPE_NAMES[dtype],
        "kernel": rank_kernels("auto", work)[0][0],
        "scored_share": targets / (rows * length),
        "milliseconds": times,
        "speedups": {name: time / times["ours"] for name, time in times.items() if name != "ours"},
        "peak_mib": memory,
        "tflops": flops / times["ours"] / 1e9,
        "product_rate_share": flops / (times["ours"] / 1000) / timing.matmul_rate(device, dtype),
    }


def _contenders(
    ours: Any, batch: Batch, causal: bool, engine: str
) -> dict[str, Callable[[], list[torch.Tensor]]]:
    """Build each model's step. The baselines get inputs and masks ready on the device."""
    there = Batch(*(field.to(ours.device) for field in batch))
    hidden = stock.hidden_keys(there.spans)[: 1 if causal else None]
    mask = additive_mask(there.spans, ours.config.params_dtype)

    def mean(losses: torch.Tensor) -> torch.Tensor:
        return losses.flatten().float() @ there.loss_mask.flatten() / there.loss_mask.sum()

    def our_loss(model: Any) -> torch.Tensor:
        inputs = (batch.tokens, batch.position_ids, batch.spans)
        return mean(model(*inputs, labels=batch.labels, loss_mask=batch.loss_mask))

    def megatron_loss(model: Any) -> torch.Tensor:
        return mean(model(there.tokens, there.position_ids, hidden, labels=there.labels))

    def gpt2_loss(model: Any) -> torch.Tensor:
        logits = model(there.tokens, attention_mask=mask).logits.flatten(0, 1).float()
        return mean(F.cross_entropy(logits, there.labels.flatten(), reduction="none"))

    steps = {
        "ours": partial(_step, ours, our_loss),
        "megatron": partial(_step, stock.stock_megatron(ours, causal), megatron_loss),
    }
    if not causal:
        steps["transformers"] = partial(_step, stock.transformers_gpt2(ours), gpt2_loss)
    if engine == "deepspeed":
        from megatron_ext.training.engines.deepspeed.engine import micro_step

        steps["ours"] = partial(micro_step(ours, len(batch.tokens)), our_loss)
    return dict(steps)


def _step(model: Any, loss_of: Callable[[Any], torch.Tensor]) -> list[torch.Tensor]:
    """Run forward and backward, with gradient accumulation in place as in training."""
    loss = loss_of(model)
    loss.backward()
    embedding = next(model.parameters())
    return [loss.detach(), embedding.grad.norm(dtype=torch.float32)]
