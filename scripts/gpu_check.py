"""Run training, tests and benchmarks on this GPU, and write one report (`make gpu-check`).

What matters most comes first. It takes five minutes, and a slow host gets the time that it needs.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from check_runner import Check, Commands, Runner, Verdicts, exit_on_signals

from megatron_ext.util.metrics import FILE, Record, read_metrics

LATER_SECONDS = 1800  # for each check after the first five minutes
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=1",
)
# This is the README's model at its real widths. All of its layers and rows would take minutes to
# save and to step, and the built-in text has a small vocabulary of its own.
MODEL = ("--preset=gpt3-1.3b", "--num-layers=2", "--global-batch-size=16", "--vocab-size=50257")
SMALL_MODEL = ("--num-layers=2", "--global-batch-size=4", "--fast-paths=all")
STEPS = ("--train-iters=4", "--save-interval=2", "--eval-iters=1")
REFERENCE = (
    "--attention-kernel=reference",
    "--fast-paths=none",
    "--micro-batch-size=2",
    "--no-save-optim",
)
FAST_PATHS = ("optimizer", "weight-gradients", "loss", "activation", "norm")  # GPT-3 has no rotary
# How many times as fast as the compiled peer a step must be, by preset and flags.
STEP_TARGETS = {
    "gpt3-1.3b --micro-batch-size=1 --global-batch-size=16": 1.7,
    "gpt3-125m --micro-batch-size=32 --global-batch-size=128": 1.15,
    "gpt3-1.3b": 1.0,
    "gpt3-1.3b --fp8-format=hybrid": 1.3,
}
DECODING_TARGETS = {"plain": 1.4, "drafts": 2.0}  # against transformers' compiled static cache
COMPARED = ("loss", "grad_norm", "valid_loss")
# For each (batch, heads, length, head size), triton must be this many times as fast as flex.
FLEX_TARGETS = {(32, 12, 1024, 64): 1.4, (16, 16, 1024, 128): 1.4, (2, 16, 8192, 128): 1.0}


@dataclass(frozen=True)
class FinishedRun:
    """Holds what a training run left behind."""

    folder: Path
    summary: dict[str, str]
    warnings: list[str]
    metrics: list[Record]


def judge_start_up(run: FinishedRun) -> Verdicts:
    """Require every fast path, and that no kernel or fast path has failed its check."""
    paths = run.summary["fast paths"]
    missing = [name for name in FAST_PATHS if name not in paths.split(", ")]
    yield not missing, f"fast paths: {paths}" + "".join(f"; no {name}" for name in missing)
    if "CPU" not in run.summary.get("device", "CPU"):
        yield "graphs" in paths, f"graphs: {run.summary.get('graphs', 'on')}"
    failures = [warning for warning in run.warnings if "failed its check" in warning]
    yield not failures, "; ".join(failures) or "every start-up check passed"
    yield True, f"kernel {run.summary['kernel']}; {run.summary['batch']}"


def largest_error(actual: list[Record], expected: list[Record]) -> float:
    """Return the largest relative error of a loss or a gradient norm. A missing one is infinite."""
    found, wanted = (
        {(line["step"], name): line[name] for line in lines for name in COMPARED if name in line}
        for lines in (actual, expected)
    )
    if not wanted or found.keys() != wanted.keys() or not all([*found.values(), *wanted.values()]):
        return math.inf
    return max(abs(found[key] / wanted[key] - 1) for key in wanted)


def judge_against_fp32(
    name: str, run: FinishedRun, reference: FinishedRun, bound: float
) -> Verdicts:
    error = largest_error(run.metrics, reference.metrics)
    yield error <= bound, f"{name}: loss and gradient norm within {error:.1e} (bound {bound:.0e})"


class GpuSuite:
    """Defines the checks, each a method that yields verdicts. With `small`, any device will do."""

    def __init__(self, commands: Commands, folder: Path, precision: str, small: bool) -> None:
        self._python, self._folder = commands.python, folder
        self._precision, self._small = f"--{precision}", small
        self._model = [*(SMALL_MODEL if small else MODEL), *STEPS]
        self._tuned: FinishedRun | None = None

    def first(self) -> list[Check]:
        """List the checks that matter most.

        Their seconds add up to a little under five minutes, which leaves time to end a command.
        """
        return [
            Check("The README's training command", self.tuned_run, 130),
            Check("Its steps against the reference in fp32", self.against_reference, 40),
            Check("Its resume", self.resume, 40),
            Check("The step against a compiled plain GPT", self.short_step, 85),
        ]

    def later(self) -> list[Check]:
        checks = {
            "Kernel tests": self.kernels,
            "Start-up checks of the other fusions": self.fusions,
            "Parallel layouts": self.layouts,
            "Training on each attention kernel": self.each_kernel,
            "Softmax speed": self.softmax,
            "Attention speed": self.attention,
            "Step speed with default flags": self.step,
            "Decoding": self.decoding,
        }
        return [Check(title, run, LATER_SECONDS) for title, run in checks.items()]

    def tuned_run(self) -> Verdicts:
        return judge_start_up(self._train_tuned())

    def against_reference(self) -> Verdicts:
        tuned = self._train_tuned()
        reference = self._train([*self._model, *REFERENCE])
        return judge_against_fp32("the tuned run", tuned, reference, 2e-2)

    def resume(self) -> Verdicts:
        tuned = self._train_tuned()
        resumed = self._train([*self._model, self._precision, "--ckpt-step=2"], tuned.folder)
        yield resumed.summary["start"].startswith("resuming at step 2"), resumed.summary["start"]
        error = largest_error(resumed.metrics, tuned.metrics)
        yield error == 0, f"loss and gradient norm differ by {error:.1e} (must be exact)"

    def short_step(self) -> Verdicts:
        if self._small:
            return self._whole_step("tiny --rounds=1", 1)
        return self._whole_step("gpt3-125m --global-batch-size=64", 1)

    def kernels(self) -> Verdicts:
        names = ["selfcheck"]
        if not self._small:
            names += ["cuda", "attention", "triton", "tiled", "cross_entropy"]
        return self._quick_tests(*(f"tests/ops/test_{name}.py" for name in names))

    def fusions(self) -> Verdicts:
        tests = "tests/training/test_fast_path_checks.py::test_what_inductor_compiles_passes"
        return self._pytest(tests)

    def layouts(self) -> Verdicts:
        """Test layouts, fast paths and a resume. Where there is one GPU, the ranks share it."""
        names = [] if self._small else ["layouts", "fast_paths"]
        files = [f"tests/training/test_{name}.py" for name in names]
        if not self._small:
            files += ["tests/simulation/test_graphs.py", "tests/training/test_fp8.py"]
        return self._quick_tests(*files, "tests/training/test_resume.py::test_resuming_is_exact")

    def each_kernel(self) -> Verdicts:
        """Train on each kernel that `auto` may take, in 16 bits, against the reference in fp32."""
        from megatron_ext.bench import timing
        from megatron_ext.ops.kernels import Workload, rank_kernels

        device = timing.default_device()
        work = Workload(device, timing.dtypes(device)[1], 32, queries=512)
        flags = ["--seq-length=512", "--global-batch-size=2", "--eval-iters=0", "--fast-paths=none"]
        flags += ["--reset-attention-mask", f"--train-iters={2 if self._small else 10}"]
        reference = self._train([*flags, "--attention-kernel=reference"])
        for kernel, _ in rank_kernels("auto", work):
            run = self._train([*flags, self._precision, f"--attention-kernel={kernel}"])
            yield from judge_against_fp32(kernel, run, reference, 5e-2)

    def softmax(self) -> Verdicts:
        shape = (1, 2, 64, 64) if self._small else (16, 12, 1024, 1024)
        for row in self._bench("softmax", "--shape", *map(str, shape))["rows"]:
            share, case = row["copy_bandwidth_share"], f"{row['mask']}, {row['dtype']}"
            yield share >= 0.85, f"{case}: {share:.0%} of copy bandwidth (target 85%)"

    def attention(self) -> Verdicts:
        for shape, target in ({(1, 2, 64, 16): 1.0} if self._small else FLEX_TARGETS).items():
            length, label = shape[2], " ".join(map(str, shape))
            for row in self._bench("attention", "--shape", *map(str, shape))["rows"]:
                times, case = row["milliseconds"], f"{label}, {row['mask']}, {row['dtype']}"
                if "flex" in times:
                    ratio = times["flex"] / times["triton"]
                    yield ratio >= target, f"{case}: triton is {ratio:.2f}x flex (target {target}x)"
                if row["mask"] == "four documents" and length == 1024:
                    ratio = times["tiled"] / times["softmax"]
                    text = f"{case}: tiled takes {ratio:.2f}x softmax's time (at most 2x)"
                    yield ratio <= 2, text

    def step(self) -> Verdicts:
        import torch

        for case, target in ({"tiny": 1.0} if self._small else STEP_TARGETS).items():
            if "fp8" not in case or torch.cuda.get_device_capability() >= (8, 9):
                yield from self._whole_step(case, target)

    def decoding(self) -> Verdicts:
        yield from self._quick_tests("tests/inference/test_replay.py")
        flags = ["--preset=tiny", "--prompt-length=8", "--max-new-tokens=4"] * self._small
        for row in self._bench("generate", *flags)["rows"][1:]:
            ratio, target = row["speedup"], DECODING_TARGETS[row["decoder"]]
            yield ratio >= target, f"{row['decoder']}: {ratio:.2f}x transformers (target {target}x)"

    def _train_tuned(self) -> FinishedRun:
        """Return the tuned run. If an earlier check could not finish it, it starts again."""
        if self._tuned is None:
            self._tuned = self._train([*self._model, self._precision])
        return self._tuned

    def _train(self, flags: list[str], folder: Path | None = None) -> FinishedRun:
        folder = folder or Path(tempfile.mkdtemp(dir=self._folder))
        command = [*TORCHRUN, "examples/pretrain_sagpt.py", *flags]
        lines = "\n".join(self._python(*command, f"--run-dir={folder}")).splitlines()
        warnings = [line for line in lines if line.startswith("warning: ")]
        summary = json.loads((folder / "run.json").read_text())["starts"][-1]["summary"]
        return FinishedRun(folder, summary, warnings, read_metrics(folder / FILE))

    def _whole_step(self, case: str, target: float) -> Verdicts:
        whole = self._bench("step", "--only=whole-step", "--preset", *case.split())["whole_step"]
        speed, ratio = whole["tokens_per_second"]["ours"], whole["speedup"]
        text = f"{case}: {speed:,.0f} tokens/s, {ratio:.2f}x compiled (target {target:g}x)"
        yield ratio >= target, text

    def _bench(self, *arguments: str) -> Any:
        return json.loads(self._python("-m", "megatron_ext.cli", "bench", *arguments, "--json")[0])

    def _quick_tests(self, *tests: str) -> Verdicts:
        return self._pytest("-m", "not slow and not long", *tests)

    def _pytest(self, *arguments: str) -> Verdicts:
        yield True, self._python("-m", "pytest", "-q", *arguments)[0].strip().splitlines()[-1]


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--quick", action="store_true", help="only the checks that matter most")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    args = parser.parse_args()
    exit_on_signals()

    from megatron_ext.bench import timing  # only now, so that the clock counts torch's import

    device = timing.default_device()
    if device.type != "cuda" and not args.rehearse:
        print("error: torch sees no GPU here: `sagpt doctor` says why", file=sys.stderr)
        return 2
    heading = "{hardware}, torch {torch}".format(**timing.setting(device))
    precision = timing.DTYPE_NAMES[timing.dtypes(device)[1]]
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        commands = Commands()
        suite = GpuSuite(commands, Path(folder), precision, args.rehearse)
        first, later = suite.first(), [] if args.quick else suite.later()
        try:
            runner = Runner([*first, *later], commands, args.output, heading)
        except OSError as error:
            print(f"error: cannot write --output {args.output}: {error.strerror}", file=sys.stderr)
            return 2
        print(f"Each result goes into {args.output} as it comes.\n", flush=True)
        late = runner.run_on_schedule(first, began)
        for check in [*late, *later]:  # what a slow host has not finished gets another turn
            runner.run(check, time.monotonic() + LATER_SECONDS)
    return not runner.passed


if __name__ == "__main__":
    sys.exit(main())
