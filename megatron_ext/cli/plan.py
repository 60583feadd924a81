"""`sagpt plan`: one subcommand for each question."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

from megatron_ext.cli import plan_model, plan_tables
from megatron_ext.cli.numbers import count, positive, tokens
from megatron_ext.cli.output import Figures, add_json_flag, report
from megatron_ext.config.kernels import BUILT_IN_KERNELS
from megatron_ext.config.optimizers import BUILT_IN_OPTIMIZERS
from megatron_ext.util.outputs import require_replaceable

CLUSTER = "v100-32gb-x4"
FIXED = """global_batch_size dtype tp cp pp chunks micro_batch_size sharding recompute engine
    optimizer adafactor_beta1 attention_kernel fp32_gradients"""
OPTIONS = ("tokens", "nodes", "top", "sbatch", "rehearsal", "chart", "loss", "gbit")
FROM_A_MODEL = (
    "The flags give the shape of {}, with new weights. Add --pretrained-checkpoint to start from "
    "those of a run or an imported model, or --load to go on with a run."
)
LAYOUT_FLAGS = {
    "--tensor-model-parallel-size": "tp",
    "--context-parallel-size": "cp",
    "--pipeline-model-parallel-size": "pp",
    "--num-virtual-stages-per-pipeline-rank": "chunks",
    "--micro-batch-size": "micro_batch_size",
}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("plan", help="predict what fits, on how many nodes, how long")
    questions = parser.add_subparsers(title="questions", dest="question", required=True)

    add = _add_question(questions, "search", "the fastest layouts, as flags and sbatch files")
    add("--nodes", type=count, metavar="N", help="default: the fewest that hold the model")
    add("--top", type=count, default=5, metavar="N", help="layouts to list (%(default)s)")
    add("--sbatch", type=Path, metavar="FILE", help="write the winner as a Slurm job")
    add("--rehearsal", type=Path, metavar="FILE", help="write its rehearsal as a Slurm job")

    add = _add_question(questions, "largest", "the largest model that trains on some nodes")
    add("--nodes", type=count, default=1, metavar="N", help="default: 1")

    _add_question(questions, "fewest", "the fewest nodes that hold a model")

    add = _add_question(questions, "scaling", "speed, days and GPU-hours against nodes")
    add("--nodes", type=count, nargs="+", metavar="N", help="default: from the fewest up")
    add("--chart", type=Path, metavar="FILE", help="draw it, as .png, .svg or .pdf")

    add = _add_question(questions, "days", "days to train on some tokens, or to reach a loss")
    add("--nodes", type=count, metavar="N", help="default: the fewest that hold the model")
    add("--loss", type=positive, nargs="+", default=[], help="in nats, under a scaling law")

    add = _add_question(questions, "network", "what another rate between nodes would buy")
    add("--nodes", type=count, required=True, metavar="N")
    add("--gbit", type=positive, nargs="+", default=[135, 400], help="delivered (135 400)")

    add = _add_question(questions, "strategy", "full sharding between nodes against a pipeline")
    add("--nodes", type=count, nargs="+", required=True, metavar="N")

    runs = questions.add_parser("runs", help="predict each run in a CSV file, and compare")
    runs.add_argument("file", type=Path, help="like examples/planner/published-runs.csv")
    add_json_flag(runs)


def run(args: argparse.Namespace) -> None:
    from megatron_ext.planner import predict_runs

    if args.question == "runs":
        report(lambda: predict_runs(args.file), plan_tables.describe_runs, args.json)
    else:
        report(lambda: _answer(args), plan_tables.describe, args.json)


def _answer(args: argparse.Namespace) -> Figures:
    from megatron_ext.planner import Question, answers

    _protect_other_files(args)
    clusters = answers.load_clusters(args.cluster, args.calibrate)
    fixed = {name: vars(args)[name] for name in FIXED.split() if vars(args).get(name) is not None}
    models = [
        plan_model.model_fields(args, preset, length) | fixed
        for preset, length in itertools.product(args.preset, args.seq_length)
    ]
    questions = [Question(cluster, **model) for cluster in clusters for model in models]
    options = {name: getattr(args, name) for name in OPTIONS if name in args}
    figures = answers.answer(args.question, questions, **options)
    if args.model:
        figures["assumptions"].append(FROM_A_MODEL.format(args.model))
    return figures


def _protect_other_files(args: argparse.Namespace) -> None:
    for name in ("sbatch", "rehearsal"):
        path = getattr(args, name, None)
        require_replaceable(path, f"--{name}", "a planned job", b"#SBATCH", b"sagpt plan")
    require_replaceable(getattr(args, "chart", None), "--chart", "a chart", b"Matplotlib")


def _add_question(
    questions: argparse._SubParsersAction, name: str, summary: str
) -> Callable[..., object]:
    parser = questions.add_parser(name, help=summary, description=f"Predict {summary}.")
    add_json_flag(parser)

    add = parser.add_argument_group("the cluster").add_argument
    add(
        "--cluster",
        nargs="+" if name in ("largest", "fewest", "scaling", "strategy") else 1,
        default=[CLUSTER],
        metavar="NAME|FILE",
        help="a TOML file, v100-{16,32}gb-x{4,8}, a100-{40,80}gb-x8, h100-80gb-x8 or "
        f"h200-141gb-x8 (default: {CLUSTER})",
    )
    add("--calibrate", type=Path, nargs="+", default=[], metavar="JSON", help="from sagpt bench")

    several = "+" if name == "fewest" else 1
    parser.set_defaults(preset=[None], seq_length=[None], model=None)
    add = parser.add_argument_group("the model; the shape's flags are the trainer's").add_argument
    if name == "largest":
        add("--vocab-size", type=count, metavar="N")
    else:
        add(
            "--preset",
            nargs=several,
            default=[None],
            help=f"default: {plan_model.PRESET}, or the nearest in size",
        )
        add(
            "--model", type=Path, metavar="PATH", help="a run folder, a checkpoint or a config.json"
        )
        plan_model.add_shape_flags(add)

    add = parser.add_argument_group("its training").add_argument
    add("--engine", choices=("megatron", "deepspeed"), default="megatron", help="default: megatron")
    add("--seq-length", type=count, nargs=several, metavar="N")
    add("--global-batch-size", type=count, metavar="N", help="default: the preset's tokens a step")
    add("--dtype", choices=("fp32", "fp16", "bf16"), help="default: bf16, or fp16 on a V100")
    for dtype in ("fp16", "bf16"):
        add(f"--{dtype}", dest="dtype", action="store_const", const=dtype)
    add(
        "--accumulate-allreduce-grads-in-fp32",
        dest="fp32_gradients",
        action=argparse.BooleanOptionalAction,
        help="in fp16 (default: where a rank sums many micro-batches)",
    )
    add("--optimizer", choices=BUILT_IN_OPTIMIZERS, help="default: adam")
    add("--adafactor-beta1", type=float, metavar="X", help="default: 0, for no momentum")
    add("--attention-kernel", choices=("auto", *BUILT_IN_KERNELS), help="default: auto")
    add("--tokens", type=tokens, help="such as 300B or 3e11 (default: the preset's)")

    add = parser.add_argument_group("parts of the layout to fix; the rest is searched").add_argument
    for flag, field in LAYOUT_FLAGS.items():
        if (name, field) != ("strategy", "pp"):
            add(flag, dest=field, type=count, metavar="N")
    if name != "strategy":
        add("--sharding", choices=("none", "optimizer", "full"))
    add("--recompute-granularity", dest="recompute", choices=("none", "selective", "full"))
    return parser.add_argument
