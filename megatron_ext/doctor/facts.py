"""Record what a machine has as plain data, so that it can be judged without being at hand."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Apex = Literal["absent", "compiled", "Python only", "unrelated package"]


@dataclass
class DetectedGpu:
    name: str
    sm: int | None  # 70 for compute capability 7.0
    memory_gib: int | None


@dataclass
class KernelCheck:
    kernel: str
    device: str
    dtype: str
    obstacle: str | None = None  # why it was not tried
    fault: str | None = None


@dataclass
class Stack:
    """Holds what torch and the compiled kernels report about this machine."""

    torch: str | None = None
    cuda: str | None = None
    nccl: str | None = None
    torch_targets: list[str] = field(default_factory=list)
    gpus: list[DetectedGpu] = field(default_factory=list)
    instruction_sets: list[str] = field(default_factory=list)
    built: list[int] | None = None  # CUDA targets; None if the kernels did not load
    checks: list[KernelCheck] = field(default_factory=list)
    auto: dict[str, str | None] = field(default_factory=dict)
    stage: str = "torch"  # the last one begun: torch, devices, kernels, checks or done
    error: str | None = None  # what ended that stage


@dataclass
class NetworkLink:
    name: str
    kind: str
    state: str
    gbit_per_second: float | None
    rdma: bool = False


@dataclass
class Facts:
    versions: dict[str, str | None]
    stack: Stack
    cores: int = 1
    gpus: list[DetectedGpu] = field(default_factory=list)  # by nvidia-smi
    driver: str | None = None
    driver_error: str | None = None
    apex: Apex = "absent"
    slurm: str | None = None
    slurm_job: str | None = None
    links: list[NetworkLink] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
