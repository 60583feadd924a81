"""CPU stand-ins for the two operators of torch's memory-efficient attention, which only CUDA has.

They follow `kernel_forward.h` and `kernel_backward.h`, and the checks of torch 2.10 around them.
What the kernels refuse, or would read out of bounds, raises. What they leave unwritten is NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

UNMASKED, CAUSAL_FROM_TOP_LEFT, CAUSAL_FROM_BOTTOM_RIGHT = range(3)
ALIGNMENT_BYTES = 16
LSE_ALIGNMENT = 32  # queries
MOST_SEGMENTS = 2**16 - 1  # the third axis of a CUDA grid


class _Segment(NamedTuple):
    """Queries that attend to a run of keys, each as an index into `[batch, length]`."""

    queries: tuple[int, slice]
    keys: tuple[int, slice]


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    custom_mask_type: int,
    compute_log_sumexp: bool = False,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int]:
    """Compute `aten._efficient_attention_forward`, on tensors `[batch, length, heads, head]`."""
    _check_inputs(query, key, value, dropout_p, custom_mask_type, window_size)
    _check_bias(bias, query, key, cu_seqlens_q)
    if cu_seqlens_q is None:
        max_seqlen_q, max_seqlen_k = query.shape[1], key.shape[1]
    max_seqlen_q, max_seqlen_k = max_seqlen_q or 0, max_seqlen_k or 0
    segments = _segments(
        query, key, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqlen_k
    )
    scale = query.shape[3] ** -0.5 if scale is None else scale
    out = query.new_full((*query.shape[:3], value.shape[3]), torch.nan)
    lse_shape = (len(segments), query.shape[2], _padded(max_seqlen_q) if compute_log_sumexp else 0)
    lse = query.new_full(lse_shape, torch.nan, dtype=torch.float32)
    for number, (queries, keys) in enumerate(segments):
        q, k, v = _heads_first(query[queries], key[keys], value[keys])
        if not k.shape[1]:
            continue
        scores = _scores(q, k, scale, custom_mask_type, None if bias is None else bias[number])
        out[queries] = (scores.softmax(-1) @ v).transpose(0, 1)
        if compute_log_sumexp:
            lse[number, :, : _padded(q.shape[1])] = torch.inf
            lse[number, :, : q.shape[1]] = scores.logsumexp(-1)
    seed, offset = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2))
    return out, lse, seed, offset, max_seqlen_q, max_seqlen_k


def backward(
    grad_out_: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    logsumexp: Tensor,
    dropout_p: float,
    philox_seed: Tensor,
    philox_offset: Tensor,
    custom_mask_type: int,
    bias_requires_grad: bool,
    *,
    scale: float | None = None,
    num_splits_key: int | None = None,
    window_size: int | None = None,
    shared_storage_dqdkdv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, None]:
    """Compute `aten._efficient_attention_backward`, which trusts `out` and `logsumexp`.

    So a segment that holds only some of its queries' keys gives their share of the gradients.
    """
    _check_inputs(query, key, value, dropout_p, custom_mask_type, window_size)
    _check_bias(bias, query, key, cu_seqlens_q)
    _require(num_splits_key == 1, "only num_splits_key=1 sums the gradient of q in a fixed order")
    if bias_requires_grad:
        raise NotImplementedError("the stand-in has no gradient of the bias")
    if cu_seqlens_q is None:
        max_seqlen_q, max_seqlen_k = query.shape[1], key.shape[1]
    segments = _segments(query, key, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    _check_results(query, value, out, grad_out_, logsumexp, len(segments))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    dq, dk, dv = _unwritten_gradients(query, key, value, shared_storage_dqdkdv)
    for number, (queries, keys) in enumerate(segments):
        q, result, grad = _heads_first(query[queries], out[queries], grad_out_[queries])
        k, v = _heads_first(key[keys], value[keys])
        if not k.shape[1]:
            continue
        lse = _own_lse(logsumexp[number], q.shape[1])
        scores = _scores(q, k, scale, custom_mask_type, None if bias is None else bias[number])
        weights = (scores - lse[..., None]).exp()
        d_scores = weights * (grad @ v.mT - (grad * result).sum(-1, keepdim=True)) * scale
        # The tensor cores take both in the dtype of the inputs, which is where fp16 underflows.
        weights, d_scores = (x.to(query.dtype).float() for x in (weights, d_scores))
        dq[queries] = (d_scores @ k).transpose(0, 1)
        dk[keys] = (d_scores.mT @ q).transpose(0, 1)
        dv[keys] = (weights.mT @ grad).transpose(0, 1)
    return dq, dk, dv, None


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1).float() for x in tensors]


def _padded(queries: int) -> int:
    return -(-queries // LSE_ALIGNMENT) * LSE_ALIGNMENT


def _scores(q: Tensor, k: Tensor, scale: float, mask: int, bias: Tensor | None) -> Tensor:
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    if mask == UNMASKED:
        return scores
    shift = k.shape[1] - q.shape[1] if mask == CAUSAL_FROM_BOTTOM_RIGHT else 0
    _require(shift >= 0, "a mask from the bottom right needs at least as many keys as queries")
    is_later = scores.new_ones(scores.shape[1:], dtype=torch.bool).triu(shift + 1)
    return scores.masked_fill(is_later, -torch.inf)


def _own_lse(lse: Tensor, queries: int) -> Tensor:
    """Return a segment's log-sum-exps. The kernel also reads their padding, with no bound check."""
    _require(lse.shape[1] >= _padded(queries), f"logsumexp must be padded to {LSE_ALIGNMENT}")
    is_padded = bool((lse[:, queries : _padded(queries)] == torch.inf).all())
    _require(is_padded, "the padding of logsumexp must be infinite")
    return lse[:, :queries]


