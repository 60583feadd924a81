"""Puts gloo in NCCL's place, under NCCL's rules, and records when each communicator would start."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from megatron_ext.simulation.gpu import SimulatedGpu, calling_line
from megatron_ext.simulation.hollow import is_hollow

EXCHANGES = (torch.ops.c10d.send, torch.ops.c10d.recv_)
# How often each kind of collective sends the other ranks' shares of its whole tensor.
RING_PASSES = {
    "all-reduce": 2,
    "all-gather": 1,
    "reduce-scatter": 1,
    "all-to-all": 1,
    "broadcast": 1,
}


def install(gpu: SimulatedGpu) -> None:
    if gpu.is_hollow:  # this registers torch's backend for one rank without its peers
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    make_group, exchange = c10d._new_process_group_helper, dist.batch_isend_irecv
    device_for_objects, make_mesh = c10d._get_object_coll_device, dist.DeviceMesh.from_group

    def make_stand_in_group(
        size: int, rank: int, ranks: Any, backend: str, *args: Any, **options: Any
    ) -> Any:
        options |= {"backend_options": None, "device_id": None}
        stand_in = "fake" if gpu.is_hollow else "gloo"
        group, store = make_group(size, rank, ranks, dist.Backend(stand_in), *args, **options)
        if isinstance(group, dist.ProcessGroup) and store is not None:  # this rank is in it
            c10d._world.pg_map[group] = (backend, store)  # what `get_backend` and new groups read
            if backend == "nccl":
                gpu.nccl_groups.add(group.group_name)
        return group, store

    def exchange_in_a_batch(operations: list[dist.P2POp]) -> Any:
        gpu.is_batching_exchanges = True
        try:
            return exchange(operations)
        finally:
            gpu.is_batching_exchanges = False

    def object_device(group: Any = None) -> str:
        return "cuda" if dist.get_backend(group) == "nccl" else device_for_objects(group)

    def make_host_mesh(groups: Any, device_type: str, *args: Any, **options: Any) -> Any:
        return make_mesh(groups, "cpu", *args, **options)  # DTensor sees where tensors really are

    vars(c10d).update(
        _new_process_group_helper=make_stand_in_group, _get_object_coll_device=object_device
    )
    vars(dist)["batch_isend_irecv"] = exchange_in_a_batch
    setattr(dist.DeviceMesh, "from_group", staticmethod(make_host_mesh))  # noqa: B010


def check_collective(gpu: SimulatedGpu, op: Any, args: Any, on_host: list[Tensor]) -> None:
    """Refuse host tensors in an NCCL group, and note the first use of its communicator."""
    place = next(i for i, each in enumerate(args) if isinstance(each, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(args[place])
    if group.group_name not in gpu.nccl_groups:
        return
    if on_host and op.overloadpacket is not torch.ops.c10d.barrier:  # whose tensor is torch's own
        gpu.fail(f"{op} got a host tensor in an NCCL group")
    gpu.count(str(op.overloadpacket))
    name = f"{group.group_desc} {group.group_name} of {group.size()}"
    if op.overloadpacket in EXCHANGES and not gpu.is_batching_exchanges:
        name += f", with its rank {args[place + 1]}"  # a lone exchange has one for each pair
    if gpu.capturing and name not in gpu.communicators:
        gpu.fail("NCCL would create a communicator during a capture")
    gpu.communicators.setdefault(name, calling_line())
    _count_traffic(gpu, op, args, group, place)


def _count_traffic(gpu: SimulatedGpu, op: Any, args: Any, group: Any, place: int) -> None:
    """Add the bytes that this rank sends, as in a ring. `args[place]` is the group."""
    ranks, name = dist.get_process_group_ranks(group), op.__name__.replace("_", "")
    whole = max(sum(x.nbytes for x in tree_leaves(each)) for each in args[:place] or [[]])
    if op.overloadpacket is torch.ops.c10d.send:
        gpu.sent_bytes["send", (dist.get_rank(), ranks[args[place + 1]])] += whole
    for kind, passes in RING_PASSES.items():
        if kind.replace("-", "") in name and len(ranks) > 1:
            gpu.sent_bytes[kind, tuple(ranks)] += passes * whole * (len(ranks) - 1) // len(ranks)


def run_collective(gpu: SimulatedGpu, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a collective on gloo, and finish a reduce-scatter at once.

    gloo would copy its result from a buffer of its own in `wait`, which looks like a host's copy.
    """
    finished = torch._C._distributed_c10d.FakeWork().boxed()
    if gpu.capturing:
        gpu.capturing.record(partial(_run_to_the_end, op), (args, kwargs))
    if gpu.capturing or any(is_hollow(x) for x in tree_leaves(args) if isinstance(x, Tensor)):
        return (args[0], finished) if len(op._schema.returns) == 2 else finished
    result = op(*args, **kwargs)
    if "reduce_scatter" not in op.__name__:
        return result
    *outputs, work = result if isinstance(result, tuple) else (result,)
    dist.Work.unbox(work).wait()
    return (*outputs, finished) if outputs else finished


def _run_to_the_end(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    result = op(*args, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
