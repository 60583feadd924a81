"""Answers the calls to `torch.cuda`: the GPU's properties, memory, random state and streams."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from megatron_ext.simulation.gpu import SimulatedGpu

CONTEXT_BYTES = 2**29  # roughly what CUDA takes for itself
GPUS_A_NODE = 8


def install(gpu: SimulatedGpu) -> None:
    from megatron.core.tensor_parallel import random

    answers = _device(gpu) | _memory(gpu) | _random_state(gpu) | _streams(gpu)
    vars(torch.cuda).update(answers)
    vars(torch.cuda.random).update(_random_state(gpu))
    vars(torch.cuda.nvtx).update(range_push=_always(None), range_pop=_always(None))
    vars(torch.accelerator).update(
        current_device_index=answers["current_device"],
        set_device_index=answers["set_device"],
        current_stream=answers["current_stream"],
    )
    vars(torch)["Generator"] = _generator_class(gpu)
    random._set_cuda_rng_state = answers["set_rng_state"]


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _total_bytes(gpu: SimulatedGpu) -> int:
    return int(gpu.model.gib * 2**30)


def _device(gpu: SimulatedGpu) -> dict[str, Any]:
    major, minor = gpu.model.capability
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.model.multiprocessors,
        total_memory=_total_bytes(gpu),
        uuid=gpu.uuid,
    )
    return {
        "is_available": _always(True),
        "_lazy_init": _always(None),
        "device_count": _always(GPUS_A_NODE),
        "current_device": _always(gpu.device.index),
        "set_device": _always(None),
        "device": contextlib.nullcontext,
        "device_of": contextlib.nullcontext,
        "get_device_properties": _always(properties),
        "get_device_capability": _always(gpu.model.capability),
        "get_device_name": _always(gpu.name),
        "is_bf16_supported": _always(major >= 8),
    }


def _memory(gpu: SimulatedGpu) -> dict[str, Any]:
    """There is no caching allocator, so the memory reserved is the memory allocated."""

    def free_and_total(*_: Any) -> tuple[int, int]:
        return _total_bytes(gpu) - CONTEXT_BYTES - gpu.memory.allocated_bytes, _total_bytes(gpu)

    return {
        "mem_get_info": free_and_total,
        "memory_allocated": lambda *_: gpu.memory.allocated_bytes,
        "memory_reserved": lambda *_: gpu.memory.allocated_bytes,
        "max_memory_allocated": lambda *_: gpu.memory.peak_bytes,
        "max_memory_reserved": lambda *_: gpu.memory.peak_bytes,
        "reset_peak_memory_stats": lambda *_: gpu.memory.reset_peak(),
        "memory_stats": _always({}),
        "empty_cache": _always(None),
    }


def _random_state(gpu: SimulatedGpu) -> dict[str, Any]:
    def on_the_host(method: str) -> Callable[..., Any]:
        def call(*arguments: Any, **_: Any) -> Any:
            if gpu.capturing:
                gpu.fail(f"the random generator's {method} was called during a capture")
            return getattr(gpu.generator, method)(*arguments[: method != "get_state"])

        return call

    default = SimpleNamespace(
        graphsafe_get_state=lambda: gpu.generator,
        graphsafe_set_state=partial(setattr, gpu, "generator"),
    )
    return {
        "manual_seed": on_the_host("manual_seed"),
        "manual_seed_all": on_the_host("manual_seed"),
        "get_rng_state": on_the_host("get_state"),
        "set_rng_state": on_the_host("set_state"),
        "default_generators": [default] * GPUS_A_NODE,
    }


def _generator_class(gpu: SimulatedGpu) -> type:
    """Return a `torch.Generator` that takes `cuda`, where it draws the numbers that a CPU would."""

    class ForEitherDevice(type):
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            if torch.device(device).type != "cuda":
                return torch._C.Generator(device)
            generator: Any = torch._C.Generator()
            gpu.generators[generator._cdata] = generator
            return generator

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, torch._C.Generator)

    return ForEitherDevice("Generator", (), {})


def _streams(gpu: SimulatedGpu) -> dict[str, Any]:
    """Work is done when its call returns, so streams and events only count the host's waits."""

    class Event:
        def __init__(self, *_: Any, **__: Any) -> None:
            self.record()

        def record(self, *_: Any) -> None:
            self.time = time.perf_counter()

        def elapsed_time(self, end: Event) -> float:
            return 1000 * (end.time - self.time)

        wait, query, synchronize = _always(None), _always(True), gpu.wait

    class Stream:
        cuda_stream = 0
        __init__ = wait_stream = wait_event = _always(None)
        record_event, synchronize = Event, gpu.wait
        is_capturing, query = _always(False), _always(True)

    streams = [Stream()]  # the default one, and last the current one
    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda *_, **__: streams[-1],
        "default_stream": _always(streams[0]),
        "set_stream": streams.append,
        "stream": contextlib.nullcontext,
        "synchronize": gpu.wait,
    }
