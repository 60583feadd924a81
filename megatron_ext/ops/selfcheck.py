"""A kernel against the reference, on the device that it is about to run on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from megatron_ext.masks import build_batch
from megatron_ext.ops.dispatch import attention
from megatron_ext.ops.kernels import Workload

LENGTH = 384  # three of flex's blocks, so that some are hidden, some full and some cut
REFERENCE_QUERIES = 1024  # at a time, so that the reference holds no `[s, s]` scores
RESULTS = ("output", "gradient of q", "gradient of k", "gradient of v")


def find_fault(kernel: str, work: Workload) -> str | None:
    """What is wrong with the kernel's output or gradients on a few hard spans, if anything."""
    generator = torch.Generator().manual_seed(0)
    # q, k, v and the output's gradient, stored with the sequence first as Megatron's are.
    values = torch.randn(4, LENGTH, 2, 2, work.head_dim, generator=generator).to(work.dtype)
    values = values.to(work.device).permute(0, 2, 3, 1, 4)
    return find_fault_on(kernel, values.unbind(), _spans(), work.backward)


def find_fault_on(
    kernel: str, values: Sequence[Tensor], spans: Tensor, backward: bool = True
) -> str | None:
    """The same for a given q, k, v and gradient, of which the last group of heads is compared."""
    group = values[0].shape[1] // values[1].shape[1]

    def compare() -> str | None:
        actual = attend(kernel, values, spans, backward)
        last = [
            x[:, -heads:].float() for x, heads in zip(values, (group, 1, 1, group), strict=True)
        ]
        expected = _reference(last, spans, backward)
        actual = [x[:, -like.shape[1] :] for x, like in zip(actual, expected, strict=True)]
        return find_difference(RESULTS, actual, expected)

    return fault_of(compare)


def fault_of(check: Callable[[], str | None]) -> str | None:
    """What `check` finds, or else what it raises."""
    try:
        return check()
    except Exception as failure:  # a compiler or a driver may fail in any way
        return f"{type(failure).__name__}: {str(failure).strip()[:300]}"


def find_difference(
    names: Iterable[str], actual: Sequence[Tensor], expected: Sequence[Tensor]
) -> str | None:
    """Name the first result that differs by more than rounding in its dtype explains."""
    for name, got, wanted in zip(names, actual, expected, strict=False):
        # The floor leaves room for fp32 matmuls that run as TF32.
        tolerance = max(4 * torch.finfo(got.dtype).eps, 4e-3)
        error, largest = (float(x.detach().abs().max()) for x in (got - wanted, wanted))
        if not error <= tolerance * max(largest, 1e-3):
            return f"its {name} is off by {error / max(largest, 1e-3):.2g} of the largest value"
    return None


def attend(
    kernel: str, values: Sequence[Tensor], spans: Tensor, backward: bool, dropout_p: float = 0.0
) -> list[Tensor]:
    """The output for `values`, which are q, k, v and its gradient, then their three gradients."""
    q, k, v = (x.detach().requires_grad_(backward) for x in values[:3])
    with torch.enable_grad():
        out = attention(q, k, v, spans, dropout_p=dropout_p, kernel=kernel)
    return [out.detach(), *(torch.autograd.grad(out, (q, k, v), values[3]) if backward else ())]


def _reference(values: Sequence[Tensor], spans: Tensor, backward: bool) -> list[Tensor]:
    q, k, v, grad = values
    results = [torch.zeros_like(x) for x in (q, q, k, v)[: 4 if backward else 1]]
    for top in range(0, q.shape[2], REFERENCE_QUERIES):
        band = slice(top, top + REFERENCE_QUERIES)
        parts = attend(
            "reference", (q[:, :, band], k, v, grad[:, :, band]), spans[:, band], backward
        )
        for number, (total, part) in enumerate(zip(results, parts, strict=True)):
            (total[:, :, band] if number < 2 else total).add_(part)
    return results


def _spans() -> torch.Tensor:
    """A prefix, then packed documents in blocks. Short spans make one wrong key stand out."""
    tokens = torch.ones(1, LENGTH + 1, dtype=torch.int64)
    tokens[0, [40, 43, 340]] = 0
    packed = build_batch(tokens, [[2, 2, 151, 5]], block_size=2, eod_id=0)
    prefix = build_batch(tokens, [[1, 1, 135, 3]], eod_id=0)
    return torch.cat([prefix.spans, packed.spans])
