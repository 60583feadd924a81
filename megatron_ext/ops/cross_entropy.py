"""The output layer and its cross-entropy run as one operation, on chunks of the vocabulary."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.ops.fusions import fused
from megatron_ext.ops.linear import WeightGradient, matmul_into

# Entries in a chunk: few enough for a CPU's cache, and enough to keep a GPU busy.
CHUNK = {"cpu": 2048, "cuda": 8192}
CHUNK_TOKENS = 8192  # with fewer in a micro-batch compiled chunks are wider, or a GPU would wait
ROUND = 128  # tensor cores want round sizes, so the last chunk reaches into the padding
# Logits are kept for the backward pass up to this share of a GPU's memory, or this many bytes on a
# CPU. The rest are computed again, which costs a fourth matmul.
KEPT_SHARE, KEPT_ON_A_CPU = 1 / 8, 2**32


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    vocab_size: int,
    group: dist.ProcessGroup | None = None,
    compiled: bool = False,
    in_place: bool = False,
    tokens: int = CHUNK_TOKENS,
) -> Tensor:
    """Return the fp32 loss `[n]` of `hidden [n, h] @ weight.T` against `labels [n]`.

    With a `group`, `weight` is this rank's shard of the embedding, and the gradient of `hidden` is
    this rank's share of it. Rows from `vocab_size` on are padding and take no part.
    `WeightGradient` explains `in_place`. `tokens` counts the micro-batch's, scored or not.
    """
    keeps = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    budget = _kept_bytes(hidden.device) if keeps else 0
    widening = max(1, CHUNK_TOKENS // max(1, tokens)) if hidden.is_cuda and compiled else 1
    options = (compiled and len(hidden) > 1, in_place, widening)
    return _LinearCrossEntropy.apply(hidden, weight, labels, vocab_size, group, budget, options)


def first_choices(
    hidden: Tensor, weight: Tensor, vocab_size: int, group: dist.ProcessGroup
) -> Tensor:
    """Return the id of the largest logit of each row of `hidden`, and the lowest among equals."""
    first_id = len(weight) * group.rank()
    entries = min(len(weight), max(0, vocab_size - first_id))
    best = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
    ids = torch.zeros_like(best, dtype=torch.int64)
    for chunk in _chunks(weight, entries):
        logits, columns = (hidden @ weight[chunk].T)[:, : entries - chunk.start].max(dim=1)
        ids = torch.where(logits > best, columns + first_id + chunk.start, ids)
        best = torch.maximum(best, logits)
    if group.size() > 1 and len(hidden):
        overall = best.clone()
        dist.all_reduce(overall, dist.ReduceOp.MAX, group=group)
        ids = torch.where(best < overall, vocab_size - 1, ids)
        dist.all_reduce(ids, dist.ReduceOp.MIN, group=group)
    return ids


def _kept_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return KEPT_ON_A_CPU
    return KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory


def _chunks(weight: Tensor, entries: int, widening: int = 1) -> list[slice]:
    width = widening * CHUNK.get(weight.device.type, 8192)
    stop = min(len(weight), entries + -entries % ROUND)
    return [slice(first, min(stop, first + width)) for first in range(0, entries, width)]


def _exponentials(logits: Tensor, entries: int, max_logit: Tensor) -> Tensor:
    """Return exp(logit - max), and 0 from column `entries` on.

    `max_logit` is at least fp32, so the subtraction widens the logits without a second copy.
    """
    shifted = logits - max_logit
    if entries < logits.shape[1]:
        shifted.masked_fill_(_columns(logits) >= entries, -torch.inf)
    return shifted.exp_()


def _columns(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device)


def _statistics(logits: Tensor, labels: Tensor, entries: int) -> Tensor:
    """Return the max logit, the sum of exp(logit - max) and the label's logit or 0, `[3, n, 1]`.

    A single log-sum-exp would be rounded at the size of the logits, which in GPT-2 is about 100.
    """
    wide, column = torch.promote_types(logits.dtype, torch.float32), labels.clamp(0, entries - 1)
    max_logit = logits[:, :entries].amax(dim=1, keepdim=True).to(wide)
    total = _exponentials(logits, entries, max_logit).sum(dim=1, keepdim=True)
    label_logit = torch.where(column == labels, logits.gather(1, column).to(wide), 0)
    return torch.stack([max_logit, total, label_logit])


def _gradient(
    logits: Tensor, labels: Tensor, entries: int, max_logit: Tensor, total: Tensor, upstream: Tensor
) -> Tensor:
    grad = _exponentials(logits, entries, max_logit).mul_(upstream / total)
    if torch.compiler.is_compiling():  # a scatter would be a kernel of its own
        return torch.where(_columns(logits) == labels, grad - upstream, grad).to(logits.dtype)
    column = labels.clamp(0, entries - 1)
    return grad.scatter_add_(1, column, -upstream * (column == labels)).to(logits.dtype)


def _call(function: Any, compiled: bool, *arguments: Any) -> Tensor:
    """Call `function`, compiled if asked. The number of rows varies, so it is never compiled in."""
    if compiled:
        arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)
        for x in arguments:
            if isinstance(x, Tensor):
                torch._dynamo.mark_dynamic(x, 0)
    return fused(function, compiled)(*arguments)


def _merge(parts: Tensor) -> Tensor:
    """Merge the stacked softmax `_statistics` of vocabulary shards."""
    maxima, totals, label_logits = parts.unbind(1)
    max_logit = maxima.amax(dim=0)
    total = (totals * (maxima - max_logit).exp()).sum(0)
    return torch.stack([max_logit, total, label_logits.sum(0)])


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        vocab_size: int,
        group: dist.ProcessGroup | None,
        budget: float,
        options: tuple[bool, bool, int],
    ) -> Tensor:
        first_id = len(weight) * group.rank() if group is not None else 0
        ctx.entries = min(len(weight), max(0, vocab_size - first_id))
        ctx.weight, (ctx.compiled, ctx.in_place, widening) = weight, options
        ctx.chunks = _chunks(weight, ctx.entries, widening)
        labels, wide = labels[:, None] - first_id, torch.promote_types(hidden.dtype, torch.float32)
        # The statistics of no entries, for a rank that holds only padding.
        parts, kept = [hidden.new_zeros(3, len(hidden), 1, dtype=wide)], []
        parts[0][0] = torch.finfo(wide).min
        for chunk in ctx.chunks:
            logits, entries = hidden @ weight[chunk].T, min(chunk.stop, ctx.entries) - chunk.start
            parts.append(_call(_statistics, ctx.compiled, logits, labels - chunk.start, entries))
            if (budget := budget - logits.nbytes) >= 0:
                kept.append(logits)
        whole = _merge(torch.stack(parts))
        if group is not None and group.size() > 1 and len(hidden):
            everyone = whole.new_empty(group.size(), *whole.shape)
            dist.all_gather(list(everyone), whole, group=group)
            whole = _merge(everyone)
        max_logit, total, label_logit = whole
        ctx.save_for_backward(hidden, weight, labels, max_logit, total, *kept)
        return (max_logit - label_logit + total.log())[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, max_logit, total, *kept = ctx.saved_tensors
        rows = (max_logit, total, upstream[:, None].contiguous())
        chunks, hidden_grad = ctx.chunks, torch.zeros_like(hidden, dtype=total.dtype)
        target = None  # for a frozen weight
        if ctx.needs_input_grad[1]:
            target = WeightGradient(ctx.weight if ctx.in_place else weight, ctx.in_place)
        if target and not target.accumulates:
            target.buffer[chunks[-1].stop if chunks else 0 :] = 0
        for number, chunk in enumerate(chunks):
            logits = kept[number] if number < len(kept) else hidden @ weight[chunk].T
            entries = min(chunk.stop, ctx.entries) - chunk.start
            grad = _call(_gradient, ctx.compiled, logits, labels - chunk.start, entries, *rows)
            grad = grad.to(hidden.dtype)  # under autocast the logits were narrower
            matmul_into(hidden_grad, grad, weight[chunk], accumulate=True)
            if target:
                matmul_into(target.buffer[chunk], grad.T, hidden, target.accumulates)
        return hidden_grad.to(hidden.dtype), target.finish() if target else None, *(None,) * 5
