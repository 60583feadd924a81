"""This module holds the attention kernels, and picks those that can serve a workload.

A new kernel is one file in this folder, `NAME_kernel.py`:

    def attend(q, k, v, plan, scale, dropout_p): ...

    KERNEL = make_kernel(KernelFacts(has_dropout=False), attend)
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatron_ext.config.kernels import (
    BUILT_IN_KERNELS,
    KernelFacts,
    find_kernel,
    import_kernel,
    kernel_names,
    preferred_kernels,
)
from megatron_ext.ops import flash, flex, native, unfused
from megatron_ext.ops.attention_op import fused_attention
from megatron_ext.ops.plan import plan_spans
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class Workload:
    """A workload holds all that the choice of a kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    dropout: bool = False
    queries: int = 1024
    backward: bool = True
    bias: bool = False  # on the scores
    any_length: bool = False  # the numbers of queries and keys differ between micro-batches


# Says why a kernel cannot serve a workload, or returns None if it can.
Obstacle = Callable[[Workload], str | None]


@dataclass(frozen=True)
class Kernel:
    """A kernel computes attention, and can say whether it serves a workload."""

    run: Callable[..., torch.Tensor]  # takes q, k, v, the spans, the scale and dropout_p
    obstacle: Obstacle
    facts: KernelFacts = KernelFacts()  # noqa: RUF009 (it is frozen)

    @property
    def keeps_scores(self) -> bool:
        """Tell whether it keeps `[s, s]` scores. If so, `run` also takes a bias to add to them."""
        return self.facts.keeps_scores


def make_kernel(
    facts: KernelFacts, attend: Callable[..., torch.Tensor], obstacle: Obstacle = lambda _: None
) -> Kernel:
    """Make a kernel of a differentiable function `attend(q, k, v, plan, scale, dropout_p)`.

    Tensors are `[b, heads, s, head_dim]`, and `plan` is the `SpanPlan` of the checked spans. A
    kernel that keeps its scores may get a bias as a seventh argument. Workloads that `facts` rule
    out are refused here, so `obstacle` needs to test only what they cannot express.
    """

    def run(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spans: torch.Tensor, *options: Any
    ) -> torch.Tensor:
        if facts.repeats_keys and k.shape[1] != q.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return attend(q, k, v, plan_spans(spans, q, k), *options)

    return _with_facts(facts, run, obstacle)


def _with_facts(facts: KernelFacts, run: Callable[..., torch.Tensor], obstacle: Obstacle) -> Kernel:
    return Kernel(run, lambda work: _declared_obstacle(facts, work) or obstacle(work), facts)


def _declared_obstacle(facts: KernelFacts, work: Workload) -> str | None:
    """Say which of a kernel's facts rules out a workload, if one does."""
    if work.bias and not facts.keeps_scores:
        able = (name for name, each in BUILT_IN_KERNELS.items() if each.keeps_scores)
        return f"only {' and '.join(able)} add a relative position bias"
    if work.dropout and not facts.has_dropout:
        return "it has no dropout"
    if work.dtype == torch.float64 and not facts.has_float64:
        return "it has no float64"
    if work.any_length and facts.compiles_for_each_length:
        return "it compiles for each length, and an encoder-decoder's differ in every micro-batch"
    if facts.needs_ampere and work.device.type == "cuda" and not _is_ampere(work.device):
        return "it needs an A100 or newer"
    return None


def _native_obstacle(work: Workload) -> str | None:
    try:
        native.require_kernel(work.device)
    except native.KernelUnavailableError as error:
        return str(error)
    return None


def _tiled_obstacle(work: Workload) -> str | None:
    if work.device.type != "cuda":
        return _native_obstacle(work)
    if work.dtype == torch.bfloat16 and not _is_ampere(work.device):
        return "bf16 needs an A100 or newer"
    return None


def _flex_obstacle(work: Workload) -> str | None:
    if work.device.type != "cuda":
        return "it has no backward pass on a CPU" if work.backward else None
    if not 16 <= work.head_dim <= 256:
        return "it needs a head size from 16 to 256"
    return compiler_obstacle(work.device)


