"""The `sagpt plan` command has one subcommand for each question."""

from __future__ import annotations

import argparse
import itertools
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.cli import plan_tables
from megatron_ext.cli.numbers import count, positive, tokens
from megatron_ext.cli.output import Figures, add_json_flag, report
from megatron_ext.cli.plan_flags import CommandLine, add_training_flags, read_question
from megatron_ext.config.flag_table import SHAPE_FLAGS
from megatron_ext.config.flags import Flags
from megatron_ext.util.errors import UsageError
from megatron_ext.util.outputs import require_replaceable

CLUSTER = "v100-32gb-x4"

OPTIONS = ("tokens", "nodes", "top", "sbatch", "rehearsal", "chart", "loss", "gbit")
FROM_A_MODEL = (
    "The flags give the shape of {}, with new weights. Add --pretrained-checkpoint to start from "
    "those of a run or an imported model, or --load to go on with a run."
)
OWN_SCHEDULE = (
    "Days and checkpoints are planned for --tokens, or else for the preset's budget, whatever the "
    "training flags say of the run's length and of saving."
)
SEARCHES = (
    "What the flags leave open of the layout is searched. The preset is gpt3-175b or the nearest "
    "in size, a step has the preset's tokens, and the dtype is bf16, or fp16 on a V100."
)
PREDICTS = "What the flags leave open takes the trainer's default, and nothing is searched."
# The training flags whose values a question chooses itself.
LEFT_OUT = {
    "largest": (
        *("--preset", "--architecture", "--group-query-attention"),
        *(flag for flag in SHAPE_FLAGS if flag != "--vocab-size"),
    ),
    "strategy": (
        *("--pipeline-model-parallel-size", "--sharding"),
        *("--use-distributed-optimizer", "--use-megatron-fsdp"),
    ),
}


class _ReadQuestion(argparse._SubParsersAction):
    """This hands a question's words to `read_question`, which knows more than `--help` lists."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        name, *words = values
        if name == "runs":
            super().__call__(parser, namespace, values, flag)
        else:
            namespace.question = name
            namespace.command_line = read_question(self.choices[name], words)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("plan", help="predict what fits, on how many nodes, how long")
    questions = parser.add_subparsers(
        title="questions", dest="question", required=True, action=_ReadQuestion
    )

    add = _add_question(questions, "search", "the fastest layouts, as flags and sbatch files")
    add("--nodes", type=count, metavar="N", help="default: the fewest that hold the model")
    add("--top", type=count, default=5, metavar="N", help="layouts to list (%(default)s)")
    add("--sbatch", type=Path, metavar="FILE", help="write the winner as a Slurm job")
    add("--rehearsal", type=Path, metavar="FILE", help="write its rehearsal as a Slurm job")

    add = _add_question(questions, "predict", "one command line, as the trainer would run it")
    add("--nodes", type=count, default=1, metavar="N", help="default: 1")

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
    from megatron_ext.planner.runs import predict_runs

    if args.question == "runs":
        report(lambda: predict_runs(args.file), plan_tables.describe_runs, args.json)
    else:
        line = args.command_line
        report(lambda: _answer(args.question, line), plan_tables.describe, line.flags.json)


def _answer(name: str, line: CommandLine) -> Figures:
    from megatron_ext.cli.plan_model import ask
    from megatron_ext.planner import answers

    flags = _with_trainers_defaults(line.flags) if name == "predict" else line.flags
    _protect_other_files(flags)
    clusters = answers.load_clusters(flags.cluster, flags.calibrate)
    if flags.nproc_per_node:
        clusters = [replace(each, gpus_per_node=flags.nproc_per_node) for each in clusters]
    asked = [ask(cluster, each) for cluster in clusters for each in _each_model(flags)]
    options = {option: flags.values[option] for option in OPTIONS if option in flags.values}
    if name == "search":
        options["passed_on"] = line.passed_on
    if name == "predict":
        options["flags"] = asked[0][1]
    figures = answers.answer(name, [question for question, _ in asked], **options)
    if name in ("search", "predict"):
        figures["dry_run"] = _dry_run_command(figures["plans"][0], clusters[0].has_gpus, line)
    if flags.model:
        figures["assumptions"].append(FROM_A_MODEL.format(flags.model))
    if flags.chosen("train_iters", "train_samples", "epochs", "save_interval"):
        figures["assumptions"].append(OWN_SCHEDULE)
    figures["assumptions"] += [f"{note}." for note in flags.notes]
    return figures | {"not_modelled": line.not_modelled}


def _dry_run_command(plan: Figures, has_gpus: bool, line: CommandLine) -> str | None:
    """Spell the command that tries a plan with the real trainer. It simulates only GPUs."""
    if not has_gpus:
        return None
    machines = ["--cluster", str(line.flags.cluster[0]), "--nodes", str(plan["nodes"])]
    if line.flags.nproc_per_node:
        machines += ["--nproc-per-node", str(line.flags.nproc_per_node)]
    words = [*plan["flags"], *line.passed_on]
    if not {"--corpus", "--data-path", "--mock-data"} & set(words):
        words.append("--mock-data")  # the built-in corpus would bring its own small vocabulary
    return shlex.join(["sagpt", "launch", "--dry-run", *machines, *words])


def _with_trainers_defaults(flags: Flags) -> Flags:
    """Fill in the preset and the dtype, for which a search has other defaults than the trainer."""
    has_shape = flags.model or flags.chosen("preset", "num_layers")
    if not has_shape and flags.chosen("load", "pretrained_checkpoint"):
        raise UsageError("the model's shape is in its checkpoint: give that as --model too")
    return flags.filled(
        {"fp32": flags.precision == "fp32", "preset": None if flags.model else "tiny"}, {}
    )


def _each_model(flags: Flags) -> list[Flags]:
    """Return the flags once for each preset and length, of which `fewest` takes several."""
    presets, lengths = (
        value if isinstance(value, list) else [value] for value in (flags.preset, flags.seq_length)
    )
    return [
        flags.filled({}, {"preset": preset, "seq_length": length})
        for preset, length in itertools.product(presets, lengths)
    ]


def _protect_other_files(flags: Flags) -> None:
    for name in ("sbatch", "rehearsal"):
        path = flags.values.get(name)
        require_replaceable(path, f"--{name}", "a planned job", b"#SBATCH", b"sagpt plan")
    require_replaceable(flags.values.get("chart"), "--chart", "a chart", b"Matplotlib")


def _add_question(
    questions: argparse._SubParsersAction, name: str, summary: str
) -> Callable[..., object]:
    """Add a question with the flags that all of them have, and return its `add_argument`."""
    description = f"Predict {summary}. {PREDICTS if name == 'predict' else SEARCHES}"
    parser = questions.add_parser(
        name, help=summary, usage="%(prog)s [flags]", description=description
    )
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
    add("--nproc-per-node", type=count, metavar="N", help="default: the cluster's GPUs on a node")

    add = parser.add_argument_group("the model and its training").add_argument
    parser.set_defaults(model=None)
    if name != "largest":
        stored = "a run folder, a checkpoint or a config.json"
        add("--model", type=Path, metavar="PATH", help=stored)
    add("--tokens", type=tokens, help="such as 300B or 3e11 (default: the preset's)")

    several = ("--preset", "--seq-length") if name == "fewest" else ()
    add_training_flags(parser, LEFT_OUT.get(name, ()), several)
    return parser.add_argument
