"""Benchmark the fused softmax against Megatron's torch path and `torch.compile` of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import megatron_ext.models  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func

from megatron_ext.bench import timing
from megatron_ext.bench.cases import MASKS, benchmark_spans, visible_share
from megatron_ext.masks import visible_keys
from megatron_ext.ops import native
from megatron_ext.ops.softmax import masked_softmax
from megatron_ext.util.errors import UsageError

Softmax = Callable[[torch.Tensor], torch.Tensor]
Results = tuple[torch.Tensor, torch.Tensor]  # probabilities, and the gradient of the scores


def run(shape: tuple[int, int, int, int] = (4, 12, 1024, 1024), rounds: int = 15) -> dict[str, Any]:
    """Time forward plus backward for each mask and dtype. The result is ready for JSON."""
    if len(shape) != 4 or min(shape) < 1 or shape[2] != shape[3]:
        raise UsageError(f"the shape must be [batch, heads, s, s], all positive, not {list(shape)}")
    if rounds < 1:
        raise UsageError(f"rounds must be at least 1, not {rounds}")
    spans = {mask: benchmark_spans(mask, shape[0], shape[2]) for mask in MASKS}
    device = timing.default_device()
    native.require_kernel(device)
    setting = timing.setting(device)
    size = 4 * torch.Size(shape).numel()
    bandwidth = timing.copy_bandwidth(device, size, rounds, timing.CALLS_PER_TURN[device.type])
    rows = [
        {"mask": mask, **_measure(shape, dtype, spans[mask].to(device), rounds, bandwidth)}
        for mask in MASKS
        for dtype in timing.dtypes(device)
    ]
    return setting | {
        "kernel": "cuda" if device.type == "cuda" else native.cpu_instruction_set(),
        "shape": list(shape),
        "rounds": rounds,
        "copy_gb_per_second": bandwidth / 1e9,
        "rows": rows,
    }


def check_agreement(name: str, results: Results, expected: Results) -> None:
    """Raise unless `results` differ from `expected` by rounding alone, judged a row at a time."""
    for actual, wanted in zip(results, expected, strict=True):
        rounding = max(8 * torch.finfo(wanted.dtype).eps, 1e-4)
        # A gradient that cancels to nearly 0 keeps the rounding error of the probabilities.
        magnitude = wanted.abs().amax(-1) + expected[0].amax(-1)
        if not ((actual - wanted).abs().amax(-1) <= rounding * magnitude).all():
            raise RuntimeError(f"the {name} softmax disagrees with Megatron's, so it was not timed")


def _measure(
    shape: tuple[int, ...], dtype: torch.dtype, spans: torch.Tensor, rounds: int, bandwidth: float
) -> dict[str, Any]:
    device = spans.device
    generator = torch.Generator(device).manual_seed(0)
    scores, gradient = torch.randn(2, *shape, generator=generator, device=device, dtype=dtype)
    steps = {
        name: functools.partial(_step, softmax, scores, gradient)
        for name, softmax in _contenders(spans, dtype).items()
    }
    _check_steps(steps)
    times = timing.median_milliseconds(steps, device, rounds, timing.CALLS_PER_TURN[device.type])
    visible = visible_share(spans, shape[-1])
    # Three tensors are read where visible, and two are written whole.
    bytes_per_second = (3 * visible + 2) * scores.nbytes / (times["fused"] / 1000)
    return {
        "dtype": timing.DTYPE_NAMES[dtype],
        "visible_share": visible,
        "fused_ms": times["fused"],
        "megatron_ms": times["megatron"],
        "compiled_ms": times["compiled"],
        "speedup_over_megatron": times["megatron"] / times["fused"],
        "speedup_over_compiled": times["compiled"] / times["fused"],
        "copy_bandwidth_share": bytes_per_second / bandwidth,
    }


def _check_steps(steps: dict[str, functools.partial[Results]]) -> None:
    # Megatron goes last, because it overwrites the hidden scores.
    results = {name: steps[name]() for name in ("fused", "compiled")}
    expected = steps["megatron"]()
    for name, result in results.items():
        check_agreement(name, result, expected)


def _contenders(spans: torch.Tensor, dtype: torch.dtype) -> dict[str, Softmax]:
    """Build each softmax. Megatron's gets a ready mask, no scale, and no copy to fp32."""

    def megatron(mask_func: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return FusedScaleMaskSoftmax(
            input_in_fp16=dtype == torch.float16,
            input_in_bf16=dtype == torch.bfloat16,
            attn_mask_type=AttnMaskType.arbitrary,
            scaled_masked_softmax_fusion=False,
            mask_func=mask_func,
            softmax_in_fp32=False,
            scale=None,
        ).forward_torch_softmax

    hidden = ~visible_keys(spans, spans.shape[1]).unsqueeze(1)
    eager = megatron(attention_mask_func)
    torch.compiler.reset()  # torch refuses a ninth variant of one function
    # Compiled on its own, Megatron's in-place fill would have to write the scores back.
    compiled = torch.compile(
        megatron(lambda scores, mask: scores.masked_fill(mask, -10000.0)),
        fullgraph=True,
        dynamic=False,
    )
    return {
        "fused": lambda scores: masked_softmax(scores, spans),
        "megatron": lambda scores: eager(_Intermediate.apply(scores), hidden),
        "compiled": lambda scores: compiled(scores, hidden),
    }


def _step(softmax: Softmax, scores: torch.Tensor, gradient: torch.Tensor) -> Results:
    scores = scores.detach().requires_grad_()
    probabilities = softmax(scores)
    return probabilities.detach(), torch.autograd.grad(probabilities, scores, gradient)[0]


class _Intermediate(torch.autograd.Function):
    """Lets Megatron overwrite the scores, as it does in a model, without charging it a copy."""

    @staticmethod
    def forward(ctx: Any, scores: torch.Tensor) -> torch.Tensor:
        return scores.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
