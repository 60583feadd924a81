"""How a model is spread over ranks, and the rules that a layout must keep. Standard library only.

The trainer refuses, and the planner leaves out, exactly what `Layout.problems` names.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from megatron_ext.config.shape import Shape, anchor_count

SHARDINGS = ("none", "optimizer", "full")
BAND = 512  # queries at a time under context parallelism, for a kernel that keeps its scores


@dataclass(frozen=True)
class Layout:
    world_size: int
    micro_batch_size: int
    global_batch_size: int
    tp: int = 1
    pp: int = 1
    chunks: int = 1  # interleaved model chunks on each pipeline stage
    sharding: str = "optimizer"
    sequence_parallel: bool = False
    even_stages: bool = True  # False where Megatron's flags place the layers by hand
    cp: int = 1  # ranks that share each row, and hold the same weights

    @property
    def dp(self) -> int:
        """Count the data-parallel replicas, each of which reads rows of its own."""
        return max(1, self.world_size // (self.tp * self.cp * self.pp))

    @property
    def dp_cp(self) -> int:
        """Count the ranks with the same weights, which sum gradients and shard state."""
        return self.dp * self.cp

    @property
    def micro_batches(self) -> int:
        """Count the micro-batches that one rank runs in a step."""
        return self.global_batch_size // (self.dp * self.micro_batch_size)

    @property
    def batch_multiple(self) -> int:
        """Return what the global batch must be a multiple of. Interleaving takes groups of PP."""
        return self.dp * self.micro_batch_size * (self.pp if self.chunks > 1 else 1)

    @property
    def graph_segments(self) -> int:
        """Count a stage's CUDA graphs. Several let the reduction of gradients overlap the rest."""
        return 4 if self.dp_cp > 1 and self.pp == 1 else 1

    def in_flight(self, stage: int, group: int | None = None) -> list[int]:
        """Count each chunk's most micro-batches that await their backward pass, under 1F1B.

        An interleaved schedule takes a `group` of them through a chunk before the next chunk.
        """
        later = self.pp - 1 - stage
        if self.chunks == 1:
            return [min(later + 1, self.micro_batches)]
        group = group or self.pp
        count = min(self.micro_batches, 4 * group + self.micro_batches % group)  # then it repeats
        sizes = (min(group, count - first) for first in range(0, count, group))
        order = [chunk for size in sizes for chunk in range(self.chunks) for _ in range(size)]
        warm_up = 2 * later + (self.chunks - 1) * group
        held, most = [0] * self.chunks, [0] * self.chunks
        for index, chunk in enumerate(order):
            held[chunk] += 1
            most[chunk] = max(most[chunk], held[chunk])
            if index >= warm_up:  # backward passes take the chunks in the opposite order
                held[-1 - order[index - warm_up]] -= 1
        return most

    def problems(
        self, shape: Shape, seq_length: int, draft_anchors: int | None = None
    ) -> list[str]:
        """List each broken rule, with the nearest values that keep it."""
        found = []

        def require(name: str, value: int, fits: Callable[[int], bool], rule: str) -> None:
            if not fits(value):
                found.append(f"{name} {value} {rule}; nearest valid: {_nearest(value, fits)}")

        split = (shape.num_attention_heads, shape.num_query_groups, shape.ffn_hidden_size)
        require(
            "--tensor-model-parallel-size",
            self.tp,
            lambda tp: all(size % tp == 0 for size in split),
            "must divide the {} attention heads, the {} query groups and the MLP width {}".format(
                *split
            ),
        )
        if shape.num_attention_heads % self.tp == 0:
            heads = shape.num_attention_heads // self.tp
            whose = " of a TP rank" if self.tp > 1 else ""
            require(
                "--context-parallel-size",
                self.cp,
                lambda cp: heads % cp == 0,
                f"must divide the {heads} attention heads{whose}",
            )
        if self.even_stages:
            require(
                "--pipeline-model-parallel-size",
                self.pp,
                lambda pp: shape.num_layers % pp == 0,
                f"must divide the {shape.num_layers} layers",
            )
        if self.even_stages and shape.num_layers % self.pp == 0:
            require(
                "--num-virtual-stages-per-pipeline-rank",
                self.chunks,
                lambda chunks: (shape.num_layers // self.pp) % chunks == 0,
                f"must divide the {shape.num_layers // self.pp} layers of a stage",
            )
        if self.chunks > 1 and self.pp == 1:
            found.append("interleaving needs --pipeline-model-parallel-size 2 or more")
        context = f" x CP {self.cp}" if self.cp > 1 else ""
        require(
            "the world size",
            self.world_size,
            lambda ranks: ranks % (self.tp * self.cp * self.pp) == 0,
            f"must be a multiple of TP {self.tp}{context} x PP {self.pp}",
        )
        groups = f" x PP {self.pp} (interleaved)" if self.chunks > 1 else ""
        require(
            "--global-batch-size",
            self.global_batch_size,
            lambda size: size % self.batch_multiple == 0,
            f"must be a multiple of micro-batch {self.micro_batch_size} x DP {self.dp}{groups}",
        )
        multiple, rule = self.length_rule(context)
        require("--seq-length", seq_length, lambda length: length % multiple == 0, rule)
        require(
            "--draft-anchors",
            anchor_count(draft_anchors, seq_length),
            lambda anchors: anchors * shape.draft_tokens % multiple == 0,
            f"x {shape.draft_tokens} drafts {rule}",
        )
        return found

    def length_rule(self, context: str = "") -> tuple[int, str]:
        """Return what a row's length must be a multiple of. Under CP each share must be even."""
        if self.sequence_parallel and self.cp > 1 and self.tp % 2:
            return 2 * self.tp * self.cp, f"must be a multiple of 2 x TP {self.tp}{context}"
        if self.sequence_parallel:
            rule = f"must be a multiple of TP {self.tp}{context} under --sequence-parallel"
            return self.tp * self.cp, rule
        return (2 * self.cp if context else 1), f"must be a multiple of 2{context}"


def _nearest(value: int, fits: Callable[[int], bool]) -> str:
    below = next((n for n in range(value - 1, 0, -1) if fits(n)), None)
    above = next((n for n in range(value + 1, value + 2**16) if fits(n)), None)
    return " or ".join(str(n) for n in (below, above) if n)
