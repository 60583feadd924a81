"""When an fp16 run sums its gradients in fp32, and what a stored run keeps."""

import json

import pytest
import torch
from gradients import assert_same_gradients, gradients
from launching import refusal, start, steps, train

from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import find_preset
from megatron_ext.config.run import Run
from megatron_ext.planner.budget import MemoryBudget
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.processes.device import DeviceFacts
from megatron_ext.training.resolving import resolve
from megatron_ext.util.errors import UsageError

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


def test_a_long_sum_stays_in_fp16_only_while_the_command_asks_for_that(tmp_path, corpus):
    assert one_step(tmp_path, corpus, DECLINE)[0] == "float16"
    assert one_step(tmp_path, corpus)[0] == "float32"


def test_63_micro_batches_are_summed_in_fp16(tmp_path, corpus):
    assert one_step(tmp_path, corpus, "--global-batch-size 63")[0] == "float16"


@slow
def test_deepspeed_refuses_a_long_sum_unless_it_is_asked_for(tmp_path, corpus):
    flags = f"{MANY} --engine deepspeed"
    assert "64 micro-batches would be summed in fp16" in refusal(tmp_path, flags, corpus=corpus)
    start(tmp_path, f"{flags} {DECLINE}", corpus=corpus).wait().check()


def test_full_sharding_keeps_a_loss_scale_at_which_the_ranks_sum_would_overflow(tmp_path, corpus):
    """At this scale the whole gradient is past fp16's range, and each rank's quarter is not."""
    flags = "--num-layers 1 --train-iters 1 --eval-iters 0 --clip-grad 0 --sharding full"
    train(tmp_path / "fp32", flags, corpus=corpus)
    scored = steps(tmp_path / "fp32")[0]["target_tokens"] / (12 * 32)
    largest = max(each.abs().max() for each in gradients(tmp_path / "fp32").values()) / 0.1
    scale = 1.5 * torch.finfo(torch.half).max / float(largest * scored)
    train(tmp_path / "fp16", f"{flags} --fp16 --loss-scale {scale}", corpus=corpus, ranks=4)
    assert_same_gradients(tmp_path / "fp16", tmp_path / "fp32", 0.01)


def test_the_budget_counts_the_sums_that_a_micro_batch_would_switch_on():
    in_fp16, in_fp32, by_rule = (False, 0), (True, 0), (False, 1024)

    def least_gib(sums, rows):
        shape, layout = find_preset("gpt3-2.7b").shape(), Layout(4, 1, 1024)
        run = Run(shape, 1024, layout, "fp16", fp32_gradients=sums[0], fast_paths=("optimizer",))
        run = MemoryBudget(0, summed_rows=sums[1]).with_micro_batch(run, rows)
        return next(n for n in range(99) if MemoryBudget(n * 2**30).fits(run, False))

    assert least_gib(by_rule, 4) == least_gib(in_fp32, 4) > least_gib(in_fp16, 4)  # 64 a rank
    assert least_gib(by_rule, 8) == least_gib(in_fp16, 8) < least_gib(in_fp32, 8)


def test_a_run_is_refused_if_its_fp32_sums_alone_do_not_fit():
    words = ["--preset=gpt3-2.7b", "--vocab-size=50257", "--fp16", "--fast-paths=all"]

    def fitted(gib, *more):
        flags = read_command_line([*words, *more])
        gpu = DeviceFacts(torch.device("cpu"), "V100", (7, 0), gib * 2**30, 32 * 2**30)
        flags, _, _ = resolve._on_the_device(*resolve._fill(flags, None, None, 4), None, gpu)
        return flags.micro_batch_size, flags.accumulate_allreduce_grads_in_fp32

    with pytest.raises(UsageError, match=f"fp32 sums do not fit.*--sharding full.*{DECLINE}"):
        fitted(31)
    assert fitted(34) == fitted(8) == (1, True)
    assert fitted(31, DECLINE) == (1, False)
    assert fitted(31, "--recompute-granularity", "full")[0] > 2
