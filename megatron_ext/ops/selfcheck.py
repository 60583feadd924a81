"""These checks compare a kernel with the reference, on the device that it is about to run on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from megatron_ext.masks import build_batch
from megatron_ext.ops.dispatch import attention
from megatron_ext.ops.kernels import Workload
from megatron_ext.ops.softmax import reference_softmax

LENGTH = 384  # three of flex's blocks, so that some are hidden, some full and some cut
REFERENCE_QUERIES = 1024  # at a time, so that the reference holds no `[s, s]` scores
RESULTS = ("output", "gradient of q", "gradient of k", "gradient of v")
FEWEST_PROBED_KEYS = 8  # a query that sees fewer may have a gradient that is mostly rounding
SMALLEST_WEIGHT = 1e-6  # a smaller attention weight may be 0 in fp16 without being dropped


def find_fault(kernel: str, work: Workload, dropout_p: float = 0.0) -> str | None:
    """Say what is wrong with the kernel's output or gradients on a few hard spans, if anything."""
    generator = torch.Generator().manual_seed(0)
    # q, k, v and the output's gradient, stored with the sequence first as Megatron's are.
    values = torch.randn(4, LENGTH, 2, 2, work.head_dim, generator=generator).to(work.dtype)
    values = values.to(work.device).permute(0, 2, 3, 1, 4)
    return find_fault_on(kernel, values.unbind(), _spans(), work.backward, dropout_p)


def find_fault_on(
    kernel: str,
    values: Sequence[Tensor],
    spans: Tensor,
    backward: bool = True,
    dropout_p: float = 0.0,
) -> str | None:
    """Say what is wrong for a given q, k, v and gradient, in the last group of heads.

    With `dropout_p` the kernel runs both without dropout, as in validation, and with it.
    """
    group = values[0].shape[1] // values[1].shape[1]

    def compare() -> str | None:
        actual = attend(kernel, values, spans, backward)
        last = [
            x[:, -heads:].float() for x, heads in zip(values, (group, 1, 1, group), strict=True)
        ]
        expected = _reference(last, spans, backward)
        actual = [x[:, -like.shape[1] :] for x, like in zip(actual, expected, strict=True)]
        return find_difference(RESULTS, actual, expected)

    if (fault := fault_of(compare)) or not dropout_p:
        return fault
    fault = fault_of(lambda: _find_dropout_fault(kernel, values, spans, dropout_p))
    return fault and f"with dropout {dropout_p:g}, {fault}"


def _find_dropout_fault(
    kernel: str, values: Sequence[Tensor], spans: Tensor, dropout_p: float
) -> str | None:
    """Read the kernel's dropout mask from one call, and compare with the reference under it.

    The output's gradient is 0 except at a few queries of the last head, the probes, which each
    get a 1 in a channel of their own. That channel of v's gradient is then the probe's weights
    after dropout, as the backward pass saw them. Every result must follow from that one mask.
    """
    q, k, v, grad = values
    rows, probes, probe_spans = _choose_probes(spans.cpu(), v.shape[3])
    rows, probes, probe_spans = (x.to(q.device) for x in (rows, probes, probe_spans))
    is_probe = probe_spans.diff() > 0
    one_hot = torch.eye(probes.shape[1], v.shape[3], dtype=grad.dtype, device=q.device) * is_probe
    grad = torch.zeros_like(grad)
    grad[rows, -1, probes] = one_hot
    with torch.random.fork_rng(devices=[q.device] if q.device.type == "cuda" else []):
        out, dq, dk, dv = attend(kernel, (q, k, v, grad), spans, True, dropout_p)
    actual = [out[rows, -1, probes] * is_probe, dq[rows, -1, probes], dk[:, -1], dv[:, -1]]
    kept = dv[:, -1, :, : probes.shape[1]].mT != 0  # [b, probes, keys]

    q, k, v = (
        x.detach().float().requires_grad_() for x in (q[rows, -1, probes], k[:, -1], v[:, -1])
    )
    with torch.enable_grad():
        weights = reference_softmax((q @ k.mT)[:, None], probe_spans, q.shape[2] ** -0.5)[:, 0]
        out = (weights * kept / (1 - dropout_p)) @ v
    expected = [out, *torch.autograd.grad(out, (q, k, v), one_hot.float())]
    fault = _find_mask_fault(kept, weights, dropout_p)
    return fault or find_difference(RESULTS, actual, expected)


def _choose_probes(spans: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw up to `count` queries of each row, and return their rows, positions and spans.

    Where a row has too few that see enough keys, the others come with empty spans.
    """
    is_wide = spans.diff() >= FEWEST_PROBED_KEYS
    draws = torch.rand(spans.shape[:2], generator=torch.Generator().manual_seed(0))
    probes = (draws + is_wide[..., 0]).topk(min(count, spans.shape[1])).indices
    rows = torch.arange(len(spans))[:, None]
    return rows, probes, (spans * is_wide)[rows, probes]


def _find_mask_fault(kept: Tensor, weights: Tensor, dropout_p: float) -> str | None:
    """Say whether the mask keeps a hidden key, or drops a share that chance does not explain."""
    if (kept & (weights == 0)).any():
        return "it attends to keys outside the spans"
    is_counted = weights > SMALLEST_WEIGHT
    count, dropped = int(is_counted.sum()), int((is_counted & ~kept).sum())
    deviation = (count * dropout_p * (1 - dropout_p)) ** 0.5
    if abs(dropped - count * dropout_p) > 6 * deviation + 6:  # by chance, under once in 10^8
        return f"it drops {dropped / count:.2g} of the attention weights"
    return None


def fault_of(check: Callable[[], str | None]) -> str | None:
    """Return the fault that `check` finds, or else the error that it raises."""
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
    """Return the output, then the gradients of q, k and v. `values` is q, k, v and the gradient."""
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
    """Build hard spans: prefixes, packed documents and blocks. Short ones expose a wrong key."""
    tokens = torch.ones(1, LENGTH + 1, dtype=torch.int64)
    tokens[0, [40, 43, 340]] = 0
    packed = build_batch(tokens, [[2, 2, 151, 5]], block_size=2, eod_id=0)
    prefix = build_batch(tokens, [[1, 1, 135, 3]], eod_id=0)
    return torch.cat([prefix.spans, packed.spans])
