"""Choosing the attention kernel: the fastest that gives right answers on every rank."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_ext.config.kernels import LONG, find_kernel
from megatron_ext.config.layout import BAND
from megatron_ext.models.context_parallel import exchanged_heads
from megatron_ext.models.layer import split_qkv
from megatron_ext.ops import flex, selfcheck
from megatron_ext.ops.kernels import KERNELS, Workload, rank_kernels
from megatron_ext.ops.plan import freeze
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.tuning.layer_inputs import LayerInputs

FEWEST_TIMED_SCORES = 2**18  # below this a timing shows only the host's noise
MARGIN = 1.05  # by which another kernel must beat the rule's, so that a tie falls one way
CALLS = 3  # for each micro-batch of spans
# A kernel that rules out CUDA graphs is charged the host's time for a layer, which they remove.
GRAPHS_SAVE_SECONDS = 3e-3


class KernelChoice(NamedTuple):
    name: str
    reason: str
    warnings: list[str]


def choose_kernel(
    layer: LayerInputs,
    spans: Sequence[Tensor],
    scores_fit: bool,
    has_graphs: Callable[[str], bool],
    ranks: Ranks,
    beat: Callable[[], None],
) -> KernelChoice:
    """Check the candidates on `spans`, a few real micro-batches, and on a GPU time them.

    Collective: every rank gets the same answer. `beat` tells the watchdog of progress.
    """
    asked, shape, dropout = layer.run.kernel, layer.run.shape, layer.run.attention_dropout
    work = layer.workload
    reasons = dict(ranks.gather(ranks.together(lambda: rank_kernels(asked, work)))[0])
    values = _inputs(layer) if layer.device.type == "cuda" else []
    notes, failures = {}, {}

    def on_real_shape(name: str) -> str | None:
        faults = (selfcheck.find_fault_on(name, values, x, dropout_p=dropout) for x in spans[:2])
        return next(filter(None, faults), None)  # under a late prefix, the two masks come in turn

    def on_hard_spans(name: str) -> str | None:
        return selfcheck.find_fault(name, work, dropout)

    def passes(name: str, check: Callable[[str], str | None]) -> bool:
        faults = ranks.gather(check(name))
        beat()
        for rank, fault in enumerate(faults):
            if fault and name not in failures:
                where = f"rank {rank} ({ranks.nodes[rank][0]})"
                failures[name] = f"the {name} kernel failed its check on {where}: {fault}"
        return not any(faults)

    order, seconds = list(reasons), {}
    is_banded = layer.run.layout.cp > 1 and layer.run.positions > BAND  # if a kernel keeps scores
    if asked == "auto" and values and (is_banded or not scores_fit):
        why = "would attend twice" if is_banded else "would not fit"
        notes = {name: why for name in order if find_kernel(name).keeps_scores}
        notes = notes if len(notes) < len(order) else {}  # where nothing else can run
        order = [name for name in order if name not in notes]
    if is_banded and values and find_kernel(order[0]).keeps_scores:
        values, spans = _last_band(values, spans)
    if (
        asked == "auto"
        and values
        and values[0].numel() // shape.kv_channels * layer.run.positions >= (FEWEST_TIMED_SCORES)
    ):
        if _suits_flex(work):
            order.append("flex")
        for name in order:
            if passes(name, on_real_shape):
                seconds[name] = max(ranks.gather(_seconds(name, values, spans, dropout)))
        charged = {name: GRAPHS_SAVE_SECONDS * (not has_graphs(name)) for name in seconds}
        cost = {name: seconds[name] + charged[name] - min(charged.values()) for name in seconds}
        order = sorted(cost, key=lambda name: cost[name] / (MARGIN if name == order[0] else 1))

    for name in order:
        # At the real shape too, which also compiles the kernel on all stages at once.
        is_new = values and name not in seconds
        if is_new and not passes(name, on_real_shape):
            continue
        if passes(name, on_hard_spans):
            timings = {other: f"{1000 * seconds[other]:.2f} ms" for other in order if seconds}
            for other in timings:
                timings[other] += " without graphs" * (has_graphs(name) > has_graphs(other))
            listed = ", ".join(f"{other} {text}" for other, text in (timings | notes).items())
            reason = f"timed for one layer: {listed}" if seconds else reasons[name]
            warnings = [f"{failure}; using {name} instead" for failure in failures.values()]
            return KernelChoice(name, reason, warnings)
    advice = "try another --attention-kernel, and `sagpt doctor`"
    raise SharedError("; ".join([*failures.values(), advice]))


def _suits_flex(work: Workload) -> bool:
    """Tell whether FlexAttention is worth timing.

    It takes half a minute to compile, and loses on short rows and in fp32.
    """
    is_promising = work.queries >= LONG["cpu"] and work.dtype.itemsize == 2
    return is_promising and work.queries % flex.BLOCK == 0 and not KERNELS["flex"].obstacle(work)


def _inputs(layer: LayerInputs) -> list[Tensor]:
    """Draw q, k, v and the output's gradient, laid out as in a layer."""
    width, rows = layer.run.shape.kv_channels, (layer.run.positions, layer.rows)
    if layer.run.layout.cp == 1:
        qkv = split_qkv(layer.random(layer.qkv_width).detach(), layer.groups, width)
    else:
        heads = exchanged_heads(layer.heads, layer.groups, layer.run.layout.cp)
        qkv = layer.random(width, *rows, sum(heads)).detach().split(heads, dim=2)
    grad = layer.random(qkv[0][0, 0].numel(), *rows).detach().view(qkv[0].shape)
    return [x.permute(1, 2, 0, 3) for x in (*qkv, grad)]


def _last_band(values: Sequence[Tensor], spans: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
    """Keep the last band of queries, as context parallelism would pass it, and all the keys."""
    q, k, v, grad = values
    return [q[:, :, -BAND:], k, v, grad[:, :, -BAND:]], [each[:, -BAND:] for each in spans]


def _seconds(name: str, values: Sequence[Tensor], spans: Sequence[Tensor], dropout: float) -> float:
    """Time one forward and backward pass.

    The first pass over each micro-batch is left out. It plans the spans, which all layers share.
    """
    total = 0.0
    try:
        for frozen in map(freeze, spans):
            selfcheck.attend(name, values, frozen, True, dropout)
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                selfcheck.attend(name, values, frozen, True, dropout)
            torch.cuda.synchronize()
            total += time.perf_counter() - began
    except torch.OutOfMemoryError:
        return torch.inf
    return total / CALLS / len(spans)
