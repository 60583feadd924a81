"""What Python code sees of a tensor on the simulated GPU: its device, and the ways off it.

These are the methods that never reach an operator, or that would stop short of one because torch's
C++ code finds the tensor in host memory.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.utils._python_dispatch import _disable_current_modes

from megatron_ext.simulation import hollow
from megatron_ext.simulation.gpu import SimulatedGpu

StorageBase: Any = torch._C.StorageBase
# These pass a tensor's device on to C++ code, so they must see where it really is.
INSIDERS = ("triton", "torch.distributed.tensor", "torch.distributed._functional_collectives")


def install(gpu: SimulatedGpu) -> None:
    def appears_on_gpu(tensor: Tensor) -> bool:
        asker = sys._getframe(2).f_globals.get("__name__", "")
        return not asker.startswith(INSIDERS) and gpu.holds(tensor)

    def device(tensor: Tensor) -> Any:
        return gpu.device if appears_on_gpu(tensor) else TensorBase.device.__get__(tensor)

    def to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        target: torch.device | None
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        options: Any = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout}
        if gpu.holds(tensor) and target is not None:
            if target.type == "cpu":
                return _ToHost.apply(tensor, gpu, options)
            target = None if target.type == "cuda" else target
        return TensorBase.to(tensor, device=target, copy=copy, **options)

    def numpy(tensor: Tensor, *, force: bool = False) -> Any:
        if appears_on_gpu(tensor) and not force:
            gpu.fail("numpy() cannot convert a tensor on the GPU")
        return TensorBase.numpy(tensor.cpu() if force else tensor, force=force)

    def type_name(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = TensorBase.type(tensor, *args, **kwargs)
        is_renamed = isinstance(result, str) and gpu.holds(tensor)
        return result.replace("torch.", "torch.cuda.") if is_renamed else result

    def pin_memory(tensor: Tensor, *_: Any) -> Tensor:
        if gpu.holds(tensor):
            gpu.fail("pin_memory() needs a tensor on the host")
        return tensor.clone()

    def new_tensor(tensor: Tensor, data: Any, **options: Any) -> Tensor:
        options.setdefault("dtype", tensor.dtype)
        options.setdefault("device", tensor.device)
        return torch.tensor(data, **options)

    def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage.resizable() or not gpu.memory.holds(storage):
            StorageBase.resize_(storage, size)
        if gpu.memory.holds(storage):
            gpu.memory.resize(storage, size)
            gpu.memory.note_peak()
        return storage

    def storage_bytes(storage: torch.UntypedStorage) -> int:
        """Return a storage's size. A hollow one is resized in the books alone."""
        is_hollow = not storage.resizable() and gpu.memory.holds(storage)
        return gpu.memory.size_of(storage) if is_hollow else int(StorageBase.nbytes(storage))

    replacements = {
        "device": property(device),
        "is_cuda": property(lambda x: appears_on_gpu(x)),
        "is_cpu": property(lambda x: not (x.is_meta or appears_on_gpu(x))),
        "to": to,
        "cpu": lambda x: to(x, "cpu"),
        "cuda": lambda x, device=None, **options: to(x, gpu.device, **options),
        "numpy": numpy,
        "tolist": lambda x: TensorBase.tolist(x.cpu()),
        "type": type_name,
        "pin_memory": pin_memory,
        "new_tensor": new_tensor,
        "record_stream": lambda x, stream: None,
    }
    for name, replacement in replacements.items():
        setattr(Tensor, name, replacement)
    for name, method in {"resize_": resize_storage, "nbytes": storage_bytes}.items():
        setattr(torch.UntypedStorage, name, method)
    build = torch.tensor  # which pins memory without an operator
    vars(torch)["tensor"] = lambda *args, pin_memory=False, **options: build(*args, **options)
    # As for fake tensors: with these, a request for `cuda` reaches an operator without the driver.
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._ensureCUDADeviceGuardSet()


class _ToHost(torch.autograd.Function):
    """Copy a tensor to the host, and its gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gpu: SimulatedGpu, options: dict[str, Any]) -> Tensor:
        ctx.origin = (gpu.device, tensor.dtype)
        gpu.count("aten._to_copy")
        if not options["non_blocking"]:
            gpu.wait()
        with _disable_current_modes():
            if hollow.is_hollow(tensor):
                return torch.zeros(tensor.shape, dtype=options["dtype"] or tensor.dtype)
            return TensorBase.to(tensor, copy=True, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.to(*ctx.origin), None, None
