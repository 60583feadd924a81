"""Muon orthogonalizes the momentum of each of the layers' matrices. Adam takes all else.

The method is that of Jordan et al. (2024), with the update's size of Liu et al. (2025). A rank
holds only pieces of a matrix, so each matrix has an owner among the ranks of its pipeline stage.
The pieces travel to the owner in one all-to-all, and the result comes back in another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

from megatron_ext.checkpoint.shards import MasterShard, local_tensor, rectangles
from megatron_ext.config.optimizers import MUON_COEFFICIENTS, MUON_ROUND_VALUES, MuonFacts
from megatron_ext.optimizers.adam import Adam

# A normalized matrix of GPT-3's width has values near 4e-5, where fp16 loses digits. This factor
# lifts them, and its square still leaves room for the sums in a Gram matrix.
LIFT = 64.0
SCALES = {
    "spectral": lambda rows, columns: max(rows, columns) ** 0.5,
    "unit_rms_norm": lambda rows, columns: (rows / columns) ** 0.5,
    "shape_scaling": lambda rows, columns: max(1, rows / columns) ** 0.5,
}


class Matrix(NamedTuple):
    """A matrix that is orthogonalized by itself, such as the Q inside a fused QKV weight.

    Its rows lie in the stored tensor in runs, of which one begins every `period` rows.
    """

    key: str
    layer: tuple[int, ...]
    first_row: int
    run: int
    period: int
    shape: tuple[int, int]

    @property
    def work(self) -> int:
        short, long = sorted(self.shape)
        return short * short * (2 * long + short)

    def rows_before(self, stored_row: int) -> int:
        runs, rest = divmod(max(0, stored_row - self.first_row), self.period)
        return min(self.shape[0], runs * self.run + min(rest, self.run))


class Piece(NamedTuple):
    """A rectangle of a matrix that one rank holds."""

    matrix: Matrix
    rows: range
    columns: range
    is_sent: bool  # False in all but one of the copies that ranks hold of it
    master: int = 0  # the rest says where it lies among that rank's masters
    offset: int = 0
    runs: int = 1

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def in_master(self, values: Sequence[Tensor]) -> Tensor:
        """View the piece as `[runs, rows, columns]`, in tensors laid out like the masters."""
        width = len(self.columns)
        size = (self.runs, len(self.rows) // self.runs, width)
        flat = values[self.master].view(-1)[self.offset :]
        return flat.as_strided(size, (self.matrix.period * width, width, 1))

    def in_matrix(self, whole: Tensor) -> Tensor:
        return whole[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


class Round(NamedTuple):
    """One exchange, as this rank sees it. Both lists of pieces have an entry for each rank."""

    matrices: list[Matrix]
    owned: list[Matrix]
    held: list[list[Piece]]  # here, of that rank's matrices
    awaited: list[list[Piece]]  # there, of this rank's


class Muon(MuonFacts, Adam):
    name = MuonFacts.name
    process_groups = all_to_all_groups = ("TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP",)

    def replace(self, optimizer: Any) -> Any:
        """Take the matrices out of each of Adam's steps, and update them before it."""
        self._group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        self._shards = [each for each in self.masters if is_matrix(each.blocks[0])]
        self.masters = [each for each in self.masters if not is_matrix(each.blocks[0])]
        groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
        self._groups = [groups[each.master] for each in self._shards]
        self._momenta = [torch.zeros_like(local_tensor(each.master)) for each in self._shards]
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        flags, self._dtype = self.flags, torch.float32
        if flags["muon_fp32_matmul_prec"] != "high" and (flags["fp16"] or flags["bf16"]):
            self._dtype = torch.float16 if flags["fp16"] else torch.bfloat16
        own = [x for number, each in enumerate(self._shards) for x in _pieces(number, each, flags)]
        everyones = gather_pieces(own, self._group)
        self._rounds = _plan(everyones, self._group.rank(), flags["tensor_model_parallel_size"])
        self._shares = [self._share_of_each_matrix(each) for each in self._rounds]
        optimizer.register_step_pre_hook(self._before_adam)
        optimizer.register_step_post_hook(self._after_adam)
        return optimizer

    def state(self) -> Iterator[ShardedTensor]:
        yield from super().state()
        for shard, momentum in zip(self._shards, self._momenta, strict=True):
            yield from shard.cut(momentum, prefix="optimizer.state.momentum_buffer.")

    def _share_of_each_matrix(self, exchange: Round) -> Tensor:
        """Return `[matrices, sent pieces]`, which is 1 where a piece belongs to a matrix."""
        sent = [piece.matrix for piece in itertools.chain(*_sent(exchange.held))]
        belongs = [[each == matrix for each in sent] for matrix in exchange.matrices]
        return torch.tensor(belongs, dtype=torch.float32, device=self._device)

    @torch.no_grad()
    def _before_adam(self, *_: Any) -> None:
        self._hidden = [each.master.grad for each in self._shards]
        weights = [local_tensor(each.master).detach() for each in self._shards]
        gradients: Any = [local_tensor(each) for each in self._hidden if each is not None]
        if weights:
            torch._foreach_lerp_(self._momenta, gradients, 1 - self.flags["muon_momentum"])
            torch._foreach_mul_(weights, [1 - x["lr"] * x["weight_decay"] for x in self._groups])
        for exchange, shares in zip(self._rounds, self._shares, strict=True):
            for piece, update in self._updates(exchange, shares, gradients):
                scale = SCALES[self.flags["muon_scale_mode"]](*piece.matrix.shape)
                rate = self._groups[piece.master]["lr"] * self.flags["muon_extra_scale_factor"]
                weight = piece.in_master(weights)
                weight.add_(update.view(weight.shape), alpha=-rate * scale / LIFT)
        for each in self._shards:
            each.master.grad = None  # so that Adam passes over it

    def _after_adam(self, *_: Any) -> None:
        for each in self._shards:
            each.master.grad = self._hidden.pop(0)

    def _updates(
        self, exchange: Round, shares: Tensor, gradients: list[Tensor]
    ) -> Iterable[tuple[Piece, Tensor]]:
        """Return the orthogonal update of each piece that this rank holds. Collective."""
        sent, awaited = _sent(exchange.held), _sent(exchange.awaited)
        arrived = self._trade(self._normalized(sent, shares, gradients), sent, awaited)
        stacks = {}
        wholes: dict[Matrix, Tensor] = {}
        for shape, alike in itertools.groupby(exchange.owned, key=lambda each: each.shape):
            matrices = list(alike)
            stacks[shape] = arrived.new_empty(len(matrices), *shape)
            wholes.update(zip(matrices, stacks[shape], strict=True))
        for piece, values in _split(arrived, awaited):
            piece.in_matrix(wholes[piece.matrix]).copy_(values)
        arrived = values = arrived.new_empty(0)  # so that its memory serves the iteration
        table = MUON_COEFFICIENTS[self.flags["muon_coefficient_type"]]
        for stack in stacks.values():
            orthogonalize(stack, table, self.flags["muon_num_ns_steps"])
        results = self._buffer(exchange.awaited)
        for piece, values in _split(results, exchange.awaited):
            values.copy_(piece.in_matrix(wholes[piece.matrix]))
        return _split(self._trade(results, exchange.awaited, exchange.held), exchange.held)

    def _normalized(
        self, sent: list[list[Piece]], shares: Tensor, gradients: list[Tensor]
    ) -> Tensor:
        """Return the pieces' directions in one buffer, with each whole matrix at a norm of LIFT."""
        pieces, squares = list(itertools.chain(*sent)), shares.new_zeros(len(shares))
        directions: Any = [each.in_master(self._momenta) for each in pieces]
        if pieces and self.flags["muon_nesterov"]:
            newest = [each.in_master(gradients) for each in pieces]
            directions = torch._foreach_lerp(newest, directions, self.flags["muon_momentum"])
        if pieces:
            squares = (shares * torch.stack(torch._foreach_norm(directions)).square()).sum(1)
        if self._group.size() > 1:
            dist.all_reduce(squares, group=self._group)
        factors = (shares * (LIFT * squares.clamp(min=1e-30).rsqrt())[:, None]).sum(0)
        buffer = self._buffer(sent)
        for (_, out), direction, factor in zip(
            _split(buffer, sent), directions, factors, strict=True
        ):
            torch.mul(direction, factor, out=out.view(direction.shape))
        return buffer

    def _buffer(self, by_rank: list[list[Piece]]) -> Tensor:
        return torch.empty(sum(_sizes(by_rank)), dtype=self._dtype, device=self._device)

    def _trade(self, values: Tensor, sent: list[list[Piece]], awaited: list[list[Piece]]) -> Tensor:
        if self._group.size() == 1:
            return values
        arrived = self._buffer(awaited)
        dist.all_to_all_single(arrived, values, _sizes(awaited), _sizes(sent), group=self._group)
        return arrived