def _triton_obstacle(work: Workload) -> str | None:
    if work.head_dim > flash.WIDEST_HEAD:
        return f"it has no head sizes above {flash.WIDEST_HEAD}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        # It calls `int` on arrays of one element, which NumPy 2.4 refuses.
        is_old = importlib.metadata.version("triton").startswith("3.6.")
        if is_old and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
            return "the interpreter of Triton 3.6 needs a NumPy before 2.4"
        return "Triton's interpreter has no bf16" if work.dtype == torch.bfloat16 else None
    if work.device.type != "cuda":
        return "without a GPU it needs TRITON_INTERPRET=1"
    return compiler_obstacle(work.device)


def compiler_obstacle(device: torch.device) -> str | None:
    """Say why Triton cannot build element-wise kernels for this GPU, if it cannot."""
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "it needs a V100 or newer"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if not (has_compiler and importlib.util.find_spec("triton")):
        return "it needs Triton and a C compiler"
    return None


def _is_ampere(device: torch.device) -> bool:
    """Tell whether a GPU is sm_80 or newer. On older ones Triton's matmuls get no tensor cores."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _fused_kernel(name: str, obstacle: Obstacle) -> Kernel:
    """Make a built-in kernel that runs inside the `megatron_ext::attention` operator."""
    return _with_facts(find_kernel(name), functools.partial(fused_attention, name), obstacle)


class KernelTable(MutableMapping[str, Kernel]):
    """This table maps names to kernels. It imports an added kernel's file at the first lookup."""

    def __init__(self, **built_in: Kernel) -> None:
        self._loaded = built_in

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._loaded and name in kernel_names():
            self._loaded[name] = import_kernel(name)
        return self._loaded[name]

    def __setitem__(self, name: str, kernel: Kernel) -> None:
        self._loaded[name] = kernel

    def __delitem__(self, name: str) -> None:
        del self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        added = (name for name in kernel_names() if name not in BUILT_IN_KERNELS)
        return iter(dict.fromkeys([*self._loaded, *added]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


KERNELS = KernelTable(
    triton=_fused_kernel("triton", _triton_obstacle),
    softmax=make_kernel(find_kernel("softmax"), unfused.softmax_attention, _native_obstacle),
    tiled=_fused_kernel("tiled", _tiled_obstacle),
    flex=make_kernel(find_kernel("flex"), flex.flex_attention, _flex_obstacle),
    reference=make_kernel(find_kernel("reference"), unfused.reference_attention),
)


def check_kernel_name(name: str) -> None:
    """Refuse a name that is neither a kernel's nor `auto`."""
    if name not in (known := ("auto", *KERNELS)):
        raise UsageError(f"unknown attention kernel {name!r}: choose from {', '.join(known)}")


@functools.lru_cache(maxsize=256)
def rank_kernels(name: str, work: Workload) -> list[tuple[str, str]]:
    """List the kernels that `name` allows and that can serve, best first, each with its reason."""
    check_kernel_name(name)
    wanted = _preferences(work) if name == "auto" else {name: "chosen by name"}
    ranked, passed_over = [], []
    for kernel, reason in wanted.items():
        if obstacle := KERNELS[kernel].obstacle(work):
            passed_over.append(f"the {kernel} attention kernel cannot run here: {obstacle}")
        else:
            ranked.append((kernel, "; ".join([reason, *passed_over])))
    if not ranked:
        raise UsageError("; ".join(passed_over))
    return ranked


def _preferences(work: Workload) -> dict[str, str]:
    """Map the kernels that `auto` tries, in its order, to the reason for taking each."""
    order = preferred_kernels(work.device.type, work.dtype.itemsize == 2, work.queries)
    reasons = {
        "triton": "it skips hidden tiles in one launch",
        "tiled": "it skips hidden tiles and keeps no scores",
        "softmax": "the fused softmax",
    }
    if order.index("softmax") < order.index("tiled"):
        reasons["softmax"] += " is the fastest on short rows"
    return {name: reasons[name] for name in order}
