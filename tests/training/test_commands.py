"""The commands as users type them, in new processes."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launching import SMALL, free_port, records, steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain_sagpt.py"


def test_torchrun_trains_on_the_built_in_corpus(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    command = [*torchrun, "--nproc-per-node=2", EXAMPLE, "--train-iters=10", "--eval-interval=5"]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=on_cpu, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Loading torch") and result.stdout.count("Loading") == 1
    assert len(result.stdout.splitlines()) < 25 and "\r" not in result.stdout
    for text in ("parameters", "prefix uniform", "DP 2", "kernel", "tokens/s", "validation loss"):
        assert text in result.stdout

    run = tmp_path / "runs" / "tiny"
    lines = steps(run)
    assert [line["step"] for line in lines] == list(range(1, 11))
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
    assert {"grad_norm", "lr", "target_tokens", "tokens_per_second"} <= lines[0].keys()
    assert [line["step"] for line in records(run) if "valid_loss" in line] == [5, 10]
    assert len((run / "train.log").read_text().splitlines()) > 500
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert events.Scalars("lm loss")[-1].value == pytest.approx(lines[-1]["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path, corpus):
    terminal, other_end = pty.openpty()
    command = [sys.executable, "-m", "megatron_ext.pretrain", *SMALL.split(), "--corpus", corpus]
    subprocess.run(command, cwd=tmp_path, stdout=other_end, check=True)
    assert re.search(
        r"step 8/8 \|.*\| loss [\d.]+ +[\d,]+ tokens/s", os.read(terminal, 2**16).decode()
    )


@pytest.mark.long
def test_the_demo_beats_the_unigram_entropy(tmp_path):
    command = [sys.executable, "-m", "megatron_ext.cli", "demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    entropy = float(re.search(r"without context: ([\d.]+)", result.stdout)[1])
    assert records(tmp_path / "runs" / "demo")[-1]["valid_loss"] < entropy - 0.75
    assert 5 < result.stdout.count("«") < 40
    assert re.search(r"Sample: Return a new list containing.{10}", result.stdout, re.DOTALL)
    assert re.search(r"(\d+) of \1 greedy texts are as before", result.stdout)
    assert float(re.search(r"writes ([\d.]+) tokens a pass", result.stdout)[1]) > 1.15


@pytest.mark.slow
def test_export_prints_none_of_megatrons_notices(tmp_path):
    source = Path(__file__).parents[1] / "fixtures" / "v1" / "run"
    command = [sys.executable, "-m", "megatron_ext.cli", "export", source, "--output=out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Loading torch and Megatron, then converting")
