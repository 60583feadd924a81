"""The README's training command takes its tuned path on both simulated GPUs, under torchrun."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from launching import free_port, steps

ROOT = Path(__file__).parents[2]
# The preset keeps its width and heads. Four ranks of all its layers would need 50 GB of memory.
SHORTER = """--num-layers 1 --seq-length 128 --global-batch-size 4 --train-iters 2 --eval-iters 0
    --muon-num-ns-steps 1"""


def readme_command():
    text = (ROOT / "README.md").read_text().replace("\\\n", " ")
    return shlex.split(re.search(r"^torchrun .*--preset.*", text, re.MULTILINE)[0], comments=True)


@pytest.mark.parametrize(
    ("gpu", "precision", "kernels"),
    [
        pytest.param("V100", "--fp16", {"softmax", "tiled"}, marks=pytest.mark.slow),
        # Timing `triton` in the interpreter takes minutes.
        pytest.param("H100", "--bf16", {"triton", "softmax", "tiled"}, marks=pytest.mark.long),
    ],
)
def test_the_readmes_command_runs_tuned(tmp_path, corpus, gpu, precision, kernels):
    script = "examples/pretrain_sagpt.py"
    replacements = {
        "torchrun": f"{sys.executable} -m torch.distributed.run --master-port {free_port()}",
        script: f"-m megatron_ext.simulation {gpu} {script}",
        "data/mine": str(corpus),
        "runs/mine": str(tmp_path),
        "--bf16": precision,
    }
    command = " ".join([*(replacements.get(word, word) for word in readme_command()), SHORTER])
    result = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True, timeout=900)
    output = result.stdout + result.stderr
    assert result.returncode == 0 and "failed its check" not in output, output[-6000:]
    assert f"4 x simulated {gpu}, {precision[2:]}, nccl" in output
    assert "fast paths optimizer, weight-gradients, loss, activation, norm" in output
    assert "GiB of free memory" in output
    assert set(re.findall(r"(\w+) [\d.]+ ms", output)) == kernels
    assert [0 < line["grad_norm"] < 1e3 for line in steps(tmp_path)] == [True, True]
