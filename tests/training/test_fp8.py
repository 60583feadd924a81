"""FP8 learns what bf16 does, in every layout, and never from a clipped value."""

import functools

import pytest
import torch
from gradients import assert_same_gradients, gradient_errors
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import GPUS, Job, numbers, pretrain, refusal, start, steps, train
from simulating import seen, start_on, train_on

slow = pytest.mark.slow
BRIEF = """--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --bf16 --lr 1e-3
    --global-batch-size 4 --micro-batch-size 1 --train-iters 3 --eval-iters 1 --split 90,10,0
    --prefix-from 0"""
HAS_FP8 = GPUS > 0 and torch.cuda.get_device_capability() >= (8, 9)
brief = functools.partial(train, base=BRIEF, on_gpu=HAS_FP8)


@pytest.fixture(scope="module")
def one_step(tmp_path_factory, corpus):
    @functools.cache
    def trained(flags):
        folder = tmp_path_factory.mktemp("fp8")
        brief(folder, f"--train-iters 1 {flags}", corpus=corpus)
        return folder

    return trained


@pytest.mark.parametrize("form", ["hybrid", pytest.param("e4m3", marks=slow)])
def test_the_first_steps_gradients_are_those_of_bf16_to_fp8s_rounding(one_step, form):
    errors = gradient_errors(one_step(f"--fp8-format {form}"), one_step(""))
    assert 0.01 < max(errors.values()) < 0.15, errors


@pytest.mark.parametrize(
    "layout",
    [
        "TP 2 --sequence-parallel --recompute-granularity full",
        *(pytest.param(each, marks=slow) for each in ("TP 2", "PP 2", "CP 2", "--sharding none")),
    ],
)
def test_a_layout_has_the_scales_and_the_gradients_of_one_process(
    one_step, tmp_path, corpus, layout
):
    brief(tmp_path, f"--train-iters 1 --fp8-format hybrid {layout}", corpus=corpus, ranks=2)
    assert_same_gradients(tmp_path, one_step("--fp8-format hybrid"), 0.08)


def test_a_resume_is_exact_and_repeats_no_step(tmp_path, corpus):
    flags, options = "--fp8-format e4m3 --hidden-dropout 0.1", {"corpus": corpus, "ranks": 2}
    brief(tmp_path / "whole", flags, **options)
    brief(tmp_path / "parts", f"{flags} --exit-interval 2", **options)
    job = start(tmp_path / "parts", flags, base=BRIEF, on_gpu=HAS_FP8, **options)
    assert "repeated" not in job.wait().check().output
    assert numbers(tmp_path / "parts") == numbers(tmp_path / "whole")
    assert_same_gradients(tmp_path / "parts", tmp_path / "whole", 0)


def with_a_large_activation(argv):
    """Make the MLPs' activations 300 times larger in step 3."""
    from megatron.training import global_vars

    from megatron_ext.ops import fusions
    from megatron_ext.training import fp8

    activate = fusions.activate
    if argv.pop() == "clipping":
        fp8.Fp8._update_if_fit = lambda self, own=fp8.Fp8._update_if_fit: (
            self._step_optimizer() if is_due() else own(self)
        )

    def is_due():
        return global_vars.get_train_state().iteration == 2

    fusions.activate = lambda *x, **how: activate(*x, **how) * (300 if is_due() else 1)
    return pretrain(argv)


@slow
def test_a_sudden_large_activation_gives_bf16s_step(tmp_path, corpus):
    cases = {"bf16": "", "repeating": "--fp8-format hybrid", "clipping": "--fp8-format hybrid"}
    for name, flags in cases.items():
        flags = f"--train-iters 4 --adam-beta1 0.5 {flags} {name}"
        brief(tmp_path / name, flags, corpus=corpus, main=with_a_large_activation)
    assert "step 3  repeated: FP8" in (tmp_path / "repeating" / "train.log").read_text()
    errors = {
        name: max(gradient_errors(tmp_path / name, tmp_path / "bf16").values()) for name in cases
    }
    assert errors["repeating"] < 0.2 < 0.5 < errors["clipping"], errors


@slow
def test_the_final_loss_is_within_a_percent_of_bf16s(tmp_path, corpus):
    losses = []
    for name, flags in (("bf16", ""), ("fp8", "--fp8-format hybrid")):
        run = f"--train-iters 60 --lr 3e-3 --micro-batch-size 4 {flags}"
        losses.append([line["loss"] for line in brief(tmp_path / name, run, corpus=corpus)])
    assert losses[0][-1] < 0.7 * losses[0][0] and losses[0] != losses[1]
    assert sum(losses[1][-10:]) == pytest.approx(sum(losses[0][-10:]), rel=0.01)


@slow
def test_graphs_replay_the_eager_fp8_step_on_a_simulated_h100(tmp_path, corpus):
    flags = "--fp8-format hybrid --attention-kernel softmax --global-batch-size 2 --train-iters 2"
    options = {"corpus": corpus, "base": BRIEF, "ranks": 2}
    output = train_on("H100", tmp_path / "graphs", flags, **options)
    assert "graphs\n" in output and "failed its check" not in output
    eager = "--fast-paths optimizer weight-gradients loss activation norm"
    train_on("H100", tmp_path / "eager", f"{flags} {eager}", **options)
    assert seen(tmp_path / "graphs")[0]["operators"]["triton _cast"]
    assert len(steps(tmp_path / "graphs")) == 2
    assert_same_gradients(tmp_path / "graphs", tmp_path / "eager", 0)


def check_the_cast_kernel():
    from megatron_ext.simulation import simulate

    if not HAS_FP8:
        simulate("H100")
    from megatron_ext.training import fp8

    @settings(derandomize=True, deadline=None, max_examples=12, database=None)
    @given(st.integers(1, 10), st.integers(1, 10), st.sampled_from([fp8.E4M3, fp8.E5M2]))
    def check(rows, columns, dtype):
        # Values that FP8 holds, or that are too large for it: the interpreter rounds otherwise.
        exact = (8 * torch.randn(16 * rows, 16 * columns)).round().to(dtype).bfloat16()
        x, results = exact.masked_fill(exact > 20, 2.0**20).cuda() / 4, []
        for cast in (fp8.cast_in_one_pass, fp8.cast_plainly):
            y, flipped = (x.new_empty(size, dtype=dtype) for size in (x.shape, x.shape[::-1]))
            cast(x, y, flipped, x.new_full((), 1 / 4).float(), largest := x.new_ones(()).float())
            results.append([y.float(), flipped.float(), largest])
        assert all(map(torch.equal, *results))

    check()


def test_the_cast_kernel_matches_torch():
    Job(check_the_cast_kernel, on_gpu=HAS_FP8).wait().check()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-size 24", "multiples of 16"),
        ("--sharding full", "--fp8-format is not supported"),
        ("--fp8-recipe mxfp8", "--fp8-recipe must be delayed"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, corpus, flags, message):
    said = refusal(tmp_path, f"--fp8-format e4m3 {flags}", corpus=corpus, base=BRIEF, on_gpu=False)
    assert message in said


def test_a_gpu_without_fp8_refuses_it(tmp_path, corpus):
    result = start_on("A100", tmp_path, "--fp8-format e4m3", corpus=corpus, base=BRIEF).wait()
    assert "--fp8-format needs an H100" in result.output and "A100" in result.output
