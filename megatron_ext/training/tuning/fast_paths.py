"""The fast paths outside attention: which a run wants, and checking each against plain torch.

A check runs at the sizes of the real layers, so it also compiles them, on all stages at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_ext.config.shape import Shape
from megatron_ext.models.architecture import model_class
from megatron_ext.models.build import activation_fields
from megatron_ext.models.layer import split_qkv
from megatron_ext.ops import fusions
from megatron_ext.ops.cross_entropy import linear_cross_entropy
from megatron_ext.ops.kernels import Workload, compiler_obstacle
from megatron_ext.ops.linear import Options, linear
from megatron_ext.ops.selfcheck import fault_of, find_difference
from megatron_ext.training.processes.ranks import Ranks

WITHOUT_COMPILER = ("optimizer", "weight-gradients")
IN_THE_LAYER = ("activation", "norm", "rotary")
FAST_PATHS = (*WITHOUT_COMPILER, "loss", *IN_THE_LAYER)
# Megatron's `--no-...-fusion` flags, by the name that it stores them under.
SWITCHES = {
    "gradient_accumulation_fusion": "weight-gradients",
    "bias_gelu_fusion": "activation",
    "bias_swiglu_fusion": "activation",
    "bias_dropout_fusion": "norm",
    "apply_rope_fusion": "rotary",
}
UPSTREAM = 1 / 64  # the size of a result's gradient: in fp16 it is normal, and its sums are finite
Case = Callable[[bool], Sequence[Tensor]]  # its results, with the fast path on or off


@dataclass(frozen=True)
class LayerSizes:
    """What one rank's layers see of a micro-batch."""

    shape: Shape
    device: torch.device
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    length: int  # of a whole row, which under context parallelism only attention sees
    rows: int
    tp: int
    sequence_parallel: bool
    vocab_rows: int  # with padding, of all tensor-parallel ranks
    hidden_dropout: float
    attention_dropout: float
    runs_without_gradients: bool  # in validation or under recomputation
    cp: int = 1

    @property
    def own_length(self) -> int:
        return self.length // self.cp

    @property
    def groups(self) -> int:
        return self.shape.num_query_groups // self.tp

    @property
    def qkv_width(self) -> int:
        heads = self.shape.num_attention_heads // self.tp + 2 * self.groups
        return heads * self.shape.kv_channels

    @property
    def workload(self) -> Workload:
        dropout = self.attention_dropout > 0
        work = Workload(self.device, self.dtype, self.shape.kv_channels, dropout, self.length)
        return replace(work, bias=self.shape.has_relative_bias, any_length=self.any_length)

    @property
    def any_length(self) -> bool:
        """Whether the layers get the rows as one stream, whose length differs between batches."""
        return model_class(self.shape).any_length

    @cached_property
    def _generator(self) -> torch.Generator:
        return _seeded(self.device, 0)

    def random(self, width: int, *leading: int, mean: float = 0, spread: float = 1) -> Tensor:
        """Draw seeded normal values that want a gradient, by default `[s / CP, b, width]`."""
        size = (*(leading or (self.own_length, self.rows)), width)
        values = torch.randn(size, generator=self._generator, device=self.device, dtype=self.dtype)
        return values.mul_(spread).add_(mean).requires_grad_()


