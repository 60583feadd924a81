"""Count the operators that one layer dispatches for a micro-batch, and time the host's work.

The layer is so small that the device's own time does not count. The counts for a V100 and an H100
come from `layer_counts.py`, on any machine.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import megatron_ext.training  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import build_module

from megatron_ext.bench import layer_counts, timing
from megatron_ext.bench.cases import training_batch
from megatron_ext.models import build_model
from megatron_ext.models.attention import SpanAttention
from megatron_ext.models.layer import use_fast_paths
from megatron_ext.ops.plan import freeze
from megatron_ext.training.tuning.fast_paths import offered_paths
from megatron_ext.util.errors import UsageError

LENGTH, WIDTH, CALLS = 16, 64, 50


def run(rounds: int = 9) -> dict[str, Any]:
    """Time our short layer against Megatron's own layer around our attention.

    The result is ready for JSON.
    """
    if rounds < 1:
        raise UsageError(f"rounds must be at least 1, not {rounds}")
    device = timing.default_device()
    dtype = timing.training_dtype(device)
    sizes: dict[str, Any] = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 1}
    short, fast = (build_model("tiny", **sizes, params_dtype=dtype, seed=0) for _ in range(2))
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = SpanAttention
    stock = build_module(spec, config=short.config, pg_collection=short.pg_collection)
    stock.to(device, dtype).load_state_dict(short.decoder.layers[0].state_dict())

    spans = training_batch("uniform", 1, LENGTH, 2).spans
    x = torch.randn(LENGTH, 1, WIDTH, device=device, dtype=dtype, requires_grad=True)
    steps = {
        "megatron": partial(_step, stock, x, spans),
        "short": partial(_step, short.decoder.layers[0], x, freeze(spans)),
    }
    if paths := offered_paths(device):
        use_fast_paths(fast, frozenset(paths))
        steps["short, fast paths"] = partial(_step, fast.decoder.layers[0], x, freeze(spans))
    timing.require_agreement(steps, max(8 * torch.finfo(dtype).eps, 1e-4))
    times = timing.median_milliseconds(steps, device, rounds, CALLS)
    rows = [
        {"layer": name, "operators": count_operators(step), "host_ms": times[name]}
        for name, step in steps.items()
    ]
    figures = {"shape": [1, LENGTH, WIDTH], "rounds": rounds, "rows": rows}
    return timing.setting(device) | figures | {"simulated_gpus": layer_counts.run()}


def count_operators(work: Any) -> int:
    """Count the calls that `work` makes to torch's operators, ours and compiled kernels.

    The calls that those make in turn are not counted.
    """

    def is_operator(event: Any) -> bool:
        return event.name.startswith(("aten::", "megatron_ext::", "triton_"))

    def is_nested(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is not None and (is_operator(parent) or is_nested(parent))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        work()
    return sum(is_operator(event) and not is_nested(event) for event in profiler.events() or ())


def _step(layer: torch.nn.Module, x: torch.Tensor, spans: torch.Tensor) -> list[torch.Tensor]:
    out, _ = layer(x, attention_mask=spans)
    return [out.detach(), torch.autograd.grad(out, [x, *layer.parameters()], out.detach())[0]]
