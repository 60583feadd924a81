"""The attention kernels and fast paths that the trainer takes on each kind of device.

These repeat the rules of ops/kernels.py and training/tuning/fast_paths.py, which need torch.
"""

from __future__ import annotations

from megatron_ext.planner.hardware import Gpu

KERNELS = ("auto", "triton", "softmax", "tiled", "flex", "reference")
KEEP_SCORES = ("softmax", "reference")
NEED_A_COMPILER = ("triton", "flex")
TILED_FROM_ON_A_CPU, TILED_FROM_ON_A_GPU = 512, 4096
UNCOMPILED_PATHS = frozenset({"optimizer", "weight-gradients"})
ALL_PATHS = UNCOMPILED_PATHS | {"loss", "activation", "norm", "rotary"}
# The loss takes the vocabulary in chunks, and keeps their logits up to a limit.
LOSS_CHUNK_ON_A_CPU, LOSS_CHUNK_ON_A_GPU = 2048, 8192
KEPT_LOGITS_SHARE, KEPT_LOGITS_ON_A_CPU = 1 / 8, 2**32


def has_compiled_attention(gpu: Gpu) -> bool:
    """Tell whether Triton's matmuls get tensor cores, which like bf16 begins with the A100."""
    return gpu.has_bf16 and gpu.name != "CPU"


def choose_kernel(asked: str, gpu: Gpu, dtype: str, length: int) -> str:
    """Name the kernel that `asked` stands for. For `auto` that is the trainer's first choice."""
    if asked != "auto":
        return asked
    if has_compiled_attention(gpu) and dtype != "fp32":
        return "triton"
    shortest = TILED_FROM_ON_A_CPU if gpu.name == "CPU" else TILED_FROM_ON_A_GPU
    return "tiled" if length >= shortest else "softmax"


def default_fast_paths(gpu: Gpu) -> frozenset[str]:
    """Return the fast paths of `auto`: all of them on a GPU, a V100 too, and none on a CPU."""
    return frozenset() if gpu.name == "CPU" else ALL_PATHS
