"""`make gpu-check`: tests, a short training run and benchmarks on this GPU, in one report."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_ext.bench import timing
from megatron_ext.util.metrics import FILE, read_metrics

ROOT = Path(__file__).parents[1]
FLEX_TARGETS = {"32 12 1024 64": 1.4, "16 16 1024 128": 1.4, "2 16 8192 128": 1.0}
Verdicts = Iterator[tuple[bool, str]]


def python(*arguments: str) -> str:
    result = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError((result.stdout + result.stderr)[-4000:])
    return result.stdout


def bench(*arguments: str) -> Any:
    return json.loads(python("megatron_ext.cli", "bench", *arguments, "--json"))


def _pytest(*arguments: str) -> Verdicts:
    output = python("pytest", "-q", "-m", "not slow and not long", *arguments)
    yield True, output.strip().splitlines()[-1]


def kernels(small: bool) -> Verdicts:
    names = ["selfcheck"] + ["cuda", "attention", "triton", "tiled", "cross_entropy"] * (not small)
    return _pytest(*(f"tests/ops/test_{name}.py" for name in names))


def layouts(small: bool) -> Verdicts:
    """Against one process, the fast paths against the plain ones, and an exact resume. Where
    there is one card, the ranks share it."""
    files = [f"tests/training/test_{name}.py" for name in ("layouts", "fast_paths")] * (not small)
    return _pytest(*files, "tests/training/test_resume.py::test_resuming_is_exact")


def training(small: bool) -> Verdicts:
    """Each kernel that `auto` may take, in 16 bits, against the reference in fp32."""
    from megatron_ext.ops.kernels import Workload, rank_kernels

    device = timing.default_device()
    dtype = timing.dtypes(device)[1]
    flags = [
        "--seq-length=512",
        "--global-batch-size=2",
        "--eval-iters=0",
        "--fast-paths=none",
        "--reset-attention-mask",
    ]
    flags.append("--train-iters=2" if small else "--train-iters=10")
    names = [name for name, _ in rank_kernels("auto", Workload(device, dtype, 32, queries=512))]
    expected: list[float] = []
    for kernel in ["reference", *names]:
        precision = [] if kernel == "reference" else [f"--{timing.DTYPE_NAMES[dtype]}"]
        with tempfile.TemporaryDirectory() as folder:
            python(
                "megatron_ext.pretrain",
                *flags,
                *precision,
                f"--attention-kernel={kernel}",
                f"--run-dir={folder}",
            )
            lines = read_metrics(Path(folder, FILE))
        figures = [line[name] or 0.0 for line in lines for name in ("loss", "grad_norm")]
        if expected:
            error = max(abs(a / b - 1) for a, b in zip(figures, expected, strict=True))
            yield (
                error < 0.05,
                f"{kernel}: loss and gradient norm within {error:.1e} of fp32 (bound 5e-2)",
            )
        expected = expected or figures


def softmax(small: bool) -> Verdicts:
    for row in bench("softmax", "--shape", *("1 2 64 64" if small else "16 12 1024 1024").split())[
        "rows"
    ]:
        share = row["copy_bandwidth_share"]
        yield (
            share >= 0.85,
            f"{row['mask']}, {row['dtype']}: {share:.0%} of copy bandwidth (target 85%)",
        )


def attention(small: bool) -> Verdicts:
    for shape, target in {"1 2 64 16": 1}.items() if small else FLEX_TARGETS.items():
        for row in bench("attention", "--shape", *shape.split())["rows"]:
            times, case = row["milliseconds"], f"{shape}, {row['mask']}, {row['dtype']}"
            if "flex" in times:
                ratio = times["flex"] / times["triton"]
                yield ratio >= target, f"{case}: triton is {ratio:.2f}x flex (target {target}x)"
            if row["mask"] == "four documents" and " 1024 " in shape:
                ratio = times["tiled"] / times["softmax"]
                yield ratio <= 2, f"{case}: tiled takes {ratio:.2f}x softmax's time (at most 2x)"


def step(small: bool) -> Verdicts:
    for preset in ["tiny"] if small else ["gpt3-125m", "gpt3-1.3b"]:
        whole = bench("step", "--preset", preset, "--only=whole-step")["whole_step"]
        speed, ratio = whole["tokens_per_second"]["ours"], whole["speedup"]
        yield ratio >= 1, f"{preset}: {speed:,.0f} tokens/s, {ratio:.2f}x compiled (target 1x)"


def section(check: Callable[[bool], Verdicts], small: bool) -> tuple[bool, str]:
    began = time.monotonic()
    try:
        verdicts = list(check(small))
    except RuntimeError as error:
        verdicts = [(False, f"failed\n\n```\n{error}\n```")]
    lines = "".join(f"- {'ok' if met else '**MISSED**'}: {text}\n" for met, text in verdicts)
    return all(
        met for met, _ in verdicts
    ), f"## {check.__name__} ({time.monotonic() - began:.0f} s)\n\n{lines}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.rehearse):
        print("error: torch sees no GPU here: `sagpt doctor` says why", file=sys.stderr)
        return 2
    report = [f"# {timing.hardware_name(timing.default_device())}, torch {torch.__version__}\n"]
    passed = True
    for check in (kernels, layouts, training, softmax, attention, step):
        met, text = section(check, args.rehearse)
        passed &= met
        print(text, flush=True)
        report.append(text)
        args.output.write_text("\n".join(report))
    print(f"Wrote {args.output}")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
