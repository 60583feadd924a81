"""The fast paths outside attention: which a run wants, and checking each against plain torch.

A check runs at the sizes of the real layers, so it also compiles them, on all stages at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_ext.config.fast_paths import FAST_PATHS, WITHOUT_COMPILER
from megatron_ext.models.build import activation_fields
from megatron_ext.models.layer import split_qkv
from megatron_ext.ops import fusions
from megatron_ext.ops.cross_entropy import linear_cross_entropy
from megatron_ext.ops.kernels import compiler_obstacle
from megatron_ext.ops.linear import Options, linear
from megatron_ext.ops.selfcheck import fault_of, find_difference
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.tuning.layer_inputs import DTYPES, LayerInputs, seeded

UPSTREAM = 1 / 64  # the size of a result's gradient: in fp16 it is normal, and its sums are finite
Case = Callable[[bool], Sequence[Tensor]]  # its results, with the fast path on or off


def offered_paths(device: torch.device) -> tuple[str, ...]:
    """Return the fast paths of `auto`: all that a GPU can run, a V100 too, and none on a CPU."""
    if device.type != "cuda":
        return ()
    return WITHOUT_COMPILER if compiler_obstacle(device) else FAST_PATHS


def check_paths(
    names: Sequence[str], layer: LayerInputs, ranks: Ranks, beat: Callable[[], None]
) -> tuple[list[str], list[str]]:
    """Return the paths that work on every rank, and a warning for each other one. Collective."""
    sound, warnings = [], []
    if layer.any_length:
        run, one_row = layer.run, replace(layer.run.layout, micro_batch_size=1)
        stream = replace(run, seq_length=run.seq_length * layer.rows, layout=one_row)
        layer = replace(layer, run=stream)
    for name in names:
        faults = ranks.gather(fault_of(partial(_compare, _CASES[name], layer, ranks.rank)))
        beat()
        if failure := first_failure(name, faults):
            warnings.append(failure)
        else:
            sound.append(name)
    return sound, warnings


def first_failure(name: str, faults: Sequence[str | None]) -> str | None:
    """Return the warning for a fast path in which some rank has found a fault."""
    for rank, fault in enumerate(faults):
        if fault:
            return (
                f"the fast path {name} failed its check on rank {rank}: {fault}; using plain torch"
            )
    return None


def fuse_optimizer(optimizer: Any) -> None:
    """Make torch's Adam update in one pass with no scratch, from its first step on."""
    if isinstance(optimizer, torch.optim.Adam):
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update(fused=True, foreach=False)


def _compare(
    cases: Callable[[LayerInputs, int], Iterator[Case]], layer: LayerInputs, rank: int
) -> str | None:
    for case in cases(layer, rank % layer.run.layout.tp):
        names = (f"result {number}" for number in itertools.count(1))
        if fault := find_difference(names, case(True), case(False)):
            return fault
    return None


def _with_gradients(
    function: Callable[..., Any], *arguments: Any, along: Tensor | None = None
) -> list[Tensor]:
    """Return the function's results, and then the gradients of its arguments.

    The results' own gradients are the same for both paths, and random: under a regular pattern
    a bias's gradient cancels to rounding noise. Each row also gets a random multiple of `along`.
    """
    results = tree_leaves(function(*arguments))
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    first = inputs[0]
    # Under the arguments' seed, the first gradient would be the first argument.
    draw = partial(torch.randn, generator=seeded(first.device, 1), device=first.device)
    upstream = []
    for result in results:
        grad = draw(result.shape, dtype=result.dtype)
        if along is not None:
            grad += draw((*along.shape[:-1], 1), dtype=result.dtype) * along
        upstream.append(grad.mul_(UPSTREAM))
    return [*results, *torch.autograd.grad(results, inputs, upstream)]


def _compiled(
    layer: LayerInputs, function: Callable[..., Any], *arguments: Any, along: Tensor | None = None
) -> Iterator[Case]:
    def path(on: bool) -> Callable[..., Any]:
        chosen = fusions.fused(function, on, any_length=layer.any_length)
        # A CPU's 16-bit LayerNorm sums its weights' gradients in 16 bits, so it is no reference.
        return chosen if on or layer.device.type == "cuda" else partial(_in_fp32, chosen)

    yield lambda on: _with_gradients(path(on), *arguments, along=along)
    if layer.runs_without_gradients:
        yield torch.no_grad()(lambda on: tree_leaves(path(on)(*arguments)))


def _in_fp32(function: Callable[..., Any], *arguments: Any) -> list[Tensor]:
    """Compute in fp32, and round the results to the dtype of the first argument."""
    results = function(*(x.float() if isinstance(x, Tensor) else x for x in arguments))
    return [x.to(arguments[0].dtype) for x in tree_leaves(results)]


