"""The `triton` attention kernel chooses its tile sizes here, and launches `kernels.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_ext.ops.plan import SpanPlan

ALIGNMENT = 16  # elements. Triton compiles again for a stride that this does not divide.
WIDEST_HEAD = 256
TALLEST_TILE = 128
SPLIT_KEYS = 512  # in decoding, a program reads this many keys of a long context
BUSY_PROGRAMS = 256  # with more, a GPU is busy without that


class LaunchConfig(NamedTuple):
    """A launch has a tile of `queries` by `keys`, and Triton's numbers of warps and stages."""

    queries: int
    keys: int
    warps: int
    stages: int


@functools.cache
def choose_tiles(
    width: int, itemsize: int, is_hopper: bool
) -> tuple[LaunchConfig, LaunchConfig, LaunchConfig]:
    """Configure `forward`, `backward_queries` and `backward_keys` for heads padded to `width`."""
    if itemsize > 2 or width > 128:
        side = 32 if width * itemsize <= 512 else 16
        config = LaunchConfig(side, side, 4, 1)
        return config, config, config
    # Timed on an H100 at length 1024. The smaller ones after them fit sm_86's shared memory.
    if is_hopper and width <= 64:
        return LaunchConfig(64, 64, 4, 3), LaunchConfig(64, 64, 4, 3), LaunchConfig(64, 64, 4, 2)
    if is_hopper:
        return LaunchConfig(64, 64, 4, 3), LaunchConfig(64, 32, 4, 3), LaunchConfig(32, 64, 4, 3)
    if width <= 64:
        return LaunchConfig(64, 32, 4, 3), LaunchConfig(64, 32, 4, 3), LaunchConfig(32, 64, 4, 3)
    return LaunchConfig(64, 32, 4, 3), LaunchConfig(64, 32, 4, 3), LaunchConfig(32, 64, 4, 2)


