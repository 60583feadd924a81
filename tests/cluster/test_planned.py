"""A job and a rehearsal that the planner wrote, unedited, on a real Slurm."""

import json
from pathlib import Path

import pytest
from launching import steps

from megatron_ext import cli

pytestmark = pytest.mark.cluster
CLUSTER = (Path(__file__).parents[2] / "examples/planner/v100-135gbit.toml").read_text()


def run_planned(slurm, folder, gpus, question):
    """Submit what the question's last flag writes. Return the run and its starts' summaries."""
    (folder / "cluster.toml").write_text(CLUSTER.replace("node = 4", f"node = {gpus}"))
    words = ["--cluster", str(folder / "cluster.toml"), *question.split(), str(folder / "job")]
    assert cli.main(["plan", "search", *words]) == 0
    job = slurm.submit("job", cwd=folder)
    assert slurm.wait(job) == "COMPLETED", (folder / f"slurm-{job}.out").read_text()
    (run,) = (folder / "runs").iterdir()
    return run, [start["summary"] for start in json.loads((run / "run.json").read_text())["starts"]]


def test_a_planned_job_runs_on_two_nodes(slurm, tmp_path):
    question = """--preset llama3-8b --num-layers 2 --hidden-size 64 --num-attention-heads 16
        --ffn-hidden-size 64 --vocab-size 512 --seq-length 16 --global-batch-size 64 --tokens 3072
        --optimizer adafactor --micro-batch-size 1 --pipeline-model-parallel-size 2 --nodes 2"""
    run, (summary,) = run_planned(slurm, tmp_path, 1, f"{question} --sbatch")
    assert "--accumulate-allreduce-grads-in-fp32" in (tmp_path / "job").read_text()
    assert [line["step"] for line in steps(run)] == [1, 2, 3, 4]  # three score too few tokens
    assert (summary["exports"], summary["placement"]) == (
        "as transformers' llama",
        "2 nodes, PP across nodes",
    )
    assert (run / "checkpoints/iter_0000004").is_dir()


def test_a_rehearsal_takes_the_pipeline_and_then_the_replicas_across_nodes(slurm, tmp_path):
    question = """--preset gpt3-1.3b --nodes 4 --tensor-model-parallel-size 1 --sharding full
        --pipeline-model-parallel-size 4 --num-virtual-stages-per-pipeline-rank 2 --rehearsal"""
    run, summaries = run_planned(slurm, tmp_path, 2, question)
    assert [line["step"] for line in steps(run)] == [1, 2, 3, 4]
    assert [summary["placement"] for summary in summaries] == [
        "2 nodes, PP across nodes",
        "2 nodes, PP inside a node, DP across nodes",
    ]
