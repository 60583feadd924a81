"""When an fp16 run sums its gradients in fp32, and what a stored run keeps."""

import json
from dataclasses import replace

import pytest
import torch
from launching import start
from simulating import pretrain_on, train_on

from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import find_preset
from megatron_ext.config.run import Run
from megatron_ext.planner.budget import MemoryBudget
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.processes.device import DeviceFacts
from megatron_ext.training.resolving import resolve
from megatron_ext.training.resolving.precision import sum_warnings

slow = pytest.mark.slow
FLAG, DECLINE = "--accumulate-allreduce-grads-in-fp32", "--no-accumulate-allreduce-grads-in-fp32"
MANY = """--fp16 --num-layers 1 --seq-length 8 --global-batch-size 64 --micro-batch-size 1
    --train-iters 3 --exit-interval 1 --eval-iters 0"""


def noting_the_sums(argv):
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    class Note(Callback):
        def on_train_step_end(self, context):
            (dtype,) = {each.main_grad.dtype for each in context.model[0].parameters()}
            with open(f"{argv[argv.index('--run-dir') + 1]}/sums", "w") as file:
                file.write(str(dtype))

    return main(argv, callbacks=[Note()])


def one_step(run_dir, corpus, flags=""):
    """Take one more step. Return the dtype that it really summed in, and the output."""
    job = start(run_dir, f"{MANY} {flags}", corpus=corpus, main=noting_the_sums)
    output = job.wait().check().output
    return (run_dir / "sums").read_text().removeprefix("torch."), output


def summaries(run_dir):
    return [each["summary"] for each in json.loads((run_dir / "run.json").read_text())["starts"]]


def test_64_micro_batches_are_summed_in_fp32_and_a_resume_keeps_that(tmp_path, corpus):
    dtype, output = one_step(tmp_path, corpus)
    assert dtype == "float32" and "64 micro-batches a rank, summed in fp32 (too many" in output
    dtype, output = one_step(tmp_path, corpus, "--micro-batch-size 32")
    assert dtype == "float32" and "summed in fp32 (as in the checkpoint)" in output


def test_a_run_that_summed_in_fp16_goes_on_so_and_is_warned(tmp_path, corpus):
    dtype, output = one_step(tmp_path, corpus, DECLINE)
    assert dtype == "float16" and "doubles" not in output
    dtype, output = one_step(tmp_path, corpus)
    assert dtype == "float16" and f"doubles the gradient's error: add {FLAG}" in output
    assert one_step(tmp_path, corpus, FLAG)[0] == "float32"


def test_63_micro_batches_are_summed_in_fp16(tmp_path, corpus):
    assert one_step(tmp_path, corpus, "--global-batch-size 63")[0] == "float16"


@slow
def test_deepspeed_warns_of_a_long_sum(tmp_path, corpus):
    output = start(tmp_path, f"{MANY} --engine deepspeed", corpus=corpus).wait().check().output
    assert "64 micro-batches are summed in fp16 by DeepSpeed" in output


def test_the_budget_counts_the_sums_that_a_micro_batch_would_switch_on():
    in_fp16, in_fp32, by_rule = (False, 0), (True, 0), (False, 1024)

    def least_gib(sums, rows):
        shape, layout = find_preset("gpt3-2.7b").shape(), Layout(4, 1, 1024)
        run = Run(shape, 1024, layout, "fp16", fp32_gradients=sums[0], fast_paths=("optimizer",))
        run = MemoryBudget(0, summed_rows=sums[1]).with_micro_batch(run, rows)
        return next(n for n in range(99) if MemoryBudget(n * 2**30).fits(run, False))

    assert least_gib(by_rule, 4) == least_gib(in_fp32, 4) > least_gib(in_fp16, 4)  # 64 a rank
    assert least_gib(by_rule, 8) == least_gib(in_fp16, 8) < least_gib(in_fp32, 8)


@pytest.mark.parametrize(("gib", "rows", "in_fp32"), [(31, 2, False), (34, 1, True), (8, 1, True)])
def test_the_rule_yields_with_a_warning_only_if_its_sums_alone_do_not_fit(gib, rows, in_fp32):
    flags = read_command_line(["--preset", "gpt3-2.7b", "--fp16", "--fast-paths", "all"])
    flags, shape, layout = resolve._fill(flags, None, 50257, ranks=4)
    gpu = DeviceFacts(torch.device("cpu"), "V100", (7, 0), gib * 2**30, 32 * 2**30)
    flags, _, _ = resolve._on_the_device(flags, shape, layout, None, gpu)
    assert (flags.micro_batch_size, flags.accumulate_allreduce_grads_in_fp32) == (rows, in_fp32)
    said = "".join(sum_warnings(flags, replace(layout, micro_batch_size=rows), None))
    assert ("summed in fp16 for lack of memory" in said) != in_fp32


def without_fusions_on_a_v100(argv):
    """Earlier releases offered none there."""
    from megatron_ext.training.tuning import fast_paths

    fast_paths.compiler_obstacle = lambda device: "it needs an A100 or newer"
    return pretrain_on(argv)


@slow
def test_a_stored_v100_run_keeps_its_fast_paths_and_micro_batch(tmp_path, corpus):
    flags = "--fp16 --num-layers 1 --train-iters 3 --exit-interval 1 --eval-iters 0"
    train_on("V100", tmp_path, flags, corpus=corpus, main=without_fusions_on_a_v100)
    train_on("V100", tmp_path, flags, corpus=corpus)
    train_on("V100", tmp_path, f"{flags} --fast-paths all", corpus=corpus)
    first, kept, asked = summaries(tmp_path)
    assert kept["fast paths"] == f"{first['fast paths']} (as in the checkpoint)"
    assert kept["batch"].endswith("(as in the checkpoint)")
    assert "norm" in asked["fast paths"] and "norm" not in kept["fast paths"]
