import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_ext.cli import main
from megatron_ext.doctor import judge, machine
from megatron_ext.doctor.facts import DetectedGpu, Facts, KernelCheck, NetworkLink, Stack
from megatron_ext.doctor.verdict import GET_CUDA_12, serves

V100 = DetectedGpu("Tesla V100-SXM2-32GB", 70, 32)
A100 = DetectedGpu("A100", 80, 80)
OLD = Stack("2.10.0", "12.8", torch_targets=["sm_70", "sm_80"], built=[70, 80, 90], stage="done")
NEW = Stack("2.14.1", "13.0", torch_targets=["sm_75", "sm_80"], built=[80, 90], stage="done")
FAULT = KernelCheck("tiled", "cuda", "fp16", fault="no kernel image")


def facts(stack, gpu=None, seen=True, **others):
    gpus = [gpu] * 4 if gpu else []
    stack = replace(stack, gpus=gpus if seen else [])
    others = {"versions": {"megatron-core": "0.21.0"}, "driver": "580.1"} | others
    return Facts(stack=stack, gpus=gpus, **others)


@pytest.mark.parametrize(
    ("case", "note"),
    [
        (facts(NEW), "No GPU"),
        (facts(NEW, driver_error="no driver"), "no driver"),
        (facts(OLD, V100), "--fp16"),
        (facts(OLD, V100, seen=False, environment={"CUDA_VISIBLE_DEVICES": ""}), "hides"),
        (
            facts(NEW, links=[NetworkLink("mlx5_0:1", "InfiniBand", "down", 10, True)]),
            "will use TCP",
        ),
    ],
)
def test_what_is_no_problem(case, note):
    problems, notes = judge(case)
    assert problems == []
    assert note in " ".join(notes)


@pytest.mark.parametrize(
    ("case", "what", "fix"),
    [
        (facts(replace(NEW, checks=[FAULT]), V100), "no code for the Tesla", "make TORCH=2.10.0"),
        (facts(NEW, V100, seen=False, driver="535.1"), "sm_70", "pip install torch==2.10.0"),
        (facts(Stack(error="gone"), V100, seen=False), "cannot be imported", "TORCH=2.10.0"),
        (facts(replace(OLD, built=[80, 90]), V100), "built for sm_80", "cuda-nvcc-impl=12.9"),
        (facts(replace(NEW, built=[]), A100), "no nvcc", "CUDA_HOME"),
        (facts(NEW, A100, seen=False, driver="535.1"), "too old for CUDA 13", "580"),
        (facts(OLD, V100, seen=False), "torch sees no GPU", "--gres"),
        (facts(OLD, DetectedGpu("P100", 60, 16)), "too old", "V100 or newer"),
        (facts(replace(OLD, checks=[FAULT]), V100), "tiled kernel fails", "--attention-kernel"),
        (facts(NEW, apex="unrelated package"), "web toolkit", "pip uninstall apex"),
        (facts(NEW, apex="Python only"), "CUDA extensions", "pip uninstall apex"),
        (facts(NEW, versions={"megatron-core": "0.16.1"}), "0.16.1", "megatron-core==0.21.0"),
    ],
)
def test_each_cause_gives_one_problem_with_its_fix(case, what, fix):
    (problem,), _ = judge(case)
    assert what in problem.what
    assert fix in problem.fix


def test_the_docs_give_the_same_commands():
    assert GET_CUDA_12 in (Path(__file__).parents[1] / "docs/install.md").read_text()


def test_the_verdict_on_a_build_is_the_one_that_training_reaches():
    from megatron_ext.ops.native import KernelUnavailableError, check_architecture

    for built in ([], [70, 80, 90], [80, 90], [70]):
        for sm in (60, 70, 75, 80, 86, 90, 120):
            try:
                check_architecture(divmod(sm, 10), built)
                runs = True
            except KernelUnavailableError:
                runs = False
            assert serves(sm, built, built[-1:]) == runs, (sm, built)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    "script",
    [
        f"echo '{V100.name}, 32768, 470.82.01, 7.0'",
        f"case $1 in *compute_cap) exit 2;; esac; echo '{V100.name}, 32510, 470.82.01'",
    ],
)
def test_nvidia_smi_old_and_new(tmp_path, monkeypatch, script):
    write(tmp_path, {"nvidia-smi": f"#!/bin/sh\n{script}"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert machine.find_gpus() == ([V100], "470.82.01")


@pytest.mark.parametrize(
    ("files", "state"),
    [
        ("apex/README.md", "absent"),
        ("apex/__init__.py", "unrelated package"),
        ("apex/__init__.py apex/multi_tensor_apply/__init__.py", "Python only"),
        ("apex/__init__.py apex/multi_tensor_apply/__init__.py amp_C.py", "compiled"),
    ],
)
def test_apex_is_told_from_its_namesake(tmp_path, monkeypatch, files, state):
    write(tmp_path, dict.fromkeys(files.split(), "raise ImportError"))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in ("apex", "amp_C"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert machine.find_apex() == state


def test_links_have_their_rates(tmp_path):
    write(tmp_path / "net", {"eth0/operstate": "up", "eth0/speed": "25000", "lo/operstate": "up"})
    port = {"rate": "100 Gb/sec (4X EDR)", "state": "4: ACTIVE", "link_layer": "InfiniBand"}
    write(tmp_path / "infiniband/mlx5_0/ports/1", port)
    assert machine.find_links(tmp_path) == [
        NetworkLink("eth0", "Ethernet", "up", 25),
        NetworkLink("mlx5_0:1", "InfiniBand", "active", 100, rdma=True),
    ]


@pytest.fixture
def plain_machine(tmp_path, monkeypatch):
    """No GPU and no tools, and the child process finds modules in `tmp_path` first."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def test_this_installation_is_sound(plain_machine, capsys):
    assert main(["doctor", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["problems"] == []
    assert figures["stack"]["auto"] == {"fp32, 128 tokens": "softmax", "fp32, 1024 tokens": "tiled"}


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("torch.py", "raise OSError('no libcudnn')", "torch cannot be imported: no libcudnn"),
        ("torch.py", "import os; os.kill(os.getpid(), 9)", "ended early: Killed"),
        (
            "sitecustomize.py",
            "import sys; sys.modules['megatron_ext.ops._cpu'] = None",
            "kernels cannot be loaded",
        ),
    ],
)
def test_a_broken_installation_is_still_reported(plain_machine, capsys, file, code, message):
    write(plain_machine, {file: code})
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert message in out and "pip install" in out and "Slurm" in out
