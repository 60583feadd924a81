"""What a run is about to do, in a few lines."""

from __future__ import annotations

from collections.abc import Callable

import torch

from megatron_ext.ops import native
from megatron_ext.training.settings import Run


def summarize(run: Run, kernel: str, fast_paths: list[str]) -> dict[str, str]:
    flags, shape, layout, start = run.flags, run.shape, run.layout, run.start
    if run.device.type == "cuda":
        device = torch.cuda.get_device_name(run.device)
    else:
        device = f"CPU ({native.cpu_instruction_set()})"
    precision = "fp16" if flags.fp16 else "bf16" if flags.bf16 else "fp32"
    extras = [f"sharding {layout.sharding}"]
    extras += ["under DeepSpeed"] * (flags.engine == "deepspeed")
    extras += [f"{layout.chunks} chunks a stage"] * (layout.chunks > 1)
    extras += ["sequence parallel"] * (layout.sequence_parallel and layout.tp > 1)
    origin = f"new weights, seed {flags.seed}"
    if start:
        origin = f"resuming at step {start.step} from" if start.resumes else "the weights of"
        origin += f" {start.folder}"
    return {
        "model": f"{flags.preset}: {shape.parameter_count():,} parameters, {shape.num_layers} "
        f"layers of width {shape.hidden_size}, vocabulary {shape.vocab_size}",
        "objective": str(run.objective),
        "data": run.source.name,
        "batch": f"{layout.global_batch_size} x {flags.seq_length} tokens a step, "
        f"in micro-batches of {layout.micro_batch_size}{run.micro_batch_reason}",
        "layout": f"TP {layout.tp} x PP {layout.pp} x DP {layout.dp}, {', '.join(extras)}",
        "placement": _placement(run),
        "device": f"{run.ranks.size} x {device}, {precision}, {run.ranks.backend}",
        "kernel": kernel,
        "fast paths": ", ".join(fast_paths) or "none",
        "start": origin,
        "output": f"{run.folder.path} (Megatron's own is in {run.folder.log.name})",
    }


def placement_warnings(run: Run) -> list[str]:
    if not _crosses_nodes(run, lambda rank: rank // run.layout.tp):
        return []
    return ["tensor parallelism crosses nodes, which is slow: keep it to the GPUs of one node"]


def _placement(run: Run) -> str:
    """Ranks count through TP first, then PP, then DP."""
    tp, pp, dp = run.layout.tp, run.layout.pp, run.layout.dp
    groups: dict[str, tuple[int, Callable[[int], object]]] = {
        "TP": (tp, lambda rank: rank // tp),
        "PP": (pp, lambda rank: (rank % tp, rank // (tp * pp))),
        "DP": (dp, lambda rank: rank % (tp * pp)),
    }
    count = len(set(run.ranks.nodes))
    parts = [f"{count} node{'s' * (count > 1)}"]
    for name, (size, group_of) in groups.items():
        if size > 1:
            parts.append(
                f"{name} {'across nodes' if _crosses_nodes(run, group_of) else 'inside a node'}"
            )
    return ", ".join(parts)


def _crosses_nodes(run: Run, group_of: Callable[[int], object]) -> bool:
    places = {(group_of(rank), node) for rank, node in enumerate(run.ranks.nodes)}
    return len(places) > len({group for group, _ in places})
