"""Rows that are split over ranks: the same run as on one process, with nothing quadratic."""

import functools
import json
import shutil

import pytest
import torch
from launching import PACKED, assert_same_run, numbers, records, start, train, weights
from megatron.training.callbacks import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.config.layout import Layout
from megatron_ext.config.run import Run
from megatron_ext.config.shape import Shape
from megatron_ext.models import build_model
from megatron_ext.planner.budget import MemoryBudget
from megatron_ext.util.errors import UsageError
from megatron_ext.util.process import CUDA_QUEUES, set_cuda_queues

slow = pytest.mark.slow
# Eight heads, for TP 2 x CP 4. Large weights, so that the loss depends on what attention sees.
GPT = f"{PACKED} --num-layers 2 --num-attention-heads 8 --init-method-std 0.1"
LLAMA = f"""{GPT} --swiglu --position-embedding-type rope --normalization RMSNorm --qk-layernorm
    --group-query-attention --num-query-groups 2 --optimizer adafactor --disable-bias-linear"""
LONG = f"""{GPT} --seq-length 1040 --num-layers 1 --global-batch-size 1 --train-iters 3
    --eval-iters 0 --split 1,0,0"""


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, corpus):
    @functools.cache
    def trained(model):
        folder = tmp_path_factory.mktemp("one")
        train(folder, f"{model} --sharding none --attention-kernel reference", corpus=corpus)
        return folder

    return trained


def test_two_ranks_match_one_process_and_the_summary_places_them(baseline, tmp_path, corpus):
    flags = f"{GPT} CP 2 --sharding full --cp-comm-type a2a+p2p --attention-cp-layout contiguous"
    output = start(tmp_path, flags, corpus=corpus, ranks=4, nodes=2).wait().check().output
    assert "TP 1 x CP 2 x PP 1 x DP 2" in output and "crosses nodes" not in output
    assert "2 nodes, CP inside a node, DP across nodes" in output
    assert "--cp-comm-type has no effect" in output
    assert_same_run(records(tmp_path), records(baseline(GPT)))
    work = [x["tflops_per_rank"] / x["tokens_per_second"] for x in records(tmp_path) if "lr" in x]
    alone = [
        x["tflops_per_rank"] / x["tokens_per_second"] for x in records(baseline(GPT)) if "lr" in x
    ]
    assert [4 * each for each in work] == pytest.approx(alone, rel=1e-6, abs=0)


@slow
@pytest.mark.parametrize(
    ("ranks", "model", "flags"),
    [
        (4, GPT, "CP 4 --sharding full --attention-kernel tiled"),
        (8, LLAMA, "CP 4 TP 2 --sequence-parallel --recompute-granularity selective"),
        (8, GPT, "CP 4 PP 2 --recompute-granularity full --micro-batch-size 3"),
    ],
    ids=["full", "TP", "PP"],
)
def test_four_ranks_match_one_process(baseline, tmp_path, corpus, ranks, model, flags):
    train(tmp_path, f"{model} {flags}", corpus=corpus, ranks=ranks)
    assert_same_run(records(tmp_path), records(baseline(model)))


@slow
def test_each_leg_may_have_another_size(baseline, tmp_path, corpus):
    model = LLAMA.replace(PACKED, "--objective ul2")
    for ranks, flags in [(4, "CP 4"), (2, "CP 2 --sharding full"), (1, "")]:
        train(tmp_path, f"{model} {flags} --exit-interval 3", corpus=corpus, ranks=ranks)
    # All of the metrics, which here have a loss for each denoiser.
    assert numbers(tmp_path) == [pytest.approx(x, rel=1e-4) for x in numbers(baseline(model))]
    torch.testing.assert_close(weights(tmp_path), weights(baseline(model)), rtol=0, atol=1e-5)


class Watch(TorchDispatchMode, Callback):
    """Prints the largest tensor that a step makes, and what each rank draws at random."""

    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.numel())
        return result

    def on_train_step_start(self, context):
        self.seed = torch.cuda.initial_seed() if torch.cuda.is_available() else torch.initial_seed()
        self.__enter__()

    def on_train_step_end(self, context):
        self.__exit__(None, None, None)


