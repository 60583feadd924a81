"""The sbatch files that the planner writes, and those in examples/."""

import math
import re
import shlex
from dataclasses import replace

import pytest
from job_files import EXAMPLES, accepted, launches

from megatron_ext.planner import Question, load_cluster, rehearsal, search
from megatron_ext.planner.sbatch import job_script, rehearsal_script

V100 = load_cluster("v100-32gb-x4")


def crossings(flags, nodes, per_node):
    """The kinds of group that have ranks on two nodes, from each rank's coordinates."""
    sizes = {"tp": flags.tensor_model_parallel_size, "cp": flags.context_parallel_size}
    sizes["pp"] = flags.pipeline_model_parallel_size
    sizes["dp"] = nodes * per_node // math.prod(sizes.values())
    found, stride = set(), 1
    for name, size in sizes.items():
        for rank in range(nodes * per_node):
            if (rank - rank // stride % size * stride) // per_node != rank // per_node:
                found.add(name)
        stride *= size
    return found


def test_the_job_passes_on_the_winners_flags_and_the_users_words(plan, tmp_path):
    answer = plan("search --nodes 64 --tokens 3B --sbatch", tmp_path / "planned")
    script = (tmp_path / "planned").read_text()
    (words,) = launches(script, tmp_path, "--corpus", "my $(data)")
    assert shlex.join(answer["plans"][0]["flags"]) in shlex.join(words)
    steps = math.ceil(3e9 / 0.9 / (1536 * 2048))  # a tenth of the tokens are not scored
    assert words[-4:] == ["--train-iters", str(steps), "--corpus", "my $(data)"]
    assert "#SBATCH --nodes=64\n" in script


@pytest.mark.parametrize(
    ("cluster", "preset", "nodes", "fixed", "crossing"),
    [
        ("v100-32gb-x4", "gpt3-175b", 128, {}, {"pp", "dp"}),
        ("v100-32gb-x4", "gpt3-175b", 48, {}, {"pp"}),
        ("v100-32gb-x4", "llama3-8b", 16, {"tp": 4, "cp": 2, "pp": 4}, {"cp", "pp", "dp"}),
        ("v100-32gb-x4", "gpt3-1.3b", 1, {"tp": 2, "pp": 2}, set()),
        ("v100-32gb-x4", "gpt3-1.3b", 3, {"tp": 1, "pp": 3, "chunks": 2}, {"pp", "dp"}),
        ("v100-32gb-x4", "gpt3-13b", 16, {"tp": 8, "pp": 1, "sharding": "full"}, {"tp", "dp"}),
        (
            "h200-141gb-x8",
            "llama3-70b",
            16,
            {"tp": 4, "cp": 1, "pp": 2, "optimizer": "adafactor"},
            {"dp"},
        ),
    ],
)
def test_the_trainer_takes_both_files_and_the_same_traffic_crosses_nodes(
    tmp_path, cluster, preset, nodes, fixed, crossing
):
    (best,) = search(Question(load_cluster(cluster), preset, **fixed), nodes)
    (real,) = accepted(job_script(best), tmp_path)
    small = list(accepted(rehearsal_script(best), tmp_path))
    assert crossings(*real) == crossing == set().union(*(crossings(*each) for each in small))
    for name in ("optimizer", "sharding", "fp16", "accumulate_allreduce_grads_in_fp32"):
        assert {flags.values[name] for flags, *_ in small} == {real[0].values[name]}
    assert {nodes for _, nodes, _ in small} == {min(nodes, 2)}
    assert rehearsal.small_jobs(best.job)[0].shape.swiglu == preset.startswith("llama")


def test_dearer_saves_are_rarer_and_the_disk_holds_all_that_is_kept():
    usual, slow = (search(Question(replace(V100, storage_gbit=gbit)), 128)[0] for gbit in (40, 0.4))
    assert slow.saves().save_interval == 100 * usual.saves().save_interval
    saves, steps = usual.saves(), usual.steps()
    assert saves.checkpoint_bytes == 12 * usual.job.shape.parameter_count()
    assert saves.pause_seconds < 0.05 * saves.save_interval * usual.time.seconds
    saved = range(saves.save_interval, steps + 1, saves.save_interval)
    # Three stay, pruning spares three more, and one is being written.
    kept = {*saved[-7:], *(step for step in saved if step % saves.milestone_interval == 0)}
    assert len(kept) > 8 and saves.disk_bytes == len(kept) * saves.checkpoint_bytes
    for each in (usual, slow):  # an exit waits for two saves, within the most that Slurm takes
        warning = int(re.search(r"USR1@(\d+)", job_script(each))[1])
        assert warning >= min(2 * each.saves().save_seconds, 2**16 - 1)


def test_another_length_keeps_the_tokens_a_step_or_says_that_it_does_not(plan):
    def ask(words):
        answer = plan(f"search --top 1 --preset gpt3-1.3b --nodes 2 {words}")
        says = any(line.startswith("A step has") for line in answer["assumptions"])
        return answer["plans"][0]["step_tokens"], says

    assert ask("--seq-length 8192") == ask("") == (2**20, False)
    assert ask("--seq-length 8192 --global-batch-size 1024") == (2**23, True)
    assert ask("--seq-length 3000")[1]


def test_many_micro_batches_are_summed_in_fp32_which_takes_memory(plan):
    words = "search --top 1 --nodes 128 --pipeline-model-parallel-size 32 --sharding optimizer"
    flag = "--accumulate-allreduce-grads-in-fp32"
    (usual,), declined = plan(words)["plans"], plan(words, flag.replace("--", "--no-", 1))
    assert flag in usual["flags"] and flag not in declined["plans"][0]["flags"]
    assert usual["memory_gib"]["gradients"] == 2 * declined["plans"][0]["memory_gib"]["gradients"]
    assert flag.replace("--", "--no-", 1) in declined["plans"][0]["flags"]
    assert any("summed in fp16" in line for line in declined["assumptions"])
    assert flag not in plan("search --preset gpt3-125m --nodes 8")["plans"][0]["flags"]


@pytest.mark.parametrize(
    ("layout", "is_named"),
    [
        (
            "128 --pipeline-model-parallel-size 32 --micro-batch-size 1 "
            "--recompute-granularity none",
            False,
        ),
        ("44 --pipeline-model-parallel-size 2 --micro-batch-size 1 --sharding full", True),
    ],
)
def test_the_flags_name_a_kernel_only_if_the_trainer_could_pick_a_tight_one(plan, layout, is_named):
    best, *_ = plan(f"search --tensor-model-parallel-size 4 --nodes {layout}")["plans"]
    assert (best["attention_kernel"], "--attention-kernel" in best["flags"]) == ("tiled", is_named)


def test_the_pipeline_examples_are_the_planners(plan, tmp_path):
    plan("search --nodes 128 --sbatch", tmp_path / "job", "--rehearsal", tmp_path / "small")
    renamed = (tmp_path / "job").read_text().replace("name=gpt3-175b", "name=gpt3-175b-pipeline")
    assert (EXAMPLES / "gpt3-175b-pipeline.sbatch").read_text() == renamed
    assert (EXAMPLES / "rehearsal-pipeline.sbatch").read_text() == (tmp_path / "small").read_text()


def test_the_fully_sharded_example_fits_and_saves_as_planned(plan, tmp_path):
    text = (EXAMPLES / "gpt3-175b.sbatch").read_text()
    names = "preset|micro|tensor|sharding|recompute|attention"
    fixed = re.findall(rf"--(?:nodes=|(?:{names})\S* )[\w-]+", text)
    (found,) = plan(f"search {' '.join(fixed)} --pipeline-model-parallel-size 1")["plans"]
    assert found["verdict"] == "fits" and found["sharding"] == "full"
    ((flags, *_),), saves = accepted(text, tmp_path), found["checkpoints"]
    assert flags.save_interval == saves["save_interval"]
    assert flags.save_retain_interval == saves["milestone_interval"]
    slowest = found["step_seconds_range"][1] + 2 * saves["save_seconds"]
    assert slowest < int(re.search(r"USR1@(\d+)", text)[1])


def test_every_example_asks_for_the_nodes_memory():
    texts = [path.read_text() for path in EXAMPLES.parent.rglob("*.sbatch")]
    assert len(texts) > 7 and all("#SBATCH --mem=0\n" in text for text in texts)


def test_the_fewest_nodes_come_with_a_much_faster_count_and_a_dry_run(plan):
    figures = plan("search --top 1 --corpus data/mine")
    assert any("times as fast on 48" in line for line in figures["assumptions"])
    start = "sagpt launch --dry-run --cluster v100-32gb-x4 --nodes 44"
    flags = " ".join(figures["plans"][0]["flags"])
    assert figures["dry_run"] == f"{start} {flags} --corpus data/mine"
