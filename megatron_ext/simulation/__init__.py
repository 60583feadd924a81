"""A simulated GPU, on which a program takes its GPU branches on a machine that has none.

Tensors stay in host memory and the CPU computes them, but Python code is told that they are on
`cuda`, and CUDA's rules about devices are enforced. That is evidence of device logic and of memory.
It says nothing about speed, streams, real NCCL or compiled code.
"""

from __future__ import annotations

import torch

from megatron_ext.patches import gloo_threads, quiet_import
from megatron_ext.simulation import graphs, kernels, nccl, runtime, tensors
from megatron_ext.simulation.gpu import MODELS, SimulatedGpu
from megatron_ext.simulation.operators import Operators
from megatron_ext.util.errors import UsageError


def simulate(name: str, *, gib: float | None = None, is_hollow: bool = False) -> SimulatedGpu:
    """Give this process the GPU `name` for the rest of its life, and return that GPU's records.

    `gib` replaces its usual memory. On a hollow GPU tensors hold no values, and the other ranks
    do not exist.
    """
    if name not in MODELS:
        raise UsageError(f"there is no simulated {name}: choose from {', '.join(MODELS)}")
    if torch.cuda.is_available():
        raise UsageError("this process has a GPU already: hide it with CUDA_VISIBLE_DEVICES=''")
    gloo_threads.apply()
    quiet_import.apply_to_training()  # Megatron would start the driver if it saw a GPU on import
    gpu = SimulatedGpu(MODELS[name]._replace(gib=gib or MODELS[name].gib), is_hollow)
    for part in (runtime, tensors, nccl, kernels, graphs):
        part.install(gpu)
    Operators(gpu).__enter__()
    return gpu
