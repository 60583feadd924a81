"""What a rank knows of its device before the model is built."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.training.processes.communicators import create_communicator
from megatron_ext.training.processes.ranks import Ranks


class DeviceFacts(NamedTuple):
    """This rank's device. Only a GPU has the other fields."""

    device: torch.device
    name: str = ""
    capability: tuple[int, int] | None = None
    free_bytes: float = 0  # the fewest that any rank has to itself
    total_bytes: float = 0

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None


NO_GPU = DeviceFacts(torch.device("cpu"))


def describe_device(ranks: Ranks, device: torch.device) -> DeviceFacts:
    """Return this GPU's name and the least free memory of any rank. Collective."""
    if device.type != "cuda":
        return DeviceFacts(device)
    create_communicator(dist.group.WORLD, device)  # which loads NCCL's kernels, and takes memory
    gpu = torch.cuda.get_device_properties(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    found = ranks.gather((str(gpu.uuid), torch.cuda.mem_get_info(device)[0] + cached))
    sharers = Counter(uuid for uuid, _ in found)
    free_bytes = min(free / sharers[uuid] for uuid, free in found)
    return DeviceFacts(device, gpu.name, (gpu.major, gpu.minor), free_bytes, gpu.total_memory)