def forward(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    plan: SpanPlan,
    scale: float,
    dropout_p: float,
    seed: Tensor | None,
) -> None:
    """Fill `out`, and `statistics` with each query's log-sum-exp."""
    from megatron_ext.ops.flash import kernels

    q, k, v = map(aligned, qkv)
    if _splits_keys(q, k, v) and not dropout_p:
        _forward_in_splits(q, k, v, out, statistics, plan, scale)
        return
    tiles, matrices = _tiles(q)[0], (q, k, v, out)
    pointers = (*matrices, statistics, plan.spans, seed)
    programs = -(-q.shape[2] // tiles.queries) * q.shape[1]
    _launch(kernels.forward, programs, tiles, pointers, matrices, scale, dropout_p)


def _splits_keys(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Tell whether a few queries read a whole long cache, which would keep few programs busy."""
    (rows, heads, queries, _), keys = q.shape, k.shape[2]
    is_few = queries <= TALLEST_TILE and rows * heads <= BUSY_PROGRAMS
    is_long = keys > 2 * SPLIT_KEYS and keys % SPLIT_KEYS == 0
    return is_few and is_long and k.is_contiguous() and v.is_contiguous()


def _forward_in_splits(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, plan: SpanPlan, scale: float
) -> None:
    """Give each split of a head's keys a row of its own, with the queries of the whole group.

    The splits' outputs then weigh as their sums of exponentials do (Dao et al. 2023).
    """
    from megatron_ext.ops.flash import kernels

    (rows, groups, keys, width), queries = k.shape, q.shape[2]
    sizes = (rows, groups, keys // SPLIT_KEYS, q.shape[1] // groups, queries)
    copies = q.unflatten(1, (groups, 1, -1)).expand(*sizes, width).contiguous()
    parts, lse = torch.empty_like(copies), statistics.new_empty(sizes)
    qkv = [x.view(math.prod(sizes[:3]), 1, -1, width) for x in (copies, k, v)]
    forward(qkv, parts.view_as(qkv[0]), lse, plan.derive(_split_plan, sizes), scale, 0.0, None)
    merge, columns = kernels.merge_splits, {"D": width, "W": padded_width(width)}
    with torch.cuda.device_of(q):
        grid = (rows * q.shape[1] * queries,)
        merge[grid](parts, lse, out, statistics, out.stride()[:3], groups, *sizes[2:], **columns)


def _split_plan(plan: SpanPlan, sizes: tuple[int, ...]) -> Any:
    first = torch.arange(0, plan.keys, SPLIT_KEYS, dtype=torch.int32, device=plan.device)
    spans = (plan.spans[:, None, None, None] - first[:, None, None, None]).clamp_(0, SPLIT_KEYS)
    return SimpleNamespace(spans=spans.expand(*sizes, 2).contiguous())


def backward(
    qkv: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    gradients: Sequence[Tensor],
    plan: SpanPlan,
    scale: float,
    dropout_p: float,
    seed: Tensor | None,
) -> None:
    """Fill the `gradients` of q, k and v, of which the last two have the same strides."""
    from megatron_ext.ops.flash import kernels

    q, k, v, grad = map(aligned, (*qkv, grad))
    (dq, dk, dv), (_, by_queries, by_keys) = gradients, _tiles(q)
    shared = (statistics, torch.empty_like(statistics), plan.spans, seed)

    matrices: tuple[Tensor, ...] = (q, k, v, out, grad, dq)
    programs = -(-q.shape[2] // by_queries.queries) * q.shape[1]
    kernel = kernels.backward_queries
    _launch(kernel, programs, by_queries, (*matrices, *shared), matrices, scale, dropout_p)

    matrices = (q, k, v, grad, dk)
    programs = -(-k.shape[2] // by_keys.keys) * k.shape[1]
    pointers = (*matrices, dv, *shared, plan.derive(_readers, by_keys.keys))
    _launch(kernels.backward_keys, programs, by_keys, pointers, matrices, scale, dropout_p)


def constants(head_dim: int, tiles: LaunchConfig, dropout: bool) -> dict[str, Any]:
    """Return the constants that a kernel is compiled for, beside its dtype."""
    sizes = {"D": head_dim, "W": padded_width(head_dim), "M": tiles.queries, "N": tiles.keys}
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return sizes | options | {"DROPOUT": dropout}


def padded_width(head_dim: int) -> int:
    return 1 << (head_dim - 1).bit_length()


def _tiles(q: Tensor) -> tuple[LaunchConfig, LaunchConfig, LaunchConfig]:
    return choose_tiles(padded_width(q.shape[3]), q.itemsize, _is_hopper(q.device))


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _launch(
    kernel: Any,
    programs_per_row: int,
    tiles: LaunchConfig,
    pointers: Sequence[Tensor | None],
    matrices: Sequence[Tensor],
    scale: float,
    dropout_p: float,
) -> None:
    q, k = matrices[:2]
    batch, heads, queries, head_dim = q.shape
    with torch.cuda.device_of(q):
        kernel[(batch * programs_per_row,)](
            *pointers,
            *(x.stride()[:3] for x in matrices),
            *(queries, k.shape[2], heads, heads // k.shape[1], scale, dropout_p),
            **constants(head_dim, tiles, dropout_p > 0),
        )


def aligned(x: Tensor) -> Tensor:
    """Return `x`, or a copy whose rows are dense, aligned and within a tile's 32-bit offsets."""
    batch, head, row, column = x.stride()
    is_aligned = column == 1 and not (batch | head | row | x.storage_offset()) % ALIGNMENT
    if is_aligned and row * TALLEST_TILE < 2**31:
        return x
    return x.new_empty(x.shape).copy_(x)


def _readers(plan: SpanPlan, tile: int) -> Tensor:
    """Bound the queries that read each tile of keys, as `[low, inner_low, inner_high, high]`.

    Every query that sees any of the tile lies in the outer interval, and every query of the inner
    one sees all of it. The bounds are tight where spans move forward along the row, and safe for
    any spans.
    """
    start, end = plan.spans.unbind(-1)
    first = torch.arange(0, plan.keys, tile, dtype=torch.int32, device=plan.device)
    first = first.repeat(len(start), 1)
    later_start, later_end = (x.flip(1).cummin(1).values.flip(1) for x in (start, end))
    bounds = [
        torch.searchsorted(end.cummax(1).values, first, right=True),
        torch.searchsorted(later_end, first + tile),
        torch.searchsorted(start.cummax(1).values, first, right=True),
        torch.searchsorted(later_start, first + tile),
    ]
    return torch.stack(bounds, dim=-1).int()
