"""Search over node counts, model sizes and ways to span nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.config.layout import Layout
from megatron_ext.config.optimizers import find_optimizer
from megatron_ext.config.presets import nearest_preset
from megatron_ext.planner import layouts
from megatron_ext.planner.job import Job
from megatron_ext.planner.layouts import anything_fits, search
from megatron_ext.planner.plan import Plan
from megatron_ext.planner.question import Question
from megatron_ext.util.errors import UsageError

MOST_NODES = 1024
HEAD_SIZE = 128
WEIGHT_AND_GRADIENT_BYTES = 8  # the least for each parameter, over all ranks, in any layout


def _least_bytes(question: Question) -> int:
    """Count the bytes that a parameter takes in even the leanest layout."""
    return WEIGHT_AND_GRADIENT_BYTES + question.job(Layout(1, 1, 1), "none").moment_bytes


def fewest_nodes(question: Question) -> Plan:
    """Find the fewest nodes on which a layout fits without being tight."""
    cluster = question.cluster
    least = _least_bytes(question) * question.shape.parameter_count() / cluster.capacity
    for nodes in range(math.ceil(least / cluster.gpus_per_node), MOST_NODES + 1):
        if anything_fits(question, nodes):
            return search(question, nodes)[0]
    return search(question, MOST_NODES)[0]


def largest_model(question: Question, nodes: int) -> Plan:
    """Find the largest model that fits, shaped like GPT-3 175B: about one head of 128 a layer."""
    cluster = question.cluster
    most = nodes * cluster.gpus_per_node * cluster.capacity / _least_bytes(question)
    tp = question.tp or math.gcd(cluster.gpus_per_node, 8)
    deepest = math.ceil((max(1, most) / 12 / HEAD_SIZE**2) ** (1 / 3))
    for layers in range(deepest, 0, -1):
        heads = -(-layers // tp) * tp
        sizes = {"num_layers": layers, "hidden_size": heads * HEAD_SIZE}
        sized = replace(question, sizes={**question.sizes, **sizes, "num_attention_heads": heads})
        sized = replace(sized, preset=nearest_preset(sized.shape), seq_length=question.length)
        if anything_fits(sized, nodes):
            break
    return search(sized, nodes)[0]


def scaling(question: Question, node_counts: Sequence[int] | None = None) -> list[Plan]:
    """Plan each node count: by default the fewest, and the next five of 1, 2, 3, 4, 6, 8, ..."""
    if node_counts:
        return [search(question, nodes)[0] for nodes in node_counts]
    fewest = fewest_nodes(question)
    round_counts = sorted(factor * 2**power for factor in (1, 3) for power in range(12))
    more = [nodes for nodes in round_counts if nodes > fewest.job.nodes][:5]
    return [fewest, *(search(question, n)[0] for n in more if anything_fits(question, n))]


def strategies(question: Question, nodes: int) -> dict[str, Plan | None]:
    """Plan full sharding and a pipeline across the nodes. None means no valid layout."""
    jobs = list(layouts.smallest_jobs(question, nodes))
    sharded = []
    if "full" in find_optimizer(question.optimizer).shardings:
        sharded = list(layouts.smallest_jobs(replace(question, sharding="full"), nodes))
    if not jobs:
        raise UsageError(layouts.why_no_layout(question, nodes))

    def spans_nodes(job: Job) -> bool:
        layout = job.layout
        return layout.pp > 1 and layout.tp * layout.cp * layout.pp > job.cluster.gpus_per_node

    rivals = {
        "full sharding": [job for job in sharded if not spans_nodes(job)],
        "pipeline": [job for job in jobs if spans_nodes(job) and job.layout.sharding != "full"],
    }
    return {name: layouts.rank(question, own)[0] if own else None for name, own in rivals.items()}