def _unwritten_gradients(q: Tensor, k: Tensor, v: Tensor, is_shared: bool) -> tuple[Tensor, ...]:
    if not is_shared:
        return tuple(x.new_full(x.shape, torch.nan) for x in (q, k, v))
    _require(q.shape == k.shape == v.shape, "shared_storage_dqdkdv needs q, k and v of one shape")
    return q.new_full((*q.shape[:2], 3, *q.shape[2:]), torch.nan).unbind(2)


def _segments(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqlen_k: Tensor | None = None,
) -> list[_Segment]:
    """List the segments, which are the rows of the batch where no lengths are given."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        _require(cu_seqlens_q is cu_seqlens_k, "cu_seqlens_q and cu_seqlens_k go together")
        return [_Segment((row, slice(None)), (row, slice(None))) for row in range(len(q))]
    _require(len(q) == 1, "cu_seqlens need a batch of 1")
    queries = _runs(cu_seqlens_q, None, max_seqlen_q, q.shape[1])
    keys = _runs(cu_seqlens_k, seqlen_k, max_seqlen_k, k.shape[1])
    _require(len(queries) == len(keys), "cu_seqlens_q and cu_seqlens_k must have one length")
    _require(0 < len(queries) <= MOST_SEGMENTS, f"there must be 1 to {MOST_SEGMENTS} segments")
    return [_Segment((0, own), (0, seen)) for own, seen in zip(queries, keys, strict=True)]


def _runs(cu_seqlens: Tensor, lengths: Tensor | None, longest: int, total: int) -> list[slice]:
    for x in (cu_seqlens, cu_seqlens if lengths is None else lengths):
        is_sound = x.dtype == torch.int32 and x.dim() == 1 and x.is_contiguous()
        _require(is_sound, "cu_seqlens and seqlen_k must be dense vectors of int32")
    _require(0 < longest <= total, f"max_seqlen must be from 1 to {total}, not {longest}")
    starts = cu_seqlens[:-1]
    ends = cu_seqlens[1:] if lengths is None else starts + lengths
    runs = [slice(*run) for run in zip(starts.tolist(), ends.tolist(), strict=True)]
    _require(all(0 <= x.start <= x.stop <= total for x in runs), "a segment is out of bounds")
    _require(all(x.stop - x.start <= longest for x in runs), "a segment exceeds max_seqlen")
    return runs


def _check_inputs(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, mask: int, window_size: int | None
) -> None:
    if dropout_p or window_size:
        raise NotImplementedError("the stand-in has neither dropout nor a sliding window")
    _require(mask in range(3), f"there is no custom_mask_type {mask}")
    _require(q.dim() == k.dim() == v.dim() == 4, "q, k and v must have four axes")
    _require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    _require(q.dtype in (torch.float16, torch.bfloat16, torch.float32), f"no kernel for {q.dtype}")
    _require(k.shape[:3] == v.shape[:3], "k and v must have one length and one number of heads")
    is_alike = (len(q), *q.shape[2:]) == (len(k), *k.shape[2:])
    _require(is_alike, "q and k must have one batch, one number of heads and one head size")
    for name, x in {"query": q, "key": k, "value": v}.items():
        _require(x.stride(3) == 1, f"the last axis of {name} must be dense")
        offsets = (x.storage_offset(), x.shape[3], *x.stride()[len(x) == 1 : 3])
        is_aligned = not any(offset * x.itemsize % ALIGNMENT_BYTES for offset in offsets)
        _require(is_aligned, f"{name} is not aligned to {ALIGNMENT_BYTES} bytes")


def _check_bias(bias: Tensor | None, q: Tensor, k: Tensor, cu_seqlens: Tensor | None) -> None:
    if bias is None:
        return
    _require(cu_seqlens is None, "a bias cannot be combined with cu_seqlens")
    shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
    _require((bias.shape, bias.dtype) == (shape, q.dtype), f"bias must be {q.dtype} of {shape}")
    offsets = (bias.storage_offset(), *bias.stride()[:3])
    is_aligned = not any(offset * bias.itemsize % ALIGNMENT_BYTES for offset in offsets)
    _require(is_aligned and bias.stride(3) == 1, f"bias is not aligned to {ALIGNMENT_BYTES} bytes")


def _check_results(
    q: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, segments: int
) -> None:
    """Check what the backward pass is given of the forward pass."""
    shape = (*q.shape[:3], v.shape[3])
    for name, x in {"out": out, "grad_out": grad}.items():
        _require((x.shape, x.dtype) == (shape, q.dtype), f"{name} must be {q.dtype} of {shape}")
        is_copied = name == "grad_out" and not x.is_contiguous()
        is_aligned = is_copied or x.storage_offset() * x.itemsize % ALIGNMENT_BYTES == 0
        _require(is_aligned, f"{name} is not aligned to {ALIGNMENT_BYTES} bytes")
    _require(out[0].is_contiguous(), "out must be dense, since the kernel assumes its row stride")
    is_sound = lse.dtype == torch.float32 and lse.shape[:-1] == (segments, q.shape[2])
    _require(is_sound and lse.stride(2) == 1, "logsumexp must be fp32 [segments, heads, queries]")
    strides = [
        stride for size, stride in zip(lse.shape[:2], lse.stride(), strict=False) if size > 1
    ]
    is_aligned = not any(offset % 8 for offset in (lse.storage_offset(), *strides))
    _require(is_aligned, "logsumexp is not aligned to 8 elements")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(f"memory-efficient attention: {message}")
