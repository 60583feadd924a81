"""Run Megatron's modules on the CPU where there is no GPU.

Stock Megatron allocates on `"cuda"` and calls `torch.cuda` in some 300 places. This gives its
modules, and only those, a stand-in for the name `torch` in which CUDA means the CPU. Everyone
else's `torch.cuda` stays truthful. Delete this when Megatron takes a device.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from . import patch

FACTORIES = ("tensor", "as_tensor", "empty", "empty_like", "zeros", "zeros_like", "ones", "full",
             "arange", "rand", "randn", "randint")  # fmt: skip


def apply() -> None:
    """Give the stand-in to the Megatron modules that are loaded so far.

    Call this again after importing more of Megatron.
    """
    if torch.cuda.is_available():
        return
    _share_the_cpu_generator()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _torch_on_cpu()


@patch
def _share_the_cpu_generator() -> None:
    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


class _Event:
    """Stands in for a CUDA event. CPU work is done when its call returns, so nothing waits."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, *_: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, *_: Any) -> None: ...

    synchronize = wait


class _Stream:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    def record_event(self, *_: Any) -> _Event:
        return _Event()

    wait_stream = wait_event = synchronize = __init__


def _on_cpu(device: Any) -> Any:
    is_cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return torch.device("cpu") if is_cuda else device


class _DeviceType(type):
    def __call__(cls, device: Any, *index: Any) -> torch.device:
        device = _on_cpu(device)
        return device if isinstance(device, torch.device) else torch.device(device, *index)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.device)


def _allocating_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def allocate(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        if device is not None:
            kwargs["device"] = _on_cpu(device)
        return factory(*args, **kwargs)

    return allocate


def _stand_in(real: types.ModuleType, **replaced: Any) -> types.ModuleType:
    module = types.ModuleType(real.__name__)
    vars(module).update(replaced, __getattr__=lambda name: getattr(real, name))
    return module


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


@functools.cache
def _torch_on_cpu() -> types.ModuleType:
    get_rng_state = lambda *_, **__: torch.get_rng_state()  # noqa: E731
    memory = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    cuda = _stand_in(
        torch.cuda,
        **dict.fromkeys(memory, _returning(0)),
        **dict.fromkeys(("synchronize", "empty_cache", "set_device"), _returning(None)),
        current_device=_returning(torch.device("cpu")),
        device_count=_returning(1),
        get_device_properties=_returning(types.SimpleNamespace(major=0, minor=0)),
        is_current_stream_capturing=_returning(False),
        Event=_Event,
        Stream=_Stream,
        current_stream=_returning(_Stream()),
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=get_rng_state,
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        random=_stand_in(torch.cuda.random, get_rng_state=get_rng_state),
    )
    factories = {name: _allocating_on_cpu(getattr(torch, name)) for name in FACTORIES}
    return _stand_in(torch, cuda=cuda, device=_DeviceType("device", (), {}), **factories)
