"""Benchmark attention under spans against torch's and Megatron's under a dense mask."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

from megatron_ext.bench import stock, timing
from megatron_ext.bench.cases import MASKS, benchmark_spans, visible_share
from megatron_ext.bench.memory import peak_bytes
from megatron_ext.masks import additive_mask
from megatron_ext.models import build_model
from megatron_ext.ops import attention
from megatron_ext.ops.kernels import KERNELS, Workload, rank_kernels
from megatron_ext.ops.plan import freeze
from megatron_ext.util.errors import UsageError

Attend = Callable[..., torch.Tensor]
MEMORY_LENGTHS = (2048, 6144, 20480)


def run(shape: tuple[int, int, int, int] = (4, 12, 1024, 64), rounds: int = 7) -> dict[str, Any]:
    """Time forward plus backward for each mask and dtype. The result is ready for JSON."""
    if min(*shape, rounds) < 1:
        raise UsageError("the shape and the rounds must be positive")
    device = timing.default_device()
    setting = timing.setting(device) | {"shape": list(shape), "rounds": rounds}
    rows = [
        {"mask": mask, **_measure(shape, dtype, device, mask, rounds)}
        for dtype in timing.dtypes(device)
        for mask in MASKS
    ]
    memory = [{"length": n, "peak_mib": memory_at(n, device) / 2**20} for n in MEMORY_LENGTHS]
    return setting | {"rows": rows, "memory": memory}


def memory_at(length: int, device: torch.device) -> int:
    """Measure the peak bytes of `tiled` on one row of two heads, beyond its inputs."""
    values = torch.randn(4, 1, 2, length, 64, device=device)
    spans = benchmark_spans("uniform prefix", 1, length)
    attend = functools.partial(attention, spans=spans, kernel="tiled")
    return peak_bytes(lambda: _step(attend, values), device)


def _measure(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, mask: str, rounds: int
) -> dict[str, Any]:
    batch, heads, length, head_dim = shape
    spans = benchmark_spans(mask, batch, length)
    generator = torch.Generator().manual_seed(0)
    # These are q, k, v and the output's gradient, with the sequence first as in a model.
    values = torch.randn(4, length, batch, heads, head_dim, generator=generator).to(device, dtype)
    work = Workload(device, dtype, head_dim, queries=length)
    chosen, _ = rank_kernels("auto", work)[0]
    steps = {
        name: functools.partial(_step, attend, values.permute(0, 2, 3, 1, 4))
        for name, attend in _contenders(spans, heads, work).items()
    }
    has_bf16 = device.type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype != torch.float32 and not has_bf16:
        # Emulated 16-bit matmuls take many seconds a call, and the ratios are far from close.
        steps = {
            name: step for name, step in steps.items() if name == chosen or name not in KERNELS
        }
        rounds = 1
    timing.require_agreement(steps, max(8 * torch.finfo(dtype).eps, 1e-4))
    times = timing.median_milliseconds(steps, device, rounds, timing.CALLS_PER_TURN[device.type])
    visible = visible_share(spans, length)
    flops = 12 * batch * heads * length**2 * head_dim * visible
    return {
        "dtype": timing.DTYPE_NAMES[dtype],
        "visible_share": visible,
        "rounds": rounds,
        "kernel": chosen,
        "milliseconds": times,
        "speedups": {
            name: time / times[chosen] for name, time in times.items() if name not in KERNELS
        },
        "product_rate_share": flops / (times[chosen] / 1000) / timing.matmul_rate(device, dtype),
    }


def _contenders(spans: torch.Tensor, heads: int, work: Workload) -> dict[str, Attend]:
    """Build each attention function: our kernels that can run here, and the baselines."""
    names = [name for name, _ in rank_kernels("auto", work)]
    if work.dtype.itemsize == 2 and not KERNELS["flex"].obstacle(work):
        names.append("flex")
    contenders: dict[str, Attend] = {
        name: functools.partial(attention, spans=freeze(spans), kernel=name) for name in names
    }
    spans = spans.to(work.device)
    mask = additive_mask(spans, work.dtype)
    contenders["sdpa"] = functools.partial(F.scaled_dot_product_attention, attn_mask=mask)
    contenders["megatron"] = _megatron(spans, heads, work)
    if "flex" in contenders:
        contenders["plain flex"] = _plain_flex(spans)
    return contenders


def _megatron(spans: torch.Tensor, heads: int, work: Workload) -> Attend:
    """Wrap stock Megatron's core attention so that it takes and returns our layout."""
    ours = build_model(
        "tiny", num_layers=1, hidden_size=heads * work.head_dim, num_attention_heads=heads,
        params_dtype=work.dtype, attention_softmax_in_fp32=False,
    )  # fmt: skip
    core = stock.stock_megatron(ours, causal=False).decoder.layers[0].self_attention.core_attention
    hidden = stock.hidden_keys(spans)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        out = core(*(x.permute(2, 0, 1, 3) for x in qkv), hidden)
        return out.unflatten(2, (heads, -1)).permute(1, 2, 0, 3)

    return attend


def _plain_flex(spans: torch.Tensor) -> Attend:
    """Build FlexAttention as one would write it by hand, with its block mask ready."""
    starts, ends = (bound.contiguous() for bound in spans.unbind(-1))
    batch, length = starts.shape
    mask = flex.create_block_mask(
        lambda row, head, query, key: (key >= starts[row, query]) & (key < ends[row, query]),
        batch, None, length, length, device=spans.device,
    )  # fmt: skip
    return functools.partial(torch.compile(flex.flex_attention, dynamic=False), block_mask=mask)


def _step(attend: Attend, values: torch.Tensor) -> list[torch.Tensor]:
    qkv = [x.detach().requires_grad_() for x in values[:3]]
    out = attend(*qkv)
    return [out.detach(), *torch.autograd.grad(out, qkv, values[3])]
