"""`sagpt doctor` shows what this machine has, and which paths will run on it."""

from __future__ import annotations

import argparse
import dataclasses
import textwrap
from collections import Counter

from megatron_ext.cli.output import Figures, add_json_flag, report, table


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine and this installation",
        description="Show versions, devices, kernels, Slurm and the network, and each problem "
        "with its fix. The exit status is 1 if there is a problem. Having no GPU is none.",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from megatron_ext.doctor import gather, judge

    facts = gather()
    problems, notes = judge(facts)
    figures = dataclasses.asdict(facts)
    figures |= {"problems": list(map(dataclasses.asdict, problems)), "notes": notes}
    report(lambda: figures, _describe, args.json)
    return 1 if problems else 0


def _describe(figures: Figures) -> str:
    sections = {
        "Versions": [[name, text or "not installed"] for name, text in figures["versions"].items()],
        "Devices": _devices(figures),
        "Kernels": _kernels(figures["stack"]),
        "Cluster": _cluster(figures),
    }
    parts = [f"{name}\n{_indent(table(rows, left=2))}" for name, rows in sections.items() if rows]
    if figures["notes"]:
        parts.append("\n".join(f"note: {note}" for note in figures["notes"]))
    for problem in figures["problems"]:
        parts.append(f"problem: {problem['what']}\nfix:\n{_indent(problem['fix'])}")
    return "\n\n".join(parts if figures["problems"] else [*parts, "No problems found."])


def _devices(figures: Figures) -> list[list[str]]:
    stack = figures["stack"]
    rows = [["CPU", ", ".join([f"{figures['cores']} cores", *stack["instruction_sets"]])]]
    for source, gpus in (("nvidia-smi", figures["gpus"]), ("torch", stack["gpus"])):
        kinds = Counter(f"{g['name']} (sm_{g['sm'] or '?'}, {g['memory_gib']} GiB)" for g in gpus)
        text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        rows.append([f"GPUs by {source}", text or "none"])
    if figures["driver"]:
        rows.append(["driver", figures["driver"]])
    if stack["torch"]:
        cuda = f"CUDA {stack['cuda']}, NCCL {stack['nccl']}: {' '.join(stack['torch_targets'])}"
        rows.append(["torch built for", cuda if stack["cuda"] else "CPU only"])
    if stack["built"] is not None:
        rows.append(["kernels built for", " ".join(["CPU", *(f"sm_{x}" for x in stack["built"])])])
    return [*rows, ["Apex", figures["apex"]]]


def _kernels(stack: Figures) -> list[list[str]]:
    rows = [
        [
            f"{check['kernel']} ({check['device']}, {check['dtype']})",
            (check["fault"] and f"FAILED: {check['fault']}")
            or (check["obstacle"] and f"not available: {check['obstacle']}")
            or "agrees with the reference",
        ]
        for check in stack["checks"]
    ]
    return rows + [[f"auto ({case})", name or "none"] for case, name in stack["auto"].items()]


def _cluster(figures: Figures) -> list[list[str]]:
    job = f", in job {figures['slurm_job']}" if figures["slurm_job"] else ""
    rows = [["Slurm", (figures["slurm"] or "not found") + job]]
    for link in figures["links"]:
        rate = f", {link['gbit_per_second']:g} Gbit/s" if link["gbit_per_second"] else ""
        rows.append([link["name"], f"{link['kind']}, {link['state']}{rate}"])
    return rows + [[name, repr(value)] for name, value in figures["environment"].items()]


def _indent(text: str) -> str:
    return textwrap.indent(text, "  ")