def orthogonalize(stack: Tensor, table: Sequence[Sequence[float]], steps: int) -> None:
    """Take Newton-Schulz steps in place on `[matrices, rows, columns]`, each of a norm of LIFT.

    The result is LIFT times as large too. The last coefficients of `table` serve all later steps.
    """
    wide = stack.mT if stack.shape[1] > stack.shape[2] else stack
    gram = wide.new_empty(len(wide), wide.shape[1], wide.shape[1])
    for step in range(steps):
        a, b, c = table[min(step, len(table) - 1)]
        gram.baddbmm_(wide, wide.mT, beta=0, alpha=1 / LIFT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c / LIFT)
        wide.copy_(torch.baddbmm(wide, polynomial, wide, beta=a, alpha=1 / LIFT))


def is_matrix(place: ShardedTensor) -> bool:
    return ".layers." in place.key and place.key.endswith(".weight") and len(place.local_shape) == 2


def matrices_of(place: ShardedTensor, flags: Mapping[str, Any]) -> Iterator[Matrix]:
    """Yield the matrices of the stored tensor that `place` is a part of."""
    lead, head = place.prepend_axis_num, flags["kv_channels"]
    rows, columns = place.global_shape[lead:]
    runs, name = [rows], place.key.split(".")[-2]
    if name == "linear_fc1" and rows == 2 * flags["ffn_hidden_size"]:  # gate, and then up
        runs = [rows // 2] * 2
    elif name in ("linear_qkv", "linear_kv") and flags["muon_split_qkv"]:
        queries = rows // flags["num_query_groups"] - 2 * head  # each group has its Q, K and V
        runs = list(filter(None, (queries, head, head)))
        if flags["muon_split_qkv_per_head"]:
            runs = [head] * (rows // head)
    period, layer = sum(runs), tuple(place.global_offset[:lead])
    for first, run in zip(itertools.accumulate(runs, initial=0), runs, strict=False):
        yield Matrix(place.key, layer, first, run, period, (rows // period * run, columns))


def _pieces(number: int, master: MasterShard, flags: Mapping[str, Any]) -> Iterator[Piece]:
    base = local_tensor(master.master).storage_offset()
    for shard in master.cut(master.master):
        (top, left), (height, width) = shard.global_offset[-2:], shard.local_shape
        for matrix in matrices_of(shard, flags):
            bounds = matrix.rows_before(top), matrix.rows_before(top + height)
            for first, runs, rows in rectangles(*bounds, matrix.run):
                row = matrix.first_row + first // matrix.run * matrix.period + first % matrix.run
                offset = shard.data.storage_offset() - base + (row - top) * width
                place = range(first, first + runs * rows), range(left, left + width)
                yield Piece(matrix, *place, is_main_replica(shard.replica_id), number, offset, runs)


def gather_pieces(own: list[Piece], group: Any) -> list[list[Piece]]:
    everyones = [own] * group.size()
    if group.size() > 1:
        dist.all_gather_object(everyones, own, group=group)
    return everyones


def deal(matrices: Iterable[Matrix], ranks: Sequence[int]) -> list[dict[Matrix, int]]:
    """Give each matrix an owner, in rounds in which a rank gets at most one large matrix's values.

    The costliest come first, and each goes to the rank that has the least work in its round.
    """
    ordered = sorted(matrices, key=lambda each: (-each.work, each.shape, each))
    room = max([MUON_ROUND_VALUES, *(math.prod(each.shape) for each in ordered)])
    rounds: list[dict[Matrix, int]] = []
    work, values = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, room)
    for matrix in ordered:
        owner, size = min(ranks, key=work.__getitem__), math.prod(matrix.shape)
        if values[owner] + size > room:
            rounds.append({})
            work, values, owner = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, 0), ranks[0]
        rounds[-1][matrix] = owner
        work[owner] += matrix.work
        values[owner] += size
    return rounds


def _plan(everyones: list[list[Piece]], rank: int, tp: int) -> list[Round]:
    # Neighbours in this order lie on different nodes, so that the largest matrices do too.
    ranks = sorted(range(len(everyones)), key=lambda each: each % tp)
    rounds = []
    for owners in deal({piece.matrix for piece in itertools.chain(*everyones)}, ranks):
        held: list[list[Piece]] = [[] for _ in everyones]
        for piece in everyones[rank]:
            if piece.matrix in owners:
                held[owners[piece.matrix]].append(piece)
        awaited = [[x for x in pieces if owners.get(x.matrix) == rank] for pieces in everyones]
        owned = [matrix for matrix, owner in owners.items() if owner == rank]
        rounds.append(Round(list(owners), owned, held, awaited))
    return rounds


def _sent(by_rank: list[list[Piece]]) -> list[list[Piece]]:
    return [[piece for piece in pieces if piece.is_sent] for pieces in by_rank]


def _sizes(by_rank: list[list[Piece]]) -> list[int]:
    return [sum(piece.size for piece in pieces) for pieces in by_rank]


def _split(buffer: Tensor, by_rank: list[list[Piece]]) -> Iterator[tuple[Piece, Tensor]]:
    """Yield each piece with its `[rows, columns]` in a buffer that holds them in this order."""
    pieces = list(itertools.chain(*by_rank))
    for piece, values in zip(pieces, buffer.split([x.size for x in pieces]), strict=False):
        yield piece, values.view(len(piece.rows), len(piece.columns))