def watched(argv):
    from megatron_ext import ops
    from megatron_ext.models import attention
    from megatron_ext.pretrain import main
    from megatron_ext.training.tuning import fast_paths, kernel_choice

    watch, seen, sizes = Watch(), set(), []

    def recording(q, k, v, *args, **options):
        seen.add((q.shape, k.shape, q.stride()))
        return ops.attention(q, k, v, *args, **options)

    attention.attention = recording
    fast_paths.check_paths = lambda names, layer, *_: sizes.append(layer) or ([], [])
    assert main(argv, callbacks=[watch]) == 0
    (q, k, *_), _ = kernel_choice._last_band(kernel_choice._inputs(*sizes), [])
    assert (q.shape, k.shape, q.stride()) in seen, "a GPU would check its kernel at other sizes"
    print("seen", json.dumps([watch.largest, watch.seed]))


@slow
def test_a_kernel_that_keeps_scores_keeps_those_of_a_band(baseline, tmp_path, corpus):
    flags = f"{LONG} CP 2 --attention-kernel softmax --recompute-granularity selective"
    output = start(tmp_path, flags, corpus=corpus, ranks=2, main=watched).wait().check().output
    assert_same_run(records(tmp_path), records(baseline(LONG)))
    lines = [line[5:] for line in output.splitlines() if line.startswith("seen ")]
    largest, seeds = zip(*map(json.loads, lines), strict=True)
    assert set(largest) == {4 * 512 * 1040} and len(set(seeds)) == 2


@slow
def test_resuming_is_exact(tmp_path, corpus):
    flags = f"{LONG} CP 2 --bf16 --hidden-dropout 0.1 --attention-dropout 0.1 --save-interval 1"
    train(tmp_path / "whole", flags, corpus=corpus, ranks=2)
    again = shutil.copytree(tmp_path / "whole", tmp_path / "again")
    train(again, f"{flags} --ckpt-step 1", corpus=corpus, ranks=2)
    assert numbers(again) == numbers(tmp_path / "whole")
    assert torch.equal(weights(again), weights(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("layout", "length", "message"),
    [
        (Layout(5, 1, 4, cp=5), 40, "5 must divide the 12 attention heads; nearest valid: 4 or 6"),
        (Layout(8, 1, 4, 2, cp=4), 40, "6 attention heads of a TP rank; nearest valid: 3 or 6"),
        (Layout(4, 1, 4, cp=4), 36, "36 must be a multiple of 2 x CP 4; nearest valid: 32 or 40"),
        (Layout(6, 1, 4, 2, cp=2), 8, "of TP 2 x CP 2 x PP 1; nearest valid: 4 or 8"),
        (Layout(6, 1, 4, 3, cp=2, sequence_parallel=True), 20, "nearest valid: 12 or 24"),
    ],
)
def test_what_cannot_work_names_the_nearest_values(layout, length, message):
    (problem,) = layout.problems(Shape(2, 48, 12), length)
    assert problem.endswith(message)


@pytest.mark.parametrize("keeps_scores", [False, True])
def test_a_gpu_takes_a_micro_batch_that_grows_with_the_size(keeps_scores):
    budget, shape = MemoryBudget(30 * 2**30), Shape(12, 1024, 16)
    runs = [Run(shape, 16384, Layout(8, 1, 240, cp=cp), "bf16", fast_paths=()) for cp in (2, 4, 8)]
    two, four, eight = (budget.largest_micro_batch(each, keeps_scores) for each in runs)
    assert 1 < two < four < eight <= 5 * two


def test_it_needs_the_trainer_and_one_cuda_queue():
    with pytest.raises(UsageError, match="context_parallel_size=2 needs the trainer"):
        build_model("tiny", context_parallel_size=2)
    environment = {}
    set_cuda_queues(["--context-parallel-size", "2"], environment)
    assert environment == {CUDA_QUEUES: "1"}  # or Megatron refuses to start on a GPU
