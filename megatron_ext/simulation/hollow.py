"""Hollow tensors, which have a shape and a size in the GPU's books, but no memory and no values.

With them one rank of a job of any size runs on a small machine. To torch they are CPU tensors at
an address that cannot be read, so views and autograd work as usual. No kernel may touch them:
torch's shape functions give an operator's results, and whatever is read from one is zero.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

aten = torch.ops.aten
LARGEST_SOLID = 128  # bytes. Flags and counters steer Megatron's loop, so they keep their values.
FIRST_ADDRESS = 2**60  # beyond what any processor maps, so a read crashes and corrupts nothing
PAGE = 4096
_next_address = FIRST_ADDRESS


class TensorLayout(NamedTuple):
    """All that a shape function needs of a tensor."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> TensorLayout:
        return cls(tuple(x.shape), x.stride(), x.dtype)

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device="meta")

    @property
    def nbytes(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.size, self.stride, strict=True))
        return 0 if 0 in self.size else (last + 1) * self.dtype.itemsize


def is_hollow(x: Tensor) -> bool:
    return not x.is_meta and x.untyped_storage().data_ptr() >= FIRST_ADDRESS


def allocate(layout: TensorLayout, is_on_gpu: bool = True) -> Tensor:
    """Return a hollow tensor, or zeros if it is small or on the host."""
    global _next_address
    storage: Any
    if layout.nbytes <= LARGEST_SOLID or not is_on_gpu:
        storage = torch.zeros(layout.nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    else:
        where = (_next_address, torch.device("cpu"), layout.nbytes)
        storage = torch._C._construct_storage_from_data_pointer(*where)
        _next_address += layout.nbytes + -layout.nbytes % PAGE
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    return tensor.set_(storage, 0, layout.size, layout.stride)


def run(op: Any, compute: Any, args: Any, kwargs: dict[str, Any], is_on_gpu: bool) -> Any:
    """Run an operator of the GPU. It is computed only if all of its tensors have values."""
    if is_free(op):
        return op(*args, **kwargs)
    leaves, structure = tree_flatten((args, kwargs))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    is_solid = not any(map(is_hollow, tensors))
    if op.overloadpacket is aten.copy_ and not is_solid and not is_hollow(args[0]):
        return args[0].zero_()
    if op._schema.is_mutable:
        return compute(*args, **kwargs) if is_solid else _written(op, args, kwargs)
    if op.overloadpacket in VALUES:
        return compute(*args, **kwargs) if is_solid else VALUES[op.overloadpacket](*args)
    if op is aten.index.Tensor and any(x.dtype == torch.bool for x in tensors[1:]):
        return compute(*args, **kwargs) if is_solid else args[0].new_zeros(0)
    described = tuple(_described(x) for x in leaves)
    results, result_structure = _result_layouts(op, structure, described)
    if is_solid and all(x.nbytes <= LARGEST_SOLID for x in results if isinstance(x, TensorLayout)):
        return compute(*args, **kwargs)
    made = [allocate(x, is_on_gpu) if isinstance(x, TensorLayout) else x for x in results]
    return tree_unflatten(made, result_structure)


def without_running(op: Any, args: Any, kwargs: dict[str, Any], is_hollow_gpu: bool) -> Any:
    """Return an operator's results with no values in them, as during the capture of a graph."""
    if op._schema.is_mutable:
        return _written(op, args, kwargs)
    leaves, structure = tree_flatten((args, kwargs))
    results, result_structure = _result_layouts(op, structure, tuple(map(_described, leaves)))
    made = [allocate(x, is_hollow_gpu) if isinstance(x, TensorLayout) else x for x in results]
    return tree_unflatten(made, result_structure)


def is_free(op: Any) -> bool:
    """Tell whether an operator launches no kernel."""
    return op.is_view or op is aten._unsafe_view.default or op.overloadpacket is aten.set_


# The operators whose result depends on values, each with its answer for zeros.
VALUES: dict[Any, Any] = {
    aten._local_scalar_dense: lambda x: torch.zeros((), dtype=x.dtype).item(),
    aten.equal: lambda x, y: True,
    aten.is_set_to: aten.is_set_to,
    aten.nonzero: lambda x: torch.zeros(0, x.dim(), dtype=torch.long),
}


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what an operator that works in place returns, and leave its tensors as they are."""
    if op.overloadpacket is aten.resize_:
        return op(*args, **kwargs)
    names = [each.name for each in op._schema.arguments if each.is_out]
    outputs = [kwargs[name] for name in names] or [args[0]]
    count = len(op._schema.returns)
    return tuple(outputs) if count > 1 else outputs[0] if count else None


def _described(x: Any) -> Any:
    """Turn an argument into a key of the cache. Its type is kept, since `1 == 1.0 == True`."""
    if isinstance(x, torch.Generator):
        return (type(None), None)
    if isinstance(x, torch.device):
        return (torch.device, torch.device("meta"))
    return (Tensor, TensorLayout.of(x)) if isinstance(x, Tensor) else (type(x), x)


@functools.lru_cache(maxsize=2**14)
def _result_layouts(op: Any, structure: Any, described: tuple[Any, ...]) -> tuple[list[Any], Any]:
    """Ask torch's shape function. The layers of a model repeat the same few questions."""
    leaves = [value.on_meta() if kind is Tensor else value for kind, value in described]
    args, kwargs = tree_unflatten(leaves, structure)
    if op is aten._efficient_attention_backward.default:  # its shape function has other arguments
        result: Any = (*(x.new_empty(x.shape) for x in args[1:4]), None)
    else:
        result = op(*args, **kwargs)
    results, result_structure = tree_flatten(result)
    return [TensorLayout.of(x) if isinstance(x, Tensor) else x for x in results], result_structure
