"""Training under plain srun, on a real Slurm."""

import json
import sys

import pytest
from launching import SMALL, steps

pytestmark = pytest.mark.cluster


def test_tasks_on_two_nodes_train_as_one_job(slurm, tmp_path, corpus):
    program = [sys.executable, "-m", "megatron_ext.pretrain", *SMALL.split(), "--corpus", corpus]
    result = slurm.run("srun", "--nodes=2", *program, "--run-dir", tmp_path, "--train-iters", 2)
    assert result.returncode == 0, result.stderr
    (start,) = json.loads((tmp_path / "run.json").read_text())["starts"]
    assert start["hosts"] == ["n1", "n2"]
    assert len(steps(tmp_path)) == 2
