"""The planner reads the trainer's command lines, and describes the run that the trainer does."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from job_files import EXAMPLES, accepted, launches

from megatron_ext import cli
from megatron_ext.config.flag_table import MEGATRON_FLAGS, SHAPE_FLAGS, add_flags
from megatron_ext.config.flags import FlagParser
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.run import Run
from megatron_ext.planner import answers, load_cluster
from megatron_ext.planner.hardware import GIB
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.flags.parser import full_parser
from megatron_ext.training.processes.device import DeviceFacts
from megatron_ext.training.resolving import resolve

V100, A100 = "v100-32gb-x4", "a100-80gb-x8"
JOBS = sorted([*EXAMPLES.glob("*175b*.sbatch"), *EXAMPLES.glob("rehearsal*.sbatch")])
GENERATED = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def one_of_each(*groups):
    """Generate command lines with one, or none, of each group's flags."""
    return st.tuples(*(st.sampled_from(["", *group]) for group in groups)).map(" ".join)


TRAINING = (
    ["--optimizer sgd", "--optimizer adafactor --adafactor-beta1 0.9 --adafactor-scale-parameter"],
    ["--fast-paths none", "--fast-paths loss norm", "--no-bias-gelu-fusion"],
    ["--hidden-dropout 0.1", "--attention-dropout 0.1"],
    ["--make-vocab-size-divisible-by 1024"],
    ["--position-embedding-type rope --swiglu", "--architecture encoder-decoder"],
)
LAYOUTS = (
    ["--tensor-model-parallel-size 2", "--tensor-model-parallel-size 2 --sequence-parallel"],
    ["--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4"],
    ["--recompute-granularity full", "--checkpoint-activations"],
    ["--micro-batch-size 2", "--eval-global-batch-size 32"],
)
PRECISIONS = st.sampled_from(
    [
        (V100, "--fp16"),
        (V100, "--fp16 --no-accumulate-allreduce-grads-in-fp32"),
        (A100, "--bf16"),
        (A100, "--bf16 --grad-reduce-in-bf16"),
        (A100, "--seq-length 512"),
    ]
)


def assert_the_trainers_run(plan, name, nodes, words):
    """Compare the `Run` of `plan predict` with the trainer's, on a GPU that has all memory free."""
    with mock.patch.object(answers, "_listed", wraps=answers._listed) as listed:
        plan(f"predict --cluster {name} --nodes {nodes}", *words)
    job, cluster = listed.call_args.args[0][0].job, load_cluster(name)
    capability = (7, 0) if name == V100 else (8, 0)
    memory = (cluster.capacity, cluster.gpu_memory_gib * GIB)
    gpu = DeviceFacts(torch.device("cuda"), name, capability, *memory)
    flags = read_command_line(words)
    flags = flags.filled({"vocab_size": PRESETS[flags.preset or "tiny"].vocab_size}, {})
    resolved = resolve._fill(flags, None, None, nodes * cluster.gpus_per_node)
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
        _, run, choices = resolve._on_the_device(*resolved, None, gpu)
    predicted = Run(**{each.name: getattr(job, each.name) for each in dataclasses.fields(Run)})
    if job.kernel_is_implied:
        assert not choices.scores_fit
        predicted = dataclasses.replace(predicted, kernel="auto")
    assert predicted == run


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_shipped_job_is_predicted_as_the_trainer_runs_it(plan, tmp_path, path):
    nodes = int(re.search(r"--nodes=(\d+)", path.read_text())[1])
    for words in launches(path.read_text(), tmp_path):
        assert_the_trainers_run(plan, V100, nodes, words)
        answer = plan(f"search --nodes {nodes}", *words)
        assert answer["plans"][0]["sequence_parallel"] and not answer["not_modelled"]


@GENERATED
@given(PRECISIONS, one_of_each(*TRAINING, *LAYOUTS))
def test_a_command_line_is_predicted_as_the_trainer_runs_it(plan, precision, words):
    cluster, dtype = precision
    assert_the_trainers_run(plan, cluster, 2, f"--preset gpt3-1.3b {dtype} {words}".split())


def test_an_empty_command_line_takes_the_trainers_defaults(plan):
    assert_the_trainers_run(plan, V100, 1, [])


