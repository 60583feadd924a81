"""Ending a job with one message when any of its ranks runs out of memory.

The others may be waiting in a collective, so the news goes through the rendezvous store.
"""

from __future__ import annotations

import contextlib
import re
import socket
import sys
import time

import torch
import torch.distributed as dist

from megatron_ext.util.errors import tell_torchrun

# CUDA, cuBLAS, NCCL and the CPU allocator each raise a plain RuntimeError.
ALLOCATION_FAILURES = (
    "out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA calloc|can't allocate memory|bad_alloc"
)
WAYS_OUT = """The ways out, cheapest first:
  a smaller --micro-batch-size
  --recompute-granularity full
  --bf16 or --fp16
  --no-accumulate-allreduce-grads-in-fp32, if an fp16 run sums in fp32
  --sharding full
  more GPUs, with --tensor-model-parallel-size and --sequence-parallel, or with
  --pipeline-model-parallel-size, or for long rows with --context-parallel-size
`sagpt plan search` finds a layout that fits. Checkpoints resume in any layout."""
REPORTS, INFORMED = "out of memory", "informed"  # counters in the store
MAX_WAIT_SECONDS = 15


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and re.search(ALLOCATION_FAILURES, str(error)):
        return True
    return is_out_of_memory(error.__cause__ or error.__context__)


def report(error: Exception, store: dist.Store, rank: int) -> None:
    """Print the ways out, unless another rank has done so."""
    cause = ". ".join(str(error).partition("\n")[0].split(". ")[:3]) or type(error).__name__
    message = f"rank {rank} on {socket.gethostname()} ran out of memory ({cause}). {WAYS_OUT}"
    tell_torchrun(message)
    with contextlib.suppress(dist.DistError):
        if store.add(REPORTS, 1) > 1:
            return
    print(f"error: {message}", file=sys.stderr, flush=True)


def was_reported(store: dist.Store) -> bool:
    return store.add(REPORTS, 0) > 0


def wait_for_all(store: dist.Store, size: int) -> None:
    """Stay until every rank knows, since a rank that leaves earlier makes its partners crash."""
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    with contextlib.suppress(dist.DistError):  # the store's host has left, so all knew
        store.add(INFORMED, 1)
        while store.add(INFORMED, 0) < size and time.monotonic() < deadline:
            time.sleep(0.05)
    if size > 1:
        time.sleep(0.5)  # for the others to read the full count
