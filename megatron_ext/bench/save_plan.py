"""Time how long rank 0 takes to merge and check the plans of a save, for simulated ranks."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import megatron_ext.models  # noqa: F401  (first, since it imports Megatron quietly)

# isort: split
import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from megatron_ext.bench import timing
from megatron_ext.checkpoint.shards import rectangles
from megatron_ext.checkpoint.tensors import LinearSavePlanner
from megatron_ext.util.errors import UsageError

TP, WIDTH = 2, 5120  # GPT-3 13B, which has 40 layers
STATES = ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
MATRICES = {  # rows, columns, and the axis that tensor parallelism splits
    "linear_qkv": (3 * WIDTH, WIDTH, 0),
    "linear_proj": (WIDTH, WIDTH, 1),
    "linear_fc1": (4 * WIDTH, WIDTH, 0),
    "linear_fc2": (WIDTH, 4 * WIDTH, 1),
}
# A bucket holds this many matrices. As in Megatron, buckets do not line up with layers.
BUCKET = 5
# This many values follow each matrix, which makes the cuts fall inside rows.
BIAS = WIDTH
FP32 = TensorProperties(torch.float32)


def run(ranks: Sequence[int] = (64, 640), layers: int = 40, rounds: int = 3) -> dict[str, Any]:
    """Time the planning for each number of ranks. The result is ready for JSON."""
    if min(rounds, layers) < 1:
        raise UsageError(f"--rounds and --num-layers must be at least 1, not {rounds} and {layers}")
    if any(count < TP or count % TP for count in ranks):
        raise UsageError(f"--ranks must be positive multiples of {TP}, the simulated TP")
    cpu, rows = torch.device("cpu"), []
    for count in ranks:
        plans = simulated_plans(count, layers)
        seconds = statistics.median(_processor_seconds(plans) for _ in range(rounds))
        shards = sum(len(plan.items) for plan in plans)
        row = {"ranks": count, "shards": shards, "seconds": seconds}
        rows.append(row | {"microseconds_per_shard": 1e6 * seconds / shards})
    return {"hardware": timing.hardware_name(cpu), "layers": layers, "tp": TP, "rows": rows}


def _processor_seconds(plans: list[SavePlan]) -> float:
    start = time.process_time()
    LinearSavePlanner().create_global_plan(plans)
    return time.process_time() - start


def simulated_plans(ranks: int, layers: int) -> list[SavePlan]:
    """Build each rank's save plan. Data-parallel ranks share each bucket of matrices evenly."""
    buckets = list(itertools.batched(itertools.product(range(layers), MATRICES), BUCKET))
    plans = []
    for rank in range(ranks):
        boxes = [box for bucket in buckets for box in _boxes(bucket, rank, ranks)]
        items = [
            _item(state + key, (layers, *MATRICES[key][:2]), corner, sizes)
            for state in STATES
            for key, corner, sizes in boxes
        ]
        plans.append(SavePlan(items))
    return plans


def _boxes(
    bucket: Sequence[tuple[int, str]], rank: int, ranks: int
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Yield the key, corner and sizes of each of a rank's shards of one flattened bucket."""
    (dp_rank, tp_rank), dp = divmod(rank, TP), ranks // TP
    total = sum(math.prod(MATRICES[key][:2]) // TP + BIAS for _, key in bucket)
    start, stop = total * dp_rank // dp, total * (dp_rank + 1) // dp
    for layer, key in bucket:
        *local, axis = MATRICES[key]
        local[axis] //= TP
        size = math.prod(local)
        for first, *sizes in rectangles(max(start, 0), min(stop, size), local[1]):
            corner = list(divmod(first, local[1]))
            corner[axis] += tp_rank * local[axis]
            yield key, [layer, *corner], [1, *sizes]
        start, stop = start - size - BIAS, stop - size - BIAS


def _item(key: str, shape: Sequence[int], corner: Sequence[int], sizes: Sequence[int]) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
    data = TensorWriteData(chunk, FP32, torch.Size(shape))
    return WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