@GENERATED
@given(PRECISIONS, one_of_each(*TRAINING))
def test_the_flags_of_a_plan_give_that_plan_back(plan, precision, words):
    where = f"--cluster {precision[0]} --nodes 2"
    plans = plan(f"search {where} --top 3 --preset gpt3-2.7b {precision[1]} {words}")["plans"]
    assert plan(f"search {where} --top 1", *plans[0]["flags"])["plans"] == plans[:1]
    for each in plans:
        assert plan(f"predict {where}", *each["flags"])["plans"] == [each]


def test_a_written_job_passes_on_every_flag_and_gives_its_plan_back(plan, tmp_path):
    others = ["--lr", "1e-4", "--corpus", "0.5", "a --b $c", "0.5", "d" * 99, "--save-interval=7"]
    question = "search --top 1 --nodes 2 --preset gpt3-1.3b --optimizer sgd --block-size 4"
    answer = plan(question, *others, "--tokens", "1B", "--sbatch", tmp_path / "planned")
    script = (tmp_path / "planned").read_text()
    ((flags, *_),) = accepted(script, tmp_path)
    assert (flags.lr, flags.corpus, flags.save_interval) == (1e-4, others[3:7], 7)
    assert (flags.block_size, flags.sharding, flags.repeated) == (4, "none", ())
    (words,) = launches(script, tmp_path)
    assert plan("predict --nodes 2 --tokens 1B", *words)["plans"] == answer["plans"]


def test_the_ranks_of_a_rehearsal_are_the_launchers(plan):
    assert plan("predict --nodes 2 --nproc-per-node 2")["plans"][0]["gpus"] == 4


def test_the_layers_of_a_chunk_decide_the_chunks_of_each_pipeline(plan):
    words = "search --top 99 --nodes 2 --preset gpt3-1.3b --num-layers-per-virtual-pipeline-stage 3"
    found = {(each["pp"], each["chunks"]) for each in plan(words)["plans"]}
    assert len(found) > 1 and {pp * chunks for pp, chunks in found} == {8}


def test_sgd_is_searched_without_sharding(plan):
    for question in ("fewest", "strategy --nodes 2"):
        plans = plan(f"{question} --preset gpt3-2.7b --optimizer sgd")["plans"]
        assert {each["sharding"] for each in plans} == {"none"}


def test_what_is_not_modelled_is_named(plan, capsys):
    words = "predict --lr 1e-4 --objective ul2 --rampup-batch-size 4 4 99 --deterministic-mode"
    named = ["--objective", "--rampup-batch-size", "--deterministic-mode"]
    assert list(plan(f"{words} --no-masked-softmax-fusion")["not_modelled"]) == named
    assert cli.main(["plan", *words.split()]) == 0
    assert re.findall(r"^- (--\S+):", capsys.readouterr().out, re.MULTILINE) == named


def test_a_flag_that_the_trainer_would_not_take_is_refused(refusal):
    assert "did you mean --sequence-parallel" in refusal("search --sequence-paralel")
    assert "--num-experts is not supported" in refusal("search --num-experts 8")


def test_the_flags_that_are_modelled_need_no_torch():
    words = ["--preset", "gpt3-175b", "--fp16", "--sharding", "full", "--micro-batch-size", "1"]
    code = "import sys; from megatron_ext import cli; "
    code += "sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "plan", "predict", "--nodes", "128", *words]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)


@pytest.mark.parametrize("table", [SHAPE_FLAGS, MEGATRON_FLAGS], ids=["shape", "other"])
def test_the_flag_table_agrees_with_megatrons_parser(table):
    parser = FlagParser()
    add_flags(parser, table)
    for flag, options in table.items():
        ours, real = (each._option_string_actions[flag] for each in (parser, full_parser()))
        assert (ours.dest, ours.nargs, ours.const) == (real.dest, real.nargs, real.const), flag
        assert (ours.type or str) == (real.type or str), flag
        if "choices" in options:
            # Megatron has kinds of position that no `Shape` takes.
            others = set(real.choices) - set(ours.choices)
            assert set(ours.choices) <= set(real.choices) and others <= {"mrope", "yarn"}, flag
        if table is MEGATRON_FLAGS or "default" in options:  # a shape reads only the given flags
            assert ours.default == real.default, flag
