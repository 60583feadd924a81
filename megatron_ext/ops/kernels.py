"""The attention kernels, what each supports, and the rule by which `auto` picks one."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatron_ext.config.kernels import BUILT_IN_KERNELS, LONG, KernelFacts
from megatron_ext.ops import flash, flex, native, unfused
from megatron_ext.ops.attention_op import fused_attention
from megatron_ext.ops.plan import plan_spans
from megatron_ext.util.errors import UsageError

_NO_SCORES = "it skips hidden tiles and keeps no scores"
_NO_BIAS = "only softmax and reference add a relative position bias"


@dataclass(frozen=True)
class Workload:
    """What the choice of a kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    dropout: bool = False
    queries: int = 1024
    backward: bool = True
    bias: bool = False  # on the scores
    any_length: bool = False  # the numbers of queries and keys differ between micro-batches


@dataclass(frozen=True)
class Kernel:
    run: Callable[..., torch.Tensor]  # takes q, k, v, the spans, the scale and dropout_p
    obstacle: Callable[[Workload], str | None]  # why it cannot serve a workload, if it cannot
    keeps_scores: bool = False  # `[s, s]` of them. Then it also takes a bias to add to them


def _softmax_obstacle(work: Workload) -> str | None:
    try:
        native.require_kernel(work.device)
    except native.KernelUnavailableError as error:
        return str(error)
    return "it has no float64" if work.dtype == torch.float64 else None


def _tiled_obstacle(work: Workload) -> str | None:
    if work.dropout or work.dtype == torch.float64:
        return "it has neither dropout nor float64"
    if work.device.type != "cuda":
        return _softmax_obstacle(work)
    if work.dtype == torch.bfloat16 and not _is_ampere(work.device):
        return "bf16 needs an A100 or newer"
    return None


def _flex_obstacle(work: Workload) -> str | None:
    if work.dropout or work.dtype == torch.float64:
        return "it has neither dropout nor float64"
    if work.any_length:
        return "it compiles for each length, and an encoder-decoder's differ in every micro-batch"
    if work.device.type != "cuda":
        return "it has no backward pass on a CPU" if work.backward else None
    if not 16 <= work.head_dim <= 256:
        return "it needs a head size from 16 to 256"
    return _tensor_core_obstacle(work.device)


def _triton_obstacle(work: Workload) -> str | None:
    if work.dtype == torch.float64 or work.head_dim > flash.WIDEST_HEAD:
        return f"it has neither float64 nor head sizes above {flash.WIDEST_HEAD}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        # It calls `int` on arrays of one element, which NumPy 2.4 refuses.
        is_old = importlib.metadata.version("triton").startswith("3.6.")
        if is_old and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
            return "the interpreter of Triton 3.6 needs a NumPy before 2.4"
        return "Triton's interpreter has no bf16" if work.dtype == torch.bfloat16 else None
    if work.device.type != "cuda":
        return "without a GPU it needs TRITON_INTERPRET=1"
    return _tensor_core_obstacle(work.device)


def compiler_obstacle(device: torch.device) -> str | None:
    """Say why Triton cannot build element-wise kernels for this GPU, if it cannot."""
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "it needs a V100 or newer"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if not (has_compiler and importlib.util.find_spec("triton")):
        return "it needs Triton and a C compiler"
    return None


def _tensor_core_obstacle(device: torch.device) -> str | None:
    """Say the same of kernels with matmuls, which get no tensor cores from Triton below sm_80."""
    return compiler_obstacle(device) if _is_ampere(device) else "it needs an A100 or newer"


def _is_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _on_a_plan(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Adapt a kernel made of torch's own operators, with a key head for each query head."""

    def run(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spans: torch.Tensor, *options: Any
    ) -> torch.Tensor:
        if k.shape[1] != q.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return attend(q, k, v, plan_spans(spans, q, k), *options)

    return run


KERNELS = {
    "triton": Kernel(functools.partial(fused_attention, "triton"), _triton_obstacle),
    "softmax": Kernel(_on_a_plan(unfused.softmax_attention), _softmax_obstacle, keeps_scores=True),
    "tiled": Kernel(functools.partial(fused_attention, "tiled"), _tiled_obstacle),
    "flex": Kernel(_on_a_plan(flex.flex_attention), _flex_obstacle),
    "reference": Kernel(_on_a_plan(unfused.reference_attention), lambda _: None, keeps_scores=True),
}
KERNEL_NAMES = ("auto", *KERNELS)


def kernel_facts() -> dict[str, KernelFacts]:
    return BUILT_IN_KERNELS


def check_kernel_name(name: str) -> None:
    if name not in KERNEL_NAMES:
        raise UsageError(
            f"unknown attention kernel {name!r}: choose from {', '.join(KERNEL_NAMES)}"
        )


@functools.lru_cache(maxsize=256)
def rank_kernels(name: str, work: Workload) -> list[tuple[str, str]]:
    """The kernels that `name` allows and that can serve, best first, each with its reason."""
    check_kernel_name(name)
    wanted = _preferences(work) if name == "auto" else {name: "chosen by name"}
    ranked, passed_over = [], []
    for kernel, reason in wanted.items():
        lacks_bias = work.bias and not KERNELS[kernel].keeps_scores
        if obstacle := _NO_BIAS if lacks_bias else KERNELS[kernel].obstacle(work):
            passed_over.append(f"the {kernel} attention kernel cannot run here: {obstacle}")
        else:
            ranked.append((kernel, "; ".join([reason, *passed_over])))
    if not ranked:
        raise UsageError("; ".join(passed_over))
    return ranked


def _preferences(work: Workload) -> dict[str, str]:
    """The order of `auto` where nothing is timed. It never takes the reference."""
    order = {"softmax": "the fused softmax is the fastest on short rows", "tiled": _NO_SCORES}
    if work.queries >= LONG.get(work.device.type, 0):
        order = {"tiled": _NO_SCORES, "softmax": "the fused softmax"}
    if work.device.type == "cuda" and work.dtype.itemsize == 2:
        return {"triton": "it skips hidden tiles in one launch"} | order
    return order
