"""Find the largest model that trains on this allocation, by trying."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from megatron_ext.bench.cluster.trials import (
    OUT_OF_MEMORY,
    REFUSED,
    TRAINED,
    Trials,
    parse_size_flags,
)
from megatron_ext.util.errors import UsageError

FORMAT_VERSION = 1
HEAD_SIZE = 128


def ladder(flags: Sequence[str], max_layers: int) -> list[dict[str, int]]:
    """List growing sizes that suit the layout, shaped like GPT-3 175B: one head a layer."""
    given = parse_size_flags(flags)
    if given.num_layers:
        raise UsageError("the search chooses --num-layers: bound it with --max-layers")
    if given.num_attention_heads and not given.hidden_size:
        raise UsageError("--num-attention-heads needs --hidden-size, which fixes the width")
    tp = given.tensor_model_parallel_size or 1
    if given.hidden_size and not given.num_attention_heads and given.hidden_size % HEAD_SIZE:
        raise UsageError(f"--hidden-size {given.hidden_size} needs --num-attention-heads")
    unit = (given.pipeline_model_parallel_size or 1) * (
        given.num_virtual_stages_per_pipeline_rank
        or given.num_layers_per_virtual_pipeline_stage
        or 1
    )
    if max_layers < unit:
        raise UsageError(f"this pipeline needs --max-layers {unit} or more")
    sizes = []
    for step in range(1, max_layers // unit * unit + 1):
        hidden = given.hidden_size or -(-step // tp) * tp * HEAD_SIZE
        size = {
            "num_layers": -(-step // unit) * unit,
            "hidden_size": hidden,
            "num_attention_heads": given.num_attention_heads or hidden // HEAD_SIZE,
        }
        if size not in sizes:
            sizes.append(size)
    return sizes


def next_rung(fits: int, too_large: int, rungs: int) -> int | None:
    """Choose the next size to try, by its index in the ladder, or None if the search is over.

    The index doubles until a size is too large, and then the search bisects. The two bounds start
    just outside the ladder.
    """
    if too_large - fits == 1:
        return None
    if too_large == rungs:
        return min(max(0, 2 * fits + 1), rungs - 1)
    return (fits + too_large) // 2


def run(trials: Trials, max_layers: int) -> dict[str, Any]:
    sizes = ladder(trials.flags, max_layers)
    fits, too_large = -1, len(sizes)
    rows: list[dict[str, Any]] = []
    largest, failure = None, None
    while failure is None and (rung := next_rung(fits, too_large, len(sizes))) is not None:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes[rung].items()]
        print(f"trying {' '.join(flags)}", file=sys.stderr, flush=True)
        row = sizes[rung] | trials.run([*flags, "--micro-batch-size", "1"], needs_cap=True)
        if row["outcome"] == REFUSED and not rows:
            raise UsageError(row["reason"])
        rows.append(row)
        if row["outcome"] == TRAINED:
            fits, largest = rung, row
        elif row["outcome"] == OUT_OF_MEMORY:
            too_large = rung
        else:
            failure = row["reason"]
    limit = "memory" if too_large < len(sizes) else "max-layers"
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": "max-model",
        "flags": list(trials.flags),
        "memory_cap_gib": trials.memory_cap_gib,
        "largest": largest,
        "limited_by": "failure" if failure else limit,
        "rows": rows,
    }
