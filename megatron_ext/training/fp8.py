"""`--fp8-format`: the three matmuls of each linear layer run in FP8, with delayed scaling.

A tensor's scale comes from its max in the steps before, over all ranks, and is a power of two. So
it is the same in every layout. A step in which some tensor does not fit its scale is repeated
with a new one before any weight has changed, so nothing is ever learned from clipped values.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only compile-time constants carry one.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import CallbackContext
from torch import Tensor

from megatron_ext.models.layer import LINEARS, uncommon_options
from megatron_ext.ops.linear import Matmuls, WeightGradient
from megatron_ext.ops.selfcheck import fault_of, find_difference
from megatron_ext.patches import repeated_steps
from megatron_ext.training.processes.ranks import Ranks, SharedError
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.tuning.layer_inputs import LayerInputs

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
INPUT, WEIGHT, GRADIENT = range(3)
HEADROOM = {E4M3: 4, E5M2: 64}  # by at least this factor a max may grow from step to step
MOST_FALL = 64  # if a max falls by more, too many small values have become 0
FORGETTING = 0.97  # of a remembered max in each step
MOST_REPEATS = 4  # a new run needs two, since a gradient that has become 0 hides the next one
TILE = 128


@triton.jit
def _cast(X, Y, FLIPPED, SCALE, MAX, rows, columns, LIMIT: tl.constexpr, T: tl.constexpr):
    """Write `X / SCALE` to `Y` and its transpose to `FLIPPED`, and raise `MAX` to `X`'s."""
    row = (tl.program_id(0) * T + tl.arange(0, T)).to(tl.int64)
    column = (tl.program_id(1) * T + tl.arange(0, T)).to(tl.int64)
    is_inside = (row < rows)[:, None] & (column < columns)[None, :]
    at = row[:, None] * columns + column[None, :]
    x = tl.load(X + at, is_inside, 0.0).to(tl.float32)
    tl.atomic_max(MAX, tl.max(tl.abs(x)), sem="relaxed")
    y = tl.clamp(x / tl.load(SCALE), -LIMIT, LIMIT, tl.PropagateNan.ALL).to(Y.dtype.element_ty)
    tl.store(Y + at, y, is_inside)
    tl.store(FLIPPED + column[:, None] * rows + row[None, :], y.T, is_inside.T)


def cast_in_one_pass(x: Tensor, y: Tensor, flipped: Tensor, scale: Tensor, largest: Tensor) -> None:
    grid = tuple(triton.cdiv(size, TILE) for size in x.shape)
    limit = torch.finfo(y.dtype).max
    _cast[grid](x.contiguous(), y, flipped, scale, largest, *x.shape, limit, TILE, num_warps=8)


def cast_plainly(x: Tensor, y: Tensor, flipped: Tensor, scale: Tensor, largest: Tensor) -> None:
    """Do the same in torch, which emulates FP8 on a CPU."""
    limit = torch.finfo(y.dtype).max
    largest.clamp_(min=x.abs().max())
    flipped.copy_(y.copy_((x.float() / scale).clamp_(-limit, limit)).T)


class Fp8Matmuls(Matmuls):
    """The matmuls of one linear layer. `scales` and `maxima` are its rows of the run's tables."""

    def __init__(self, weight: Tensor, dtypes: list[torch.dtype], scales: Tensor, maxima: Tensor):
        self._weight, self._dtypes = weight, dtypes
        self._scales, self._maxima = scales[:, 0].unbind(), maxima.unbind()
        self._kernel = cast_in_one_pass if weight.is_cuda else cast_plainly
        self._cast_weight = self._empty(weight, WEIGHT)  # in place, since a graph reads it

    def cast_weight(self) -> None:
        self._cast(self._weight, WEIGHT, self._cast_weight)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        cast, flipped = self._cast(x.flatten(0, -2), INPUT)
        y = self._matmul(cast, INPUT, self._cast_weight[0], WEIGHT, bias=bias, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1]), flipped

    def input_gradient(self, grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        cast, flipped = self._cast(grad, GRADIENT)
        return self._matmul(cast, GRADIENT, self._cast_weight[1], WEIGHT), flipped

    def weight_gradient(self, target: WeightGradient, flipped_grad: Tensor, x: Tensor) -> None:
        if x.dtype != E4M3:  # it was gathered or computed again
            _, x = self._cast(x.flatten(0, -2), INPUT)
        write = target.buffer.add_ if target.accumulates else target.buffer.copy_
        write(self._matmul(flipped_grad, GRADIENT, x, INPUT))

    def _empty(self, x: Tensor, role: int) -> list[Tensor]:
        return [x.new_empty(size, dtype=self._dtypes[role]) for size in (x.shape, x.shape[::-1])]

    def _cast(self, x: Tensor, role: int, results: list[Tensor] | None = None) -> list[Tensor]:
        y, flipped = results or self._empty(x, role)
        self._kernel(x.detach(), y, flipped, self._scales[role], self._maxima[role])
        return [y, flipped]

    def _matmul(self, a: Tensor, a_role: int, b: Tensor, b_role: int, **options: Any) -> Tensor:
        """Compute `a @ b.T`, which is the one layout that FP8 matmuls take."""
        scales = (self._scales[a_role], self._scales[b_role])
        return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16, **options)


