"""Which searches each question of `sagpt plan` runs."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace

from megatron_ext import planner
from megatron_ext.cli.output import Figures
from megatron_ext.planner import Plan, Question, sbatch, scaling_law, sweeps
from megatron_ext.planner.plan import SIZES, assumptions, describe_cluster
from megatron_ext.util.errors import UsageError

FIXED = "global_batch_size dtype tp pp chunks micro_batch_size sharding recompute"


def answer(args: argparse.Namespace) -> Figures:
    if args.question == "runs":
        return planner.predict_runs(args.file)
    if len(args.cluster) > 1 and args.calibrate:
        raise UsageError("--calibrate describes one cluster: give one --cluster")
    clusters = [planner.calibrate(planner.load_cluster(n), args.calibrate) for n in args.cluster]
    if len({cluster.name for cluster in clusters}) < len(clusters):
        raise UsageError("two clusters have the same name: rename a file, or give each once")
    sizes = {name: size for name in SIZES if (size := getattr(args, name, None))}
    fixed = {name: getattr(args, name, None) for name in FIXED.split()}
    questions = [
        Question(cluster, preset, sizes=sizes, seq_length=length, **fixed, engine=args.engine)
        for cluster, preset, length in itertools.product(clusters, args.preset, args.seq_length)
    ]
    figures = ANSWERS[args.question](args, questions)
    figures["assumptions"] += map(describe_cluster, clusters)
    return {"question": args.question} | figures


def _listed(plans: Sequence[Plan], tokens: float | None, *notes: str) -> Figures:
    stated = dict.fromkeys(line for plan in plans for line in assumptions(plan))
    return {"plans": [plan.figures(tokens) for plan in plans], "assumptions": [*stated, *notes]}


def _ranked(question: Question, nodes: int | None, top: int = 1) -> list[Plan]:
    return planner.search(question, nodes or planner.fewest_nodes(question).job.nodes, top)


def _search(args: argparse.Namespace, questions: list[Question]) -> Figures:
    plans = _ranked(questions[0], args.nodes, args.top)
    best = plans[0]
    if not best.fits and (args.sbatch or args.rehearsal):
        raise UsageError(
            f"nothing fits, by {best.missing_gib:.1f} GiB a GPU, so no job is written: "
            "see `sagpt plan fewest`"
        )
    if args.sbatch and args.rehearsal and args.sbatch.resolve() == args.rehearsal.resolve():
        raise UsageError("--sbatch and --rehearsal name the same file")
    if args.sbatch:
        args.sbatch.write_text(sbatch.job_script(best, args.tokens))
    if args.rehearsal:
        args.rehearsal.write_text(sbatch.rehearsal_script(best))
    return _listed(plans, args.tokens) | {
        "rehearsal": sbatch.rehearsal_command(best) if best.fits else None,
        "written": [str(path) for path in (args.sbatch, args.rehearsal) if path],
    }


def _largest(args: argparse.Namespace, questions: list[Question]) -> Figures:
    plans = [planner.largest_model(question, args.nodes) for question in questions]
    return _listed(plans, args.tokens, "The shapes tried have about one head of 128 a layer.")


def _fewest(args: argparse.Namespace, questions: list[Question]) -> Figures:
    return _listed([planner.fewest_nodes(question) for question in questions], args.tokens)


def _scaling(args: argparse.Namespace, questions: list[Question]) -> Figures:
    plans = [plan for question in questions for plan in sweeps.scaling(question, args.nodes)]
    figures = _listed(plans, args.tokens)
    if args.chart:
        from megatron_ext.planner.chart import draw_scaling

        draw_scaling(figures["plans"], args.chart)
        figures["written"] = [str(args.chart)]
    return figures


def _days(args: argparse.Namespace, questions: list[Question]) -> Figures:
    plan = _ranked(questions[0], args.nodes)[0]
    size = plan.job.shape.parameter_count()
    budgets = [args.tokens, *(scaling_law.tokens_to_reach(size, loss) for loss in args.loss)]
    rows = [plan.figures(tokens) for tokens in budgets]
    rows = [row | {"loss": scaling_law.loss_after(size, row["tokens"])} for row in rows]
    return _listed([plan], None, scaling_law.CAVEAT) | {"plans": rows}


def _network(args: argparse.Namespace, questions: list[Question]) -> Figures:
    question = questions[0]
    clusters = [question.cluster, *map(question.cluster.with_network, args.gbit)]
    plans = [planner.search(replace(question, cluster=c), args.nodes)[0] for c in clusters]
    note = "The first row is the cluster as it is. Each rate gets its own best layout."
    return _listed(plans, args.tokens, note)


def _strategy(args: argparse.Namespace, questions: list[Question]) -> Figures:
    rivals = [
        (name, plan)
        for question, nodes in itertools.product(questions, args.nodes)
        for name, plan in sweeps.strategies(question, nodes).items()
    ]
    missing = [f"The trainer accepts no layout for {name}." for name, plan in rivals if not plan]
    found = [(name, plan) for name, plan in rivals if plan]
    figures = _listed([plan for _, plan in found], args.tokens, *dict.fromkeys(missing))
    for row, (name, _) in zip(figures["plans"], found, strict=True):
        row["strategy"] = name
    return figures


ANSWERS = {
    "search": _search,
    "largest": _largest,
    "fewest": _fewest,
    "scaling": _scaling,
    "days": _days,
    "network": _network,
    "strategy": _strategy,
}
