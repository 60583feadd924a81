"""`attention` checks its arguments and hands them to a kernel."""

from __future__ import annotations

import operator

import torch

from megatron_ext.config.kernels import LONG
from megatron_ext.ops.kernels import KERNELS, Workload, rank_kernels
from megatron_ext.ops.spans import check_span_layout


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    spans: torch.Tensor,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    kernel: str = "auto",
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend, with query `i` of row `b` seeing the keys `spans[b, i, 0] : spans[b, i, 1]`.

    Tensors are `[b, heads, s, head_dim]`. `k` and `v` may have fewer heads, each shared by a group
    of query heads. An empty span gives zeros. Spans are best left on the host, where they are read.
    A `bias`, `[heads, queries, keys]`, is added to the scaled scores of every row.
    """
    _check_tensors(q, k, v)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must lie in [0, 1], not {dropout_p}")
    check_span_layout(spans, q.shape[0], q.shape[2])
    if bias is not None and bias.shape != (*q.shape[1:3], k.shape[2]):
        raise ValueError(f"bias must be [heads, queries, keys], not {list(bias.shape)}")
    backward = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    is_long = bool(q.shape[2] >= LONG.get(q.device.type, 0))
    head_dim = operator.index(max(q.shape[3], v.shape[3]))
    extra = () if bias is None else (bias,)
    name = _choose(
        kernel, q.device, q.dtype, head_dim, dropout_p > 0, is_long, backward, bias is not None
    )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return KERNELS[name].run(q, k, v, spans, float(scale), float(dropout_p), *extra)


@torch.compiler.assume_constant_result
def _choose(
    kernel: str,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    dropout: bool,
    is_long: bool,
    backward: bool,
    bias: bool,
) -> str:
    """Name the kernel to run. `torch.compile` calls this once, and keeps the name as a constant."""
    queries = LONG.get(device.type, 0) if is_long else 1
    work = Workload(device, dtype, head_dim, dropout, queries, backward, bias)
    return rank_kernels(kernel, work)[0][0]


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or k.shape[:3] != v.shape[:3]
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or k.shape[1] == 0
        or q.shape[1] % k.shape[1]
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be [batch, heads, s, head_dim] alike, not {shapes}")
    if len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        raise ValueError("q, k and v must have one dtype and one device")