class Fp8:
    """Gives the linear layers their FP8 matmuls, and keeps the scales from step to step."""

    def __init__(
        self, settings: Settings, ranks: Ranks, config: Any, begin_again: Callable[[str], None]
    ) -> None:
        for name in uncommon_options(config):
            raise SharedError(f"--fp8-format cannot be used with --{name.replace('_', '-')}")
        self._layer, self._ranks = LayerInputs(settings.run, settings.choices.device), ranks
        self._dtypes = [E4M3, E4M3, E5M2 if settings.flags.fp8 == "hybrid" else E4M3]
        self._begin_again, self._repeats, self._is_unfit = begin_again, 0, False
        # Every rank has the tables of all layers, so that they are stored in one form.
        size = (settings.run.shape.num_layers, len(LINEARS), len(self._dtypes))
        self._remembered = torch.zeros(size)  # on the host. A 0 stands for a max not yet seen
        self._maxima = torch.zeros(size, device=self._layer.device)
        self._scales = self._maxima.new_ones(*size, 4)  # cuBLAS wants them 16 bytes apart
        self._stale: set[Any] = set()  # the chunks whose weights this step has not yet cast

    def check(self, context: CallbackContext) -> None:
        fault = fault_of(self._find_fault)
        self._ranks.raise_if_any(fault and f"--fp8-format failed its check: {fault}")

    def apply(self, context: CallbackContext) -> None:
        self._chunks, self._step_optimizer = context.model, context.optimizer.step
        for chunk in self._chunks:
            block, own = unwrap_model(chunk).decoder, []
            for layer in block.layers:
                for index, linear in enumerate(map(layer.get_submodule, LINEARS)):
                    rows = (x[layer.layer_number - 1, index] for x in (self._scales, self._maxima))
                    linear.matmuls = Fp8Matmuls(linear.weight, self._dtypes, *rows)
                    own.append(linear.matmuls)
            block.register_forward_pre_hook(partial(self._cast_weights, chunk, own))
        context.optimizer.step = self._update_if_fit
        repeated_steps.apply(lambda: True, self._prepare_repeat)
        self._begin_attempt()

    def record(self) -> list[float]:
        return self._remembered.flatten().tolist()

    def restore(self, record: list[float]) -> None:
        self._remembered.view(-1)[:] = torch.tensor(record) if record else 0

    def begin_step(self, context: CallbackContext) -> None:
        self._repeats = 0
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        room = torch.tensor([torch.finfo(each).max / HEADROOM[each] for each in self._dtypes])
        scales = (self._remembered / room).log2().ceil().clamp(min=-60).exp2()
        self._scales.copy_(scales.where(self._remembered > 0, 1)[..., None], non_blocking=True)
        self._maxima.zero_()
        self._stale, self._is_unfit = set(self._chunks), False

    def _cast_weights(self, chunk: Any, own: list[Fp8Matmuls], block: Any, _inputs: Any) -> None:
        if block.training and chunk in self._stale:
            self._stale.remove(chunk)
            for bucket in (
                chunk.bucket_groups[::-1] if chunk.remove_forward_pre_hook_handles else ()
            ):
                chunk._finish_param_sync_for_bucket_group(bucket)
            for matmuls in own:
                matmuls.cast_weight()

    def _update_if_fit(self) -> tuple[Any, ...]:
        """Take the optimizer's step, or skip it as after an overflow. Collective."""
        dist.all_reduce(self._maxima, dist.ReduceOp.MAX)
        maxima, scales, old = self._maxima.cpu(), self._scales[..., 0].cpu(), self._remembered
        if not maxima.isfinite().all():
            return False, None, None
        is_clipped = maxima > scales * torch.tensor([torch.finfo(x).max for x in self._dtypes])
        is_unfit = (maxima > 0) & (is_clipped | (old == 0) | (maxima * MOST_FALL < old))
        if is_unfit.any():
            self._remembered, self._is_unfit = maxima.where(is_unfit, old), True
            return False, None, None
        self._remembered = maxima.maximum(FORGETTING * old)
        return self._step_optimizer()

    def _prepare_repeat(self) -> bool:
        if not self._is_unfit or self._repeats == MOST_REPEATS:
            return False
        self._repeats += 1
        self._begin_again("FP8 needs other scales")
        self._begin_attempt()
        return True

    def _find_fault(self) -> str | None:
        """Compare the three matmuls with plain ones, on values that FP8 holds exactly."""
        width = self._layer.run.shape.hidden_size
        sizes = [(width, 144), (width, 80), (80, 144)]  # in part outside a tile
        values = [self._layer.random(*size).detach().round() / 8 for size in sizes]
        (x, weight, grad), scales = values, torch.full_like(self._scales[0, 0], 1 / 4)
        scales[WEIGHT], maxima = 1 / 16, torch.zeros_like(self._maxima[0, 0])
        matmuls = Fp8Matmuls(weight, self._dtypes, scales, maxima)
        matmuls.cast_weight()
        y, kept = matmuls.output(x, weight, None)
        x_grad, flipped = matmuls.input_gradient(grad, weight)
        matmuls.weight_gradient(target := WeightGradient(weight, False), flipped, kept)
        largest = torch.stack([each.abs().max() for each in values]).float()
        names = ("output", "input's gradient", "weight's gradient", "max")
        expected = [x @ weight.T, grad @ weight, grad.T @ x, largest]
        return find_difference(names, [y, x_grad, target.buffer, maxima], expected)
