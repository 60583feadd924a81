"""What a run is about to do, in a few lines."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch

from megatron_ext.config.engines import DEFAULT_ENGINE, ENGINES
from megatron_ext.config.layout import Layout
from megatron_ext.convert.base import export_family
from megatron_ext.models.architecture import model_class
from megatron_ext.ops import native
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.resolving.changes import describe_changes, describe_defaults
from megatron_ext.training.resolving.course import describe_course
from megatron_ext.training.resolving.drafting import describe_drafts
from megatron_ext.training.resolving.fine_tuning import describe_fine_tuning, describe_lora
from megatron_ext.training.resolving.lengthening import describe_lengthening
from megatron_ext.training.resolving.precision import describe_sums
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.resolving.source import Source


def summarize(
    settings: Settings, ranks: Ranks, tuned: dict[str, str], corpora: dict[str, str]
) -> dict[str, str]:
    """Return the lines that a run prints before its first step, by their labels."""
    flags, layout, start = settings.flags, settings.run.layout, settings.start
    shape, folder = settings.saving.manifest.shape, settings.folder
    device = (
        torch.cuda.get_device_name() if ranks.on_gpu else f"CPU ({native.cpu_instruction_set()})"
    )
    origin = f"new weights, seed {flags.seed}"
    if "load" in flags.given:
        origin += f", as {folder.checkpoints} holds no checkpoint yet"
    if start:
        origin = f"resuming at step {start.step} from" if start.resumes else "the weights of"
        origin += f" {start.folder}"
    changes = describe_changes(start.training, flags) if start and start.training else ""
    family, defaults = export_family(shape), describe_defaults(flags)
    began_from = start and start.lineage.origin
    name = Path(began_from).name if began_from else flags.preset
    recipe = f"{flags.preset} gives the defaults for the batch size and the learning rate"
    layers, emulated = str(shape.num_layers), "" if ranks.on_gpu else ", emulated"
    if len(shape.stacks) > 1:
        layers = " and ".join(f"{stack.layers} {stack.name}" for stack in shape.stacks)
    return {
        "model": f"{name}: {model_class(shape).parameter_count(shape):,} parameters, "
        f"{layers} layers of width {shape.hidden_size}, vocabulary {shape.vocab_size}",
        **({"preset": recipe} if name != flags.preset and not settings.source.fine_tuning else {}),
        **describe_fine_tuning(settings.source.fine_tuning),
        **describe_lora(settings.run, settings.saving.base),
        "exports": f"as transformers' {family}" if family else "to no family of transformers",
        "objective": str(settings.saving.manifest.objective),
        **describe_drafts(start, shape, settings.run.draft_positions),
        **({"defaults": defaults} if defaults else {}),
        "data": settings.source.name,
        **corpora,
        **_special_tokens(settings.source),
        "batch": f"{settings.schedule.batches} x {flags.seq_length} tokens a step, "
        f"in micro-batches of {layout.micro_batch_size}{settings.choices.micro_batch_reason}",
        "course": describe_course(settings.schedule.course),
        **describe_sums(flags, layout, start),
        "layout": _describe_layout(layout, flags.engine),
        "placement": _placement(layout, ranks),
        "device": f"{ranks.size} x {device}, {flags.precision}, {ranks.backend}",
        **({"fp8": f"{flags.fp8} in the layers' matmuls{emulated}"} if flags.fp8 else {}),
        **tuned,
        "start": origin,
        **describe_lengthening(start, shape),
        **({"changed": changes} if changes else {}),
        "output": f"{folder.path} (Megatron's own is in {folder.log.name})",
    }


def _describe_layout(layout: Layout, engine: str) -> str:
    context = f" x CP {layout.cp}" if layout.cp > 1 else ""
    parts = [f"TP {layout.tp}{context} x PP {layout.pp} x DP {layout.dp}"]
    parts.append(f"sharding {layout.sharding}")
    if engine != DEFAULT_ENGINE:
        parts.append(f"under {ENGINES[engine].title}")
    if layout.chunks > 1:
        parts.append(f"{layout.chunks} chunks a stage")
    if layout.sequence_parallel and layout.tp > 1:
        parts.append("sequence parallel")
    return ", ".join(parts)


def _special_tokens(source: Source) -> dict[str, str]:
    if not (names := list(source.special_ids)):
        return {}
    listed = ", ".join(names if len(names) < 7 else [*names[:4], "...", names[-1]])
    grown = f"; the vocabulary grows by {source.added_rows}" if source.added_rows else ""
    return {"tokens": listed + grown}


def placement_warnings(layout: Layout, ranks: Ranks) -> list[str]:
    if _crosses_nodes(ranks, lambda rank: rank // layout.tp):
        return ["tensor parallelism crosses nodes, which is slow: keep it to the GPUs of one node"]
    if _crosses_nodes(ranks, lambda rank: rank // (layout.tp * layout.cp)):
        return ["context parallelism crosses nodes, which is slow: keep TP x CP to one node's GPUs"]
    return []


def _placement(layout: Layout, ranks: Ranks) -> str:
    """Say which groups cross nodes. Ranks count through TP first, then CP, PP and DP."""
    tp, cp, pp = layout.tp, layout.cp, layout.pp
    groups: dict[str, tuple[int, Callable[[int], object]]] = {
        "TP": (tp, lambda rank: rank // tp),
        "CP": (cp, lambda rank: (rank % tp, rank // (tp * cp))),
        "PP": (pp, lambda rank: (rank % (tp * cp), rank // (tp * cp * pp))),
        "DP": (layout.dp, lambda rank: rank % (tp * cp * pp)),
    }
    count = len(set(ranks.nodes))
    parts = [f"{count} nodes" if count > 1 else "1 node"]
    for name, (size, group_of) in groups.items():
        if size > 1:
            where = "across nodes" if _crosses_nodes(ranks, group_of) else "inside a node"
            parts.append(f"{name} {where}")
    return ", ".join(parts)


def _crosses_nodes(ranks: Ranks, group_of: Callable[[int], object]) -> bool:
    places = {(group_of(rank), node) for rank, node in enumerate(ranks.nodes)}
    return len(places) > len({group for group, _ in places})
