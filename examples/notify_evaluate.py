"""Evaluate each new checkpoint, and add the figures to `evaluations.jsonl` in the run's folder.

    python examples/pretrain_sagpt.py ... \
        --notify "python examples/notify_evaluate.py --max-tokens 100000"

Its arguments go to `sagpt eval`. It runs beside the training, on the first node's CPUs, which suits
a small model. For a large one, have `sbatch` run the same command.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    event = json.load(sys.stdin)
    if event["event"] != "save":
        return
    sagpt = [sys.executable, "-m", "megatron_ext.cli"]
    result = subprocess.run(
        [*sagpt, "eval", event["checkpoint"], "--json", *sys.argv[1:]],
        stdout=subprocess.PIPE,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},  # training has filled the GPUs
    )
    if result.returncode:
        sys.exit(result.returncode)
    line = {"step": event["step"], "time": event["time"], **json.loads(result.stdout)}
    with Path(event["run"], "evaluations.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
