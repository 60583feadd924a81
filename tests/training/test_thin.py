"""A training run loads the library and the trainer, and of the tools only the memory model."""

import json
import subprocess
import sys
from pathlib import Path

from launching import SMALL

import megatron_ext

TOOLS = ("bench", "cli", "doctor", "dry_run", "inference", "report", "simulation")
MOST_PLANNER_LINES = 1000
# A process of its own, since the tests' forked ranks have imported more. It stands for an install
# without the extras.
PROGRAM = """
import json, sys
sys.modules |= dict.fromkeys(["lm_eval", "pyarrow", "safetensors", "transformers"])
from megatron_ext.pretrain import main
assert main(sys.argv[2:]) == 0
json.dump({name: getattr(module, "__file__", None) for name, module in sys.modules.items()
           if name.startswith(("megatron_ext", "deepspeed"))}, open(sys.argv[1], "w"))
"""


def test_a_run_loads_no_tool_no_other_engine_and_little_of_the_planner(tmp_path, corpus):
    flags = f"{SMALL} --train-iters 1 --corpus {corpus} --run-dir {tmp_path / 'run'}".split()
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "loaded", *flags], check=True)
    loaded = json.loads((tmp_path / "loaded").read_text())
    assert "megatron_ext.training.step" in loaded
    assert not [name for name in loaded if name.split(".")[1:2] in ([tool] for tool in TOOLS)]
    assert not [name for name in loaded if "deepspeed" in name]
    planner = [file for name, file in loaded.items() if name.startswith("megatron_ext.planner")]
    lines = sum(len(Path(file).read_text().splitlines()) for file in planner)
    assert 0 < lines <= MOST_PLANNER_LINES
    assert all((Path(megatron_ext.__file__).parent / tool).is_dir() for tool in TOOLS)
