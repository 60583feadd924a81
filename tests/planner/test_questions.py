"""The questions, asked through the command."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_ext import cli
from megatron_ext.config.presets import PRESETS
from megatron_ext.planner import Question, load_cluster, scaling_law, search
from megatron_ext.planner.hardware import PROFILES
from megatron_ext.planner.layouts import smallest_jobs
from megatron_ext.planner.memory import peak_memory, verdict
from megatron_ext.planner.sweeps import HEAD_SIZE, fewest_nodes

ROOT = Path(__file__).parents[2]
V100 = load_cluster("v100-32gb-x4")
MANUAL = (ROOT / "docs/planning.md").read_text()
# A command in a block of its own, then a table with the speed of each of its rows.
ANSWERS = re.findall(r"```sh\nsagpt plan ([^\n]+)\n```\n\n((?:\|.*\n)+)", MANUAL)


def test_no_torch_is_imported():
    code = "from megatron_ext import cli; cli.main(['plan', 'largest']); import sys; "
    code += "sys.exit(bool({'torch', 'megatron', 'numpy'} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "These are predictions" in result.stdout


@pytest.mark.parametrize("name", PROFILES)
def test_all_layouts_offered_are_valid_fit_and_are_ranked(name):
    question = Question(load_cluster(name), "gpt3-6.7b")
    plans = search(question, 6, top=10**6)
    assert search(question, 6, top=3) == plans[:3]
    speeds = [plan.tokens_per_second for plan in plans]
    assert len(plans) > 3 and speeds == sorted(speeds, reverse=True)
    for plan in plans:
        assert plan.verdict == "fits" and not plan.job.layout.problems(plan.job.shape, 1024)
        assert 2048 <= plan.job.layout.global_batch_size <= 2048 * 1.1


@pytest.mark.parametrize("preset", PRESETS)
def test_the_count_is_the_presets(plan, preset):
    """tests/test_presets.py holds that one to the real model's."""
    (found,) = plan("search --top 1 --nodes 1 --preset", preset)["plans"]
    assert found["parameters"] == PRESETS[preset].shape().parameter_count()


def test_no_fewer_nodes_hold_the_model():
    question = Question(V100, "gpt3-13b")
    fewest = fewest_nodes(question)
    assert fewest.verdict == "fits"
    assert all(search(question, n)[0].verdict != "fits" for n in range(1, fewest.job.nodes))


def test_the_next_larger_model_does_not_fit(plan):
    (largest,) = plan("largest")["plans"]
    layers = largest["shape"]["num_layers"] + 1
    heads = layers + -layers % 4
    shape = f"--num-layers {layers} --num-attention-heads {heads} --hidden-size {heads * HEAD_SIZE}"
    (larger,) = plan(f"search --top 1 --nodes 1 {shape}")["plans"]
    assert largest["verdict"] == "fits" != larger["verdict"]


def test_the_shortfall_is_what_would_make_it_fit():
    (closest,) = search(Question(V100), 8)
    for share, fits in ((0.99, False), (1.02, True)):
        roomier = replace(V100, gpu_memory_gib=32 + share * closest.missing_gib)
        assert search(Question(roomier), 8)[0].fits == fits


def test_the_winner_is_tight_only_when_nothing_else_fits():
    question, verdicts = Question(V100, "gpt3-13b"), []
    for gib in range(6, 24, 2):
        smaller = replace(question, cluster=replace(V100, gpu_memory_gib=gib))
        plans = search(smaller, 6, top=3)
        jobs = [replace(job, kernel="tiled") for job in smallest_jobs(smaller, 6)]
        is_possible = any(verdict(job, peak_memory(job)) == "fits" for job in jobs)
        assert {plan.verdict == "fits" for plan in plans} == {is_possible}
        verdicts.append(plans[0].verdict)
    assert list(dict.fromkeys(verdicts)) == ["does not fit", "tight", "fits"]


def test_a_faster_tight_layout_is_named_and_not_taken(plan):
    answer = plan("search --nodes 64")
    assert answer["plans"][0]["verdict"] == "fits"
    assert any(line.startswith("A tight layout would be") for line in answer["assumptions"])


def test_a_long_row_is_split_where_nothing_else_holds_it(plan):
    words = (
        "search --top 1 --cluster h100-80gb-x8 --preset llama3-8b --nodes 8 --seq-length 1000000"
    )
    (whole,) = plan(f"{words} --global-batch-size 8 --context-parallel-size 1")["plans"]
    (split,) = plan(f"{words} --global-batch-size 8")["plans"]
    assert whole["verdict"] != "fits" and split["verdict"] == "fits" and split["cp"] > 1


def test_adafactor_needs_fewer_nodes_and_less_disk(plan):
    adam, adafactor = (
        plan("fewest --optimizer", name)["plans"][0] for name in ("adam", "adafactor")
    )
    assert adafactor["nodes"] < adam["nodes"]
    assert adafactor["checkpoints"]["checkpoint_bytes"] == 4 * adam["parameters"]


