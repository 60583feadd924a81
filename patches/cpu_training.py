"""Run Megatron's training loop on the CPU where there is no GPU.

Beyond what `cpu_device` reaches, the stock loop insists on CUDA at start-up, builds CUDA device
meshes, calls `.cuda()` and compares `tensor.type()` with CUDA's type names. Tensor methods have no
per-module name to replace, so these act only when Megatron is the caller. Delete this when Megatron
takes a device.
"""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import torch
from torch.distributed import DeviceMesh

from . import cpu_device, patch, quiet_import


@patch
def apply() -> None:
    if torch.cuda.is_available():
        return
    quiet_import.apply_to_training()
    from megatron.core.distributed.fsdp import mcore_adapter_v1
    from megatron.training import initialize, training

    cpu_device.apply()
    training.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=True
    )
    mcore_adapter_v1.DeviceMesh = types.SimpleNamespace(from_group=_cpu_mesh)
    _for_megatron(torch.Tensor, "cuda", _stay)
    _for_megatron(torch.nn.Module, "cuda", _stay)
    _for_megatron(torch.Tensor, "record_stream", _stay)
    _for_megatron(torch.Tensor, "type", _cuda_type_name)


def _cpu_mesh(groups: Any, device_type: str, **kwargs: Any) -> DeviceMesh:
    return DeviceMesh.from_group(groups, "cpu", **kwargs)


def _stay(owner: Any, *_: Any, **__: Any) -> Any:
    return owner


def _cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _for_megatron(owner: type, name: str, replacement: Any) -> None:
    """Replace a method for callers inside Megatron, and leave it as it is for all others."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (replacement if caller.startswith("megatron.") else original)(*args, **kwargs)

    setattr(owner, name, method)
