"""Run a script on a simulated GPU, and print what each rank saw of it.

torchrun --nproc-per-node 2 -m megatron_ext.simulation V100 examples/pretrain_sagpt.py --fp16
"""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from megatron_ext.simulation import simulate
from megatron_ext.simulation.gpu import MODELS


def main() -> None:
    parser = argparse.ArgumentParser("python -m megatron_ext.simulation", description=__doc__)
    parser.add_argument("gpu", choices=MODELS)
    parser.add_argument("script")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gpu = simulate(args.gpu)
    sys.argv = [args.script, *args.flags]
    try:
        runpy.run_path(args.script, run_name="__main__")
    finally:
        print(
            f"{gpu.name}, rank {os.environ.get('RANK', 0)}: {gpu.operators.total():,} operators, "
            f"{gpu.waits.total():,} waits, at most {gpu.memory.peak_bytes / 2**30:.2f} GiB",
            file=sys.stderr,
        )
        if gpu.faults:  # the script may have caught the exception, as a start-up check does
            sys.exit("\n".join(gpu.faults))


if __name__ == "__main__":
    main()