def test_recomputation_and_a_fused_kernel_save_activations():
    job = search(Question(V100, "gpt3-1.3b", sizes={"vocab_size": 128}, pp=1), 1)[0].job
    choices = [("none", "softmax"), ("selective", "softmax"), ("none", "tiled"), ("full", "tiled")]
    jobs = [replace(job, recompute=name, kernel=kernel) for name, kernel in choices]
    sizes = [peak_memory(job).activations for job in jobs]
    assert sizes == sorted(set(sizes), reverse=True)


def test_days_follow_from_tokens_and_tokens_from_the_loss(plan):
    budget, target = plan("days --nodes 64 --tokens 1.5T --loss 2")["plans"]
    assert budget["days"] == pytest.approx(1.5e12 / 0.9 / budget["tokens_per_second"] / 86400)
    assert budget["gpu_hours"] == pytest.approx(budget["days"] * 24 * 256)
    assert budget["days_range"][0] < budget["days"] < budget["days_range"][1]
    assert target["loss"] == pytest.approx(2)
    # The law's own optimum is near 20 tokens a parameter.
    losses = {r: scaling_law.loss_after(1e10 / r**0.5, 1e10 * r**0.5) for r in (5, 20, 80)}
    assert min(losses, key=losses.get) == 20


def test_the_manual_answers_every_question():
    asked = {command.split()[0] for command, _ in ANSWERS}
    assert asked >= {"largest", "fewest", "scaling", "days", "network", "strategy"}


@pytest.mark.parametrize(("command", "table"), ANSWERS, ids=[c.split()[0] for c, _ in ANSWERS])
def test_the_manuals_figures_are_the_planners(plan, monkeypatch, command, table):
    monkeypatch.chdir(ROOT)
    for row in plan(command.partition(" --chart")[0])["plans"]:
        shown = f"{row['tokens_per_second']:,.0f}" if row["fits"] else f"{row['missing_gib']:.1f}"
        assert f" {shown} " in table


def test_a_clusters_name_stays_text_in_the_chart(tmp_path, capsys):
    path = tmp_path / r"$\nonsense$.toml"
    path.write_text((ROOT / "examples/planner/v100-135gbit.toml").read_text())
    words = ["--nodes", "8", "48", "64", "--cluster", str(path), "--chart", str(tmp_path / "c.svg")]
    assert cli.main(["plan", "scaling", *words]) == 0
    assert "GiB short" in capsys.readouterr().out
    assert r"$\nonsense$" in (tmp_path / "c.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("search --nodes 0", "whole number"),
        ("search --cluster mine", "neither a file nor"),
        ("search --preset gpt4", "unknown preset"),
        ("search --bf16", "no bf16"),
        ("search --attention-kernel triton", "needs an A100"),
        ("search --adafactor-beta1 0.9", "needs --optimizer adafactor"),
        ("search --engine deepspeed --accumulate-allreduce-grads-in-fp32", "DeepSpeed"),
        ("search --seq-length 2048 --max-position-embeddings 1024", "must not exceed"),
        ("search --nodes 64 --context-parallel-size 5", "--context-parallel-size 5"),
        ("search --architecture encoder-decoder --context-parallel-size 2", "has no --context"),
        ("search --encoder-num-layers 2", "needs --architecture encoder-decoder"),
        ("search --engine deepspeed --optimizer adafactor", "has no --optimizer adafactor"),
        ("search --swiglu --squared-relu", "choose one of"),
        ("search --norm-epsilon nan", "above 0"),
        ("search --optimizer sgd --sharding full", "needs --sharding none"),
        ("search --optimizer sgd --use-distributed-optimizer", "needs --sharding none"),
        ("search --sharding none --use-distributed-optimizer", "contradicts"),
        ("search --fp16 --bf16", "choose one of --fp16"),
        ("search --hidden-dropout 1", "must lie in [0, 1)"),
        ("search --attention-kernel tiled --attention-dropout 0.1", "has no --attention-dropout"),
        ("search --nodes 8 --num-layers-per-virtual-pipeline-stage 5", "layers of a stage"),
        ("search --recompute-method block", "cannot model --recompute-method block"),
        ("search --decoder-last-pipeline-num-layers 2", "cannot model --decoder-last"),
        ("search --deepspeed --deepspeed_config a.json", "cannot model --deepspeed-config"),
        ("search --lr", "expected one argument"),
        ("search --fp16 64", "does not take 64"),
        ("largest --num-layers 2", "does not take --num-layers"),
        ("strategy --nodes 2 --sharding full", "does not take --sharding"),
        ("predict --load somewhere", "give that as --model"),
        ("predict --tensor-model-parallel-size 3", "nearest valid: 2 or 4"),
        ("search --model nowhere", "does not exist"),
        ("search --tokens many", "positive number"),
        ("search --nodes 64 --pipeline-model-parallel-size 5", "nearest valid: 4 or 6"),
        ("search --nodes 8 --sbatch job", "nothing fits, by"),
        ("days --nodes 64 --loss 1.5", "never get below"),
        ("scaling --nodes 64 --chart chart.doc", "must end in .png"),
        ("runs missing.csv", "No such file"),
    ],
)
def test_a_mistake_is_named(refusal, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(words)
    assert not list(tmp_path.iterdir())


def test_a_layout_that_does_not_fit_shows_no_days(capsys):
    assert cli.main(["plan", "search", "--nodes", "1"]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "GiB short" in line]
    assert row.endswith("GiB short")
