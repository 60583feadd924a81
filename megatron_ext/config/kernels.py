"""What is known of each attention kernel without torch, and the rule by which `auto` picks one.

The kernels themselves are in `megatron_ext.ops`. One that is added there brings these facts along,
and needs no entry here.
"""

from __future__ import annotations

from dataclasses import dataclass

from megatron_ext.util.registry import find_member

# From this many queries on, `auto` takes `tiled` before `softmax`. See docs/performance.md.
LONG = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class KernelFacts:
    """What a kernel supports, and what it keeps for the backward pass."""

    name: str
    keeps_scores: bool = False  # `[s, s]` of them. Only such a kernel can add a bias to them
    keeps_fp32_scores: bool = False  # both before and after the mask
    repeats_keys: bool = True  # it needs a copy of the keys and values for each query head
    reads_streams: bool = False  # it takes rows of different lengths without padding them
    compiles_for_each_length: bool = False
    needs_ampere: bool = False  # on a GPU
    has_dropout: bool = True


BUILT_IN_KERNELS = {
    facts.name: facts
    for facts in (
        KernelFacts("triton", repeats_keys=False, reads_streams=True, needs_ampere=True),
        KernelFacts("softmax", keeps_scores=True),
        KernelFacts("tiled", repeats_keys=False, has_dropout=False),
        KernelFacts("flex", compiles_for_each_length=True, needs_ampere=True, has_dropout=False),
        KernelFacts("reference", keeps_scores=True, keeps_fp32_scores=True),
    )
}


def find_kernel(name: str) -> KernelFacts:
    """Return a kernel's facts. Only one that is not built in makes this import torch."""
    seam = "megatron_ext.ops.kernels:kernel_facts"
    return find_member("attention kernel", name, BUILT_IN_KERNELS, seam)


def preferred_kernels(device_type: str, is_16_bit: bool, queries: int) -> list[str]:
    """List the kernels in the order in which `auto` tries them, where nothing is timed."""
    order = ["tiled", "softmax"] if queries >= LONG.get(device_type, 0) else ["softmax", "tiled"]
    return ["triton", *order] if device_type == "cuda" and is_16_bit else order