def _norm(layer: LayerInputs, _: int) -> Iterator[Case]:
    """Check the norms and the sum on values that do not average to zero along a row.

    Otherwise a wide norm's means, forward and backward, would be smaller than its rounding.
    """
    shape, width = layer.run.shape, layer.run.shape.hidden_size
    x, branch = layer.hidden(mean=1), layer.hidden()
    gain, shift, bias = map(torch.nn.Parameter, layer.random(width, 3, mean=1, spread=0.25))
    weights = (gain, shift if shape.normalization == "LayerNorm" else None, shape.layernorm_epsilon)
    has_bias = shape.add_bias_linear and not layer.run.hidden_dropout
    added = (branch, bias.view_as(bias) if has_bias else None)  # as a layer passes it
    yield from _compiled(layer, fusions.norm, x, *weights, along=x.detach())
    yield from _compiled(layer, fusions.add_and_norm, x, *added, *weights, along=x.detach())
    if has_bias:
        yield from _compiled(layer, fusions.add, x, *added)


def _activation(layer: LayerInputs, _: int) -> Iterator[Case]:
    activation, gated = activation_fields(layer.run.shape).values()
    x = layer.random(layer.run.shape.ffn_hidden_size // layer.run.layout.tp * (1 + gated))
    yield from _compiled(layer, fusions.activate, x, activation, gated)


def _rotary(layer: LayerInputs, _: int) -> Iterator[Case]:
    shape = layer.run.shape
    q, k, _v = split_qkv(layer.random(layer.qkv_width), layer.groups, shape.kv_channels)
    if shape.qk_layernorm:
        q, k = q.contiguous(), k.contiguous()
    width = -(-int(shape.kv_channels * shape.rotary_percent) // 2) * 2
    angles = layer.random(width, layer.own_length, layer.rows, 1).detach()
    table = (angles.cos(), angles.sin(), shape.rotary_interleaved)
    yield from _compiled(layer, fusions.rotate, q, k, *table)


def _loss(layer: LayerInputs, tp_rank: int) -> Iterator[Case]:
    """Check the loss on this rank's rows of the vocabulary, with its own padding.

    The logits are far apart, and the padding's are the largest. Under a flat softmax, neither its
    share of the gradient nor a few entries too many would stand out from the rounding.
    """
    shape, rows = layer.run.shape, layer.run.padded_vocab_size // layer.run.layout.tp
    entries, positions = shape.vocab_size - tp_rank * rows, layer.own_length * layer.rows // 2
    positions = max(2, positions)
    if entries > 0:
        hidden = layer.random(shape.hidden_size, positions, spread=4 * shape.hidden_size**-0.5)
        weight = layer.random(shape.hidden_size, rows)
        weight.detach()[entries:] *= 4
        labels = torch.arange(positions, device=layer.device) * 7919 % min(entries, rows)
        arguments = (hidden, weight, labels, entries, None)
        sizes: Any = {} if layer.any_length else {"tokens": layer.own_length * layer.rows}
        loss = partial(linear_cross_entropy, **sizes)
        yield lambda on: _with_gradients(loss, *arguments, on)


def _weight_gradients(layer: LayerInputs, _: int) -> Iterator[Case]:
    x, weight = (
        layer.random(layer.run.shape.hidden_size),
        layer.random(layer.run.shape.hidden_size, 256),
    )
    # As large as the gradient that is added to it, so that neither hides the loss of the other.
    earlier = UPSTREAM * (layer.own_length * layer.rows) ** 0.5

    def case(on: bool) -> list[Tensor]:
        total = torch.full_like(weight, earlier, dtype=DTYPES[layer.run.gradient_dtype])
        vars(weight).update(main_grad=total, grad_added_to_main_grad=False)
        grad = _with_gradients(linear, x, weight, None, Options(in_place=on))[-1]
        return [(total if on else total + grad).to(layer.dtype)]

    yield case


def _optimizer(layer: LayerInputs, _: int) -> Iterator[Case]:
    gradients = layer.random(1000, 3).detach().float()

    def case(on: bool) -> list[Tensor]:
        weight = torch.full_like(gradients[0], 0.01, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.5)
        if on:
            fuse_optimizer(optimizer)
        for weight.grad in gradients:
            optimizer.step()
        return [weight]

    yield case


_CASES = {
    "optimizer": _optimizer,
    "weight-gradients": _weight_gradients,
    "loss": _loss,
    "activation": _activation,
    "norm": _norm,
    "rotary": _rotary,
}
