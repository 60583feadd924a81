"""This module sums along rows and columns of whole tensors, of which a rank holds only shards.

Each rank of a pipeline stage keeps one flat vector, with a slot for every row and every column of
the stage's tensors. Ranks add their part into the slots, and an all-reduce completes the sums.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

from megatron_ext.checkpoint.shards import MasterShard, local_tensor


class WholeTensor(NamedTuple):
    """This is one layer's matrix or vector as a single process has it, without padding."""

    key: str
    layer: tuple[int, ...]  # its index among the `layers` that a checkpoint stacks under `key`
    layers: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, shard: ShardedTensor) -> WholeTensor:
        lead, shape = shard.prepend_axis_num, tuple(shard.global_shape)
        return cls(shard.key, tuple(shard.global_offset[:lead]), shape[:lead], shape[lead:])


class Rectangle(NamedTuple):
    """A rectangle is a shard of a whole tensor that this rank steps. A vector is one column."""

    master: Tensor
    window: slice  # in the flattened master
    shape: tuple[int, ...]
    rows: slice  # of the slots
    columns: slice | None  # None for a vector
    is_counted: bool  # False in all but one of the copies that ranks hold of it

    def view(self, values: Any) -> Tensor:
        """Return this rectangle of `values`, which are laid out as the master is."""
        return local_tensor(values).detach().view(-1)[self.window].view(self.shape)


class StageSlots:
    """This class gives a slot to each row and column of the tensors of this pipeline stage.

    Building it is collective. Tensors that several stages hold, such as tied embeddings, come first
    and are known to all stages.
    """

    def __init__(self, masters: Sequence[MasterShard], device: torch.device) -> None:
        self._stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        held = {WholeTensor.of(shard) for each in masters for shard in each.cut(each.master)}
        of_stage = set(_count_holders(held, self._stage))
        tied = {each for each, n in _count_holders(of_stage, self._pipeline).items() if n > 1}
        self.tensors, self._tied = [*sorted(tied), *sorted(of_stage - tied)], len(tied)

        sizes = [size for each in self.tensors for size in (*each.shape, 0)[:2]]
        edges = list(itertools.accumulate(sizes, initial=0))
        slots = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self._rows = dict(zip(self.tensors, slots[::2], strict=True))
        self._columns = dict(zip(self.tensors, slots[1::2], strict=True))
        self._slots, self._tied_slots = edges[-1], edges[2 * self._tied]
        self._sizes = torch.tensor(sizes, device=device)
        counts = [(each.shape[0], math.prod(each.shape[1:])) for each in self.tensors]
        self.heights, self.widths = torch.tensor(counts, dtype=torch.float32, device=device).T
        self.is_matrix = self._sizes[1::2] > 0

    def rectangles(self, master: MasterShard) -> Iterator[Rectangle]:
        base = local_tensor(master.master).storage_offset()
        for shard in master.cut(master.master):
            whole, first = WholeTensor.of(shard), shard.data.storage_offset() - base
            corner = shard.global_offset[shard.prepend_axis_num :]
            axes = (self._rows[whole], self._columns[whole])
            rows, *columns = (
                slice(axis.start + offset, axis.start + offset + size)
                for axis, offset, size in zip(axes, corner, shard.local_shape, strict=False)
            )
            where = (slice(first, first + shard.data.numel()), tuple(shard.local_shape), rows)
            is_counted = is_main_replica(shard.replica_id)
            yield Rectangle(master.master, *where, columns[0] if columns else None, is_counted)

    def zeros(self) -> Tensor:
        """Return a zero for each slot."""
        return self.heights.new_zeros(self._slots)

    def spread(self, to_rows: Tensor, to_columns: Tensor | None = None) -> Tensor:
        """Spread a value for each tensor over its slots. Columns get 1 by default."""
        to_columns = torch.ones_like(to_rows) if to_columns is None else to_columns
        values = torch.stack([to_rows, to_columns], dim=1).flatten()
        return values.repeat_interleave(self._sizes, output_size=self._slots)

    def sum_rows(self, slots: Tensor) -> Tensor:
        """Sum the slots of each tensor's rows, which must not be negative.

        This is deterministic, which `index_add` is not on a GPU.
        """
        return torch.stack(torch._foreach_norm([slots[rows] for rows in self._rows.values()], 1))

    def all_reduce_slots(self, slots: Tensor) -> None:
        """Sum a value for each slot across ranks, in place."""
        self._all_reduce(slots, self._tied_slots)

    def all_reduce_by_tensor(self, values: Tensor) -> None:
        """Sum `values`, `[tensors, ...]`, across ranks, in place."""
        self._all_reduce(values, self._tied)

    def _all_reduce(self, values: Tensor, tied: int) -> None:
        if self._stage.size() > 1:
            dist.all_reduce(values, group=self._stage)
        if tied:
            # One stage counts a tied tensor and the others add zeros. Summing it on each would
            # round differently, and its copies would drift apart.
            dist.all_reduce(values[:tied], group=self._pipeline)

    def shards(self, slots: Tensor, prefix: str) -> Iterator[ShardedTensor]:
        """Yield views of `slots` for a checkpoint. Every rank loads them, and one saves each."""
        for number, whole in enumerate(self.tensors):
            replica = (self._pipeline.rank() if number < self._tied else 0, self._stage.rank())
            parts = {"_row": self._rows[whole], "_col": self._columns[whole]}
            for suffix, part in (parts if len(whole.shape) == 2 else {"": parts["_row"]}).items():
                values = slots[part]
                yield ShardedTensor(
                    f"{prefix}{suffix}.{whole.key}",
                    values,
                    values.dtype,
                    local_shape=(len(values),),
                    global_shape=(*whole.layers, len(values)),
                    global_offset=(*whole.layer, 0),
                    axis_fragmentations=None,
                    replica_id=replica,
                    prepend_axis_num=len(whole.layer),
                )


def _count_holders(tensors: set[WholeTensor], group: Any) -> Counter[WholeTensor]:
    gathered: list[Any] = [tensors] * group.size()
    if group.size() > 1:
        dist.all_gather_object(gathered, tensors, group=group)
    return Counter(itertools.chain(*gathered))
