"""Inductor and Triton build the fusions for a V100 in fp16. The kernels are compiled, never run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from megatron_ext.config.fast_paths import EAGER_PATHS, FAST_PATHS, WITHOUT_COMPILER

pytestmark = pytest.mark.slow

SHARED_BYTES = 96 * 1024  # the most that a V100 gives to one block
# The forward and backward graphs of each check. The loss has a hand-written backward pass, so its
# graphs are the statistics and the gradient, each of a whole chunk and of the one with padding.
GRAPHS = {
    "gpt3-175b:activation": (1, 1),
    "gpt3-175b:norm": (3, 3),
    "gpt3-175b:loss": (4, 0),
    "llama3-8b:activation": (1, 1),
    "llama3-8b:norm": (2, 2),  # a sum without a bias is one operator, and is not compiled
    "llama3-8b:rotary": (1, 1),
}


def compile_for_v100(cases, **environment):
    script = Path(__file__).with_name("compiling_for_v100.py")
    environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, script, *cases],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def compiled():
    return compile_for_v100(GRAPHS)


def test_auto_offers_a_v100_every_path_and_each_fusion_is_compiled_here(compiled):
    assert compiled["auto"] == list(FAST_PATHS)
    assert {case.split(":")[1] for case in GRAPHS} == set(EAGER_PATHS) - set(WITHOUT_COMPILER)


@pytest.mark.parametrize("case", GRAPHS)
def test_every_kernel_compiles_for_sm_70(compiled, case):
    assert compiled[case]["warnings"] == []
    graphs = compiled[case]["graphs"]
    directions = [graph["is_backward"] for graph in graphs]
    assert (directions.count(False), directions.count(True)) == GRAPHS[case]
    assert all(graph["kernels"] for graph in graphs)
    for kernel in (kernel for graph in graphs for kernel in graph["kernels"]):
        assert kernel["target"] == "sm_70" and kernel["has_machine_code"], kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES, kernel


def test_a_fusion_that_does_not_compile_is_named_and_left_out():
    ptxas = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas-blackwell"
    if not ptxas.exists() or b"release 12" in subprocess.check_output([ptxas, "--version"]):
        pytest.skip("this Triton has no ptxas of CUDA 13, which refuses sm_70")
    case = "gpt3-175b:activation"
    result = compile_for_v100([case], TRITON_PTXAS_PATH=str(ptxas))[case]
    (warning,) = result["warnings"]
    assert result["sound"] == []
    assert warning.startswith("the fast path activation failed its check")
    assert "sm_70" in warning and warning.endswith("using plain torch")