def _seeded(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def wanted_paths(asked: Collection[str], device: torch.device) -> list[str]:
    """Return the fast paths that `asked` names. `auto` is all that a GPU can run, a V100 too."""
    if "auto" in asked and device.type == "cuda":
        return list(WITHOUT_COMPILER if compiler_obstacle(device) else FAST_PATHS)
    return [name for name in FAST_PATHS if name in asked or "all" in asked]


def check_paths(
    names: Sequence[str], sizes: LayerSizes, ranks: Ranks, beat: Callable[[], None]
) -> tuple[list[str], list[str]]:
    """The paths that work on every rank, and a warning for each other one. Collective."""
    sound, warnings = [], []
    if sizes.any_length:
        sizes = replace(sizes, length=sizes.length * sizes.rows, rows=1)
    for name in names:
        faults = ranks.gather(fault_of(partial(_compare, _CASES[name], sizes, ranks.rank)))
        beat()
        if failed := [(rank, fault) for rank, fault in enumerate(faults) if fault]:
            warnings.append(
                "the fast path {} failed its check on rank {}: {}; using plain torch".format(
                    name, *failed[0]
                )
            )
        else:
            sound.append(name)
    return sound, warnings


def fuse_optimizer(optimizer: Any) -> None:
    """Make torch's Adam update in one pass with no scratch, from its first step on."""
    if isinstance(optimizer, torch.optim.Adam):
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update(fused=True, foreach=False)


def _compare(
    cases: Callable[[LayerSizes, int], Iterator[Case]], sizes: LayerSizes, rank: int
) -> str | None:
    for case in cases(sizes, rank % sizes.tp):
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
    draw = partial(torch.randn, generator=_seeded(first.device, 1), device=first.device)
    upstream = []
    for result in results:
        grad = draw(result.shape, dtype=result.dtype)
        if along is not None:
            grad += draw((*along.shape[:-1], 1), dtype=result.dtype) * along
        upstream.append(grad.mul_(UPSTREAM))
    return [*results, *torch.autograd.grad(results, inputs, upstream)]


def _compiled(
    sizes: LayerSizes, function: Callable[..., Any], *arguments: Any, along: Tensor | None = None
) -> Iterator[Case]:
    def path(on: bool) -> Callable[..., Any]:
        chosen = fusions.fused(function, on, any_length=sizes.any_length)
        # A CPU's 16-bit LayerNorm sums its weights' gradients in 16 bits, so it is no reference.
        return chosen if on or sizes.device.type == "cuda" else partial(_in_fp32, chosen)

    yield lambda on: _with_gradients(path(on), *arguments, along=along)
    if sizes.runs_without_gradients:
        yield torch.no_grad()(lambda on: tree_leaves(path(on)(*arguments)))


def _in_fp32(function: Callable[..., Any], *arguments: Any) -> list[Tensor]:
    """Compute in fp32, and round the results to the dtype of the first argument."""
    results = function(*(x.float() if isinstance(x, Tensor) else x for x in arguments))
    return [x.to(arguments[0].dtype) for x in tree_leaves(results)]


def _norm(sizes: LayerSizes, _: int) -> Iterator[Case]:
    """Check the norms and the sum on values that do not average to zero along a row.

    Otherwise a wide norm's means, forward and backward, would be smaller than its rounding.
    """
    shape, width = sizes.shape, sizes.shape.hidden_size
    length = sizes.own_length // (sizes.tp if sizes.sequence_parallel else 1)
    x, branch = (sizes.random(width, length, sizes.rows, mean=mean) for mean in (1, 0))
    gain, shift, bias = map(torch.nn.Parameter, sizes.random(width, 3, mean=1, spread=0.25))
    weights = (gain, shift if shape.normalization == "LayerNorm" else None, shape.layernorm_epsilon)
    has_bias = shape.add_bias_linear and not sizes.hidden_dropout
    added = (branch, bias.view_as(bias) if has_bias else None)  # as a layer passes it
    yield from _compiled(sizes, fusions.norm, x, *weights, along=x.detach())
    yield from _compiled(sizes, fusions.add_and_norm, x, *added, *weights, along=x.detach())
    yield from _compiled(sizes, fusions.add, x, *added)


def _activation(sizes: LayerSizes, _: int) -> Iterator[Case]:
    activation, gated = activation_fields(sizes.shape).values()
    x = sizes.random(sizes.shape.ffn_hidden_size // sizes.tp * (1 + gated))
    yield from _compiled(sizes, fusions.activate, x, activation, gated)


def _rotary(sizes: LayerSizes, _: int) -> Iterator[Case]:
    shape = sizes.shape
    q, k, _v = split_qkv(sizes.random(sizes.qkv_width), sizes.groups, shape.kv_channels)
    if shape.qk_layernorm:
        q, k = q.contiguous(), k.contiguous()
    width = -(-int(shape.kv_channels * shape.rotary_percent) // 2) * 2
    angles = sizes.random(width, sizes.own_length, sizes.rows, 1).detach()
    table = (angles.cos(), angles.sin(), shape.rotary_interleaved)
    yield from _compiled(sizes, fusions.rotate, q, k, *table)


def _loss(sizes: LayerSizes, tp_rank: int) -> Iterator[Case]:
    """Check the loss on this rank's rows of the vocabulary, with its own padding.

    The logits are far apart, and the padding's are the largest. Under a flat softmax, neither its
    share of the gradient nor a few entries too many would stand out from the rounding.
    """
    shape, rows = sizes.shape, sizes.vocab_rows // sizes.tp
    entries, positions = shape.vocab_size - tp_rank * rows, sizes.own_length * sizes.rows // 2
    positions = max(2, positions)
    if entries > 0:
        hidden = sizes.random(shape.hidden_size, positions, spread=4 * shape.hidden_size**-0.5)
        weight = sizes.random(shape.hidden_size, rows)
        weight.detach()[entries:] *= 4
        labels = torch.arange(positions, device=sizes.device) * 7919 % min(entries, rows)
        arguments = (hidden, weight, labels, entries, None)
        yield lambda on: _with_gradients(linear_cross_entropy, *arguments, on)


def _weight_gradients(sizes: LayerSizes, _: int) -> Iterator[Case]:
    x, weight = sizes.random(sizes.shape.hidden_size), sizes.random(sizes.shape.hidden_size, 256)
    # As large as the gradient that is added to it, so that neither hides the loss of the other.
    earlier = UPSTREAM * (sizes.own_length * sizes.rows) ** 0.5

    def case(on: bool) -> list[Tensor]:
        total = torch.full_like(weight, earlier, dtype=sizes.gradient_dtype)
        vars(weight).update(main_grad=total, grad_added_to_main_grad=False)
        grad = _with_gradients(linear, x, weight, None, Options(in_place=on))[-1]
        return [(total if on else total + grad).to(sizes.dtype)]

    yield case


def _optimizer(sizes: LayerSizes, _: int) -> Iterator[Case]:
    gradients = sizes.random(1000, 3).detach().float()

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
