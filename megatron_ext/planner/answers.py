"""Answer each question of `sagpt plan` by running the layout searches that it needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.config.flags import Flags
from megatron_ext.planner import layouts, scaling_law, sweeps
from megatron_ext.planner.assumptions import assumptions, describe_cluster, warnings
from megatron_ext.planner.calibration import Figures, calibrate
from megatron_ext.planner.cluster_file import load_cluster
from megatron_ext.planner.hardware import Cluster
from megatron_ext.planner.layouts import search
from megatron_ext.planner.memory import DOES_NOT_FIT, likely_need
from megatron_ext.planner.plan import Plan, layout_flags
from megatron_ext.planner.predict import predict
from megatron_ext.planner.question import Question
from megatron_ext.planner.sbatch import job_script, rehearsal_command, rehearsal_script
from megatron_ext.util.errors import UsageError

WORTH_A_RISK = 1.1  # how much faster a tight layout must be to get a mention
WORTH_MORE_NODES = 3  # and how much faster a few more nodes must be


def load_clusters(names: Sequence[str], benchmarks: Sequence[Path]) -> list[Cluster]:
    """Load clusters by name or file, and calibrate them with the JSON of `sagpt bench`."""
    if len(names) > 1 and benchmarks:
        raise UsageError("--calibrate describes one cluster: give one --cluster")
    clusters = [calibrate(load_cluster(name), benchmarks) for name in names]
    if len({cluster.name for cluster in clusters}) < len(clusters):
        raise UsageError("two clusters have the same name: rename a file, or give each once")
    return clusters


def answer(name: str, questions: list[Question], **options: Any) -> Figures:
    """Run the searches of one of `ANSWERS`, and return the figures. `options` are its arguments."""
    figures = ANSWERS[name](questions, **options)
    clusters = dict.fromkeys(question.cluster for question in questions)
    figures["assumptions"] += map(describe_cluster, clusters)
    return {"question": name} | figures


def _listed(plans: Sequence[Plan], tokens: float | None, *notes: str) -> Figures:
    stated = dict.fromkeys(line for plan in plans for line in assumptions(plan))
    stated |= dict.fromkeys(line for plan in plans for line in warnings(plan))
    return {"plans": [plan.figures(tokens) for plan in plans], "assumptions": [*stated, *notes]}


def _faster_but_tight(question: Question, best: Plan) -> list[str]:
    jobs = list(layouts.smallest_jobs(question, best.job.nodes))
    return [
        f"A tight layout would be {plan.tokens_per_second / best.tokens_per_second:.1f} times as "
        f"fast: {' '.join(layout_flags(plan.job))}"
        for plan in layouts.fastest(question, jobs, likely_need)
        if plan.tokens_per_second > WORTH_A_RISK * best.tokens_per_second
    ]


def _much_faster(question: Question, fewest: Plan) -> list[str]:
    """Name the best node count up to a fifth above the fewest, if it is several times as fast.

    The fewest nodes often hold a model only under full sharding with the smallest micro-batch.
    """
    counts = range(fewest.job.nodes + 1, int(1.2 * fewest.job.nodes) + 1)
    plans = [search(question, n)[0] for n in counts if layouts.anything_fits(question, n)]
    best = max([fewest, *plans], key=lambda plan: plan.tokens_per_second / plan.job.nodes)
    if (gain := best.tokens_per_second / fewest.tokens_per_second) < WORTH_MORE_NODES:
        return []
    return [
        f"{question.preset} at length {question.length:,} fits {fewest.job.nodes} nodes, but "
        f"would be {gain:.0f} times as fast on {best.job.nodes}."
    ]


def _ranked(question: Question, nodes: int | None, top: int = 1) -> list[Plan]:
    return search(question, nodes or sweeps.fewest_nodes(question).job.nodes, top)


def _search(
    questions: list[Question],
    tokens: float | None,
    nodes: int | None,
    top: int,
    sbatch: Path | None,
    rehearsal: Path | None,
    passed_on: Sequence[str] = (),
) -> Figures:
    plans = _ranked(questions[0], nodes, top)
    best = plans[0]
    may_fit = best.verdict != DOES_NOT_FIT
    if not may_fit and (sbatch or rehearsal):
        raise UsageError(
            f"nothing fits, by {best.missing_gib:.1f} GiB a GPU, so no job is written: "
            "see `sagpt plan fewest`"
        )
    if sbatch and rehearsal and sbatch.resolve() == rehearsal.resolve():
        raise UsageError("--sbatch and --rehearsal name the same file")
    if sbatch:
        sbatch.write_text(job_script(best, tokens, passed_on))
    if rehearsal:
        rehearsal.write_text(rehearsal_script(best))
    notes = _faster_but_tight(questions[0], best)
    if nodes is None:
        notes += _much_faster(questions[0], best)
    return _listed(plans, tokens, *notes) | {
        "rehearsal": rehearsal_command(best) if may_fit else None,
        "written": [str(path) for path in (sbatch, rehearsal) if path],
    }


def _predict(questions: list[Question], tokens: float | None, nodes: int, flags: Flags) -> Figures:
    plan, notes = predict(questions[0], flags, nodes), []
    if not flags.micro_batch_size and plan.job.cluster.has_gpus:
        notes.append("The micro-batch is the trainer's choice for a GPU whose memory is all free.")
    return _listed([plan], tokens, *notes)


def _largest(questions: list[Question], tokens: float | None, nodes: int) -> Figures:
    plans = [sweeps.largest_model(question, nodes) for question in questions]
    return _listed(plans, tokens, "The shapes tried have about one head of 128 a layer.")


def _fewest(questions: list[Question], tokens: float | None) -> Figures:
    plans = [sweeps.fewest_nodes(question) for question in questions]
    notes = (note for pair in zip(questions, plans, strict=True) for note in _much_faster(*pair))
    return _listed(plans, tokens, *notes)


def _scaling(
    questions: list[Question], tokens: float | None, nodes: list[int] | None, chart: Path | None
) -> Figures:
    plans = [plan for question in questions for plan in sweeps.scaling(question, nodes)]
    figures = _listed(plans, tokens)
    if chart:
        from megatron_ext.planner.chart import draw_scaling

        draw_scaling(figures["plans"], chart)
        figures["written"] = [str(chart)]
    return figures


def _days(
    questions: list[Question], tokens: float | None, nodes: int | None, loss: list[float]
) -> Figures:
    plan = _ranked(questions[0], nodes)[0]
    size = plan.job.shape.parameter_count()
    budgets = [tokens, *(scaling_law.tokens_to_reach(size, target) for target in loss)]
    rows = [plan.figures(budget) for budget in budgets]
    rows = [row | {"loss": scaling_law.loss_after(size, row["tokens"])} for row in rows]
    return _listed([plan], None, scaling_law.CAVEAT) | {"plans": rows}


def _network(
    questions: list[Question], tokens: float | None, nodes: int, gbit: list[float]
) -> Figures:
    question = questions[0]
    clusters = [question.cluster, *map(question.cluster.with_network, gbit)]
    plans = [search(replace(question, cluster=c), nodes)[0] for c in clusters]
    note = "The first row is the cluster as it is. Each rate gets its own best layout."
    return _listed(plans, tokens, note)


def _strategy(questions: list[Question], tokens: float | None, nodes: list[int]) -> Figures:
    rivals = [
        (name, plan)
        for question, count in itertools.product(questions, nodes)
        for name, plan in sweeps.strategies(question, count).items()
    ]
    missing = [f"The trainer accepts no layout for {name}." for name, plan in rivals if not plan]
    found = [(name, plan) for name, plan in rivals if plan]
    figures = _listed([plan for _, plan in found], tokens, *dict.fromkeys(missing))
    for row, (name, _) in zip(figures["plans"], found, strict=True):
        row["strategy"] = name
    return figures


ANSWERS: dict[str, Callable[..., Figures]] = {
    "search": _search,
    "predict": _predict,
    "largest": _largest,
    "fewest": _fewest,
    "scaling": _scaling,
    "days": _days,
    "network": _network,
    "strategy": _strategy,
}
