"""Runs each operator on the CPU, under CUDA's rules about devices, and counts it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.simulation import hollow, nccl
from megatron_ext.simulation.gpu import SimulatedGpu
from megatron_ext.simulation.kernels import STAND_INS, workspace_bytes

aten = torch.ops.aten
COMPOSITE = DispatchKey.CompositeImplicitAutograd
COPIES = (aten.copy_, aten._foreach_copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Most operators read a scalar on the host as a number. These need it on the device.
WITHOUT_HOST_SCALARS = (aten.cat, aten.stack, aten._amp_foreach_non_finite_check_and_unscale_)
# The host needs a value from these, or the size of their result.
WAITING = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)


class Operators(TorchDispatchMode):
    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gpu, kwargs = self._gpu, kwargs or {}
        if torch._guards.active_fake_mode():  # DTensor finds the shapes of its results this way
            return op(*args, **kwargs)
        if set(types) - {Tensor, torch.nn.Parameter}:  # a wrapper, which calls again unwrapped
            return NotImplemented
        tensors = _tensors_in(args, kwargs)
        on_gpu = [x for x in tensors if gpu.holds(x)]
        on_host = [x for x in tensors if not gpu.holds(x)]
        if op.namespace == "c10d":
            nccl.check_collective(gpu, op, args, on_host)
            return nccl.run_collective(gpu, op, args, kwargs)

        result_is_on_gpu = _is_for_gpu(kwargs, bool(on_gpu))
        if not on_gpu and not result_is_on_gpu:
            return op(*args, **_on_the_cpu(kwargs))
        if op.has_kernel_for_dispatch_key(COMPOSITE):  # whole only inside our own operators
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if not op.is_view and op is not aten._unsafe_view.default:
            gpu.count(str(op.overloadpacket))
        if op.namespace == "megatron_ext":  # its body has GPU branches and launches of its own
            with self:
                return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)

        if on_gpu and on_host:
            self._check_devices(op, args, on_host)
        crosses = bool(on_host) if result_is_on_gpu else bool(on_gpu)
        if _waits(op, args, kwargs, crosses):
            gpu.wait()
        compute, options = STAND_INS.get(op, op), _on_the_cpu(kwargs)
        is_captured = gpu.capturing and not hollow.is_free(op)
        generator = self._generator_of(op, kwargs.get("generator"))
        with gpu.uncounted(), _drawing_from(None if is_captured else generator):
            if is_captured:
                result = hollow.without_running(op, args, options, gpu.is_hollow)
            elif gpu.is_hollow:
                result = hollow.run(op, compute, args, options, result_is_on_gpu)
            else:
                result = compute(*args, **options)
        if result_is_on_gpu:
            for tensor in _tensors_in(result):
                if not any(tensor is each for each in on_host):  # as the target of a copy is
                    gpu.adopt(tensor)
        if is_captured and "empty" not in op.__name__:
            outputs = [] if op._schema.is_mutable else _tensors_in(result)
            gpu.capturing.record(partial(_run_into, compute, generator), (outputs, args, options))
        if op is aten._efficient_attention_backward.default:
            gpu.memory.note_peak(workspace_bytes(*args))
        return result

    def _check_devices(self, op: Any, args: Any, on_host: list[Tensor]) -> None:
        """Refuse host tensors beside the GPU's, except where CUDA takes them."""
        gpu, name = self._gpu, op.overloadpacket
        if name in COPIES:
            return
        if name in INDEXING and gpu.holds(args[0]):
            on_host = [x for x in on_host if not any(x is index for index in args[1])]
        if name is aten._efficient_attention_backward:  # its random seed lies on the host
            on_host = [x for x in on_host if x.dim()]
        writes_to_host = op._schema.is_mutable and not all(map(gpu.holds, _tensors_in(args[0])))
        if writes_to_host or name in WITHOUT_HOST_SCALARS or any(x.dim() for x in on_host):
            gpu.fail(f"{op} got tensors on two devices, {gpu.device} and cpu")

    def _generator_of(self, op: Any, given: Any) -> torch.Generator | None:
        """Return the GPU's default generator, if the operator draws from that."""
        gpu = self._gpu
        if given is not None and given._cdata not in gpu.generators:
            gpu.fail(f"{op} got the host's random generator for a tensor on the GPU")
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return None
        if gpu.capturing:
            gpu.capturing.require_registered(given or gpu.generator)
        return None if given else gpu.generator


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Let an operator draw from this generator, and leave the host's as it is."""
    if generator is None:
        yield
        return
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    yield
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(host_state)


def _run_into(compute: Any, generator: Any, outputs: list[Tensor], args: Any, kwargs: Any) -> None:
    """Replay an operator, and put its results where the capture has placed them."""
    with _drawing_from(generator):
        results = _tensors_in(compute(*args, **kwargs))
    for output, result in zip(outputs, results, strict=False):
        output.copy_(result)


def _tensors_in(*values: Any) -> list[Tensor]:
    """List the tensors among an operator's arguments or results, faster than pytree does."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += _tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def _is_for_gpu(kwargs: dict[str, Any], has_input_on_gpu: bool) -> bool:
    """Tell whether an operator makes its result on the GPU.

    torch's C++ code copies `device` from a tensor, where it reads `cpu`. That word therefore counts
    only if Python wrote it, whose factories alone also pass `pin_memory`. The zeros that autograd
    makes in a backward pass belong to the GPU.
    """
    device = kwargs.get("device")
    if device is None:
        return has_input_on_gpu
    if device.type != "cpu" or "pin_memory" in kwargs:
        return bool(device.type == "cuda")
    return has_input_on_gpu or torch._C._current_graph_task_id() >= 0


def _on_the_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return an operator's options for ordinary host memory."""
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
        kwargs["device"] = torch.device("cpu")
    return kwargs


def _waits(op: Any, args: Any, kwargs: dict[str, Any], crosses: bool) -> bool:
    """Tell whether the host would wait for the device. `crosses`: an input is on the other side."""
    name = op.overloadpacket
    if name is aten._to_copy:
        return crosses and not kwargs.get("non_blocking")
    if name in COPIES:
        return crosses and not any(args[2:])  # the third argument is `non_blocking`
    if name in INDEXING:
        return crosses or any(index.dtype == torch.bool for index in _tensors_in(args[1]))
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return name in WAITING
