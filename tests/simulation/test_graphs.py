"""CUDA graphs change no gradient, and whatever they would replay wrongly is caught."""

import functools
import itertools

import pytest
import torch
from covering import covering_rows
from gradients import assert_same_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import GPUS, Job, numbers, start, train
from simulating import pretrain_on, seen, start_on, train_on

from megatron_ext.config.layout import Layout
from megatron_ext.simulation import simulate
from megatron_ext.simulation.gpu import DeviceFault

slow = pytest.mark.slow
BRIEF = """--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --lr 1e-3
    --global-batch-size 4 --micro-batch-size 1 --train-iters 3 --eval-iters 1 --eval-interval 2
    --split 90,10,0 --prefix-from 0.3 --log-layers-interval 2 --num-workers 0"""
LLAMA = """--swiglu --position-embedding-type rope --normalization RMSNorm --disable-bias-linear
    --group-query-attention --num-query-groups 2 --reset-attention-mask --reset-position-ids"""
EAGER = "--fast-paths optimizer weight-gradients loss activation norm rotary"
FULL = "--recompute-granularity full --recompute-method"
LAYOUTS = {  # each with its number of ranks
    "one": (1, ""),
    "dp": (2, "--ddp-bucket-size 10000"),
    "tp": (2, "TP 2"),
    "sp": (2, "TP 2 --sequence-parallel"),
    "pp": (2, "PP 2"),
    "chunks": (2, "PP 2 CHUNKS 2"),
    "cp": (2, "CP 2"),
}
COLUMNS = {
    "layout": {name: flags for name, (_, flags) in LAYOUTS.items()},
    "recompute": {
        "none": "",
        "selective": "--recompute-granularity selective",
        "full": f"{FULL} uniform --recompute-num-layers 1",
    },
    "dropout": {"plain": "", "dropout": "--hidden-dropout 0.1 --attention-dropout 0.1"},
    "model": {"gpt": "", "llama": LLAMA},
    "drafts": {"alone": "", "drafts": "--draft-tokens 2 --draft-anchors 4"},
}
HALF = {"V100": "--fp16", "H100": "--bf16 --global-batch-size 2 --train-iters 2"}


def gpu_of(row):
    """An H100 takes `triton`, which is slow to simulate, where a V100 would have no graphs."""
    return "H100" if (row["recompute"], row["dropout"]) == ("selective", "dropout") else "V100"


TABLE = covering_rows(COLUMNS, bool, [], lambda row: 9 if gpu_of(row) == "H100" else 1)


def assert_graphs_change_nothing(folder, gpu, flags, **options):
    """The two runs differ only in where a rounding falls, which a loss does not show."""
    run = functools.partial(start_on, gpu, base=BRIEF, **options)
    jobs = [run(folder / "graphs", flags), run(folder / "eager", f"{flags} {EAGER}")]
    output = [job.wait().check().output for job in jobs][0]  # noqa: RUF015
    assert "graphs\n" in output and "warning: the fast" not in output, output
    assert all(rank["operators"]["graph replay"] for rank in seen(folder / "graphs"))
    assert not any("graph replay" in rank["operators"] for rank in seen(folder / "eager"))
    assert numbers(folder / "graphs") == numbers(folder / "eager")
    assert_same_gradients(folder / "graphs", folder / "eager", 0)
    logs = [(folder / name / "layers.jsonl").read_text() for name in ("graphs", "eager")]
    assert logs[0] == logs[1] and "activation_rms" in logs[0]


@slow
@pytest.mark.parametrize("row", TABLE, ids=lambda row: "-".join(row.values()))
def test_graphs_equal_the_eager_step(tmp_path, corpus, row):
    flags = " ".join(COLUMNS[name][value] for name, value in row.items())
    gpu, ranks = gpu_of(row), LAYOUTS[row["layout"]][0]
    assert_graphs_change_nothing(tmp_path, gpu, f"{flags} {HALF[gpu]}", corpus=corpus, ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, f"PP 2 {LLAMA} --attention-dropout 0.1"),
        pytest.param(1, f"{FULL} uniform --recompute-num-layers 3", marks=slow),
        pytest.param(2, f"{FULL} block --recompute-num-layers 1 PP 2", marks=slow),
        pytest.param(2, "PP 2 --rampup-batch-size 1 3 2 --sharding none", marks=slow),
    ],
)
def test_other_runs_equal_the_eager_step(tmp_path, corpus, ranks, flags):
    assert_graphs_change_nothing(tmp_path, "V100", flags, corpus=corpus, ranks=ranks)


@slow
def test_a_draft_adapter_equals_the_eager_step(tmp_path, corpus):
    train(tmp_path / "base", "--train-iters 1", corpus=corpus, base=BRIEF, on_gpu=False)
    flags = f"""--pretrained-checkpoint {tmp_path / "base"} --draft-adapter-rank 2 --prefix-from 0
        {COLUMNS["drafts"]["drafts"]} TP 2 --sequence-parallel"""
    assert_graphs_change_nothing(tmp_path, "V100", flags, corpus=corpus, ranks=2)


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_graphs_equal_the_eager_step_on_a_gpu(tmp_path, corpus, ranks, layout):
    flags = f"{layout} {LLAMA} {COLUMNS['dropout']['dropout']} --fp16 --fast-paths weight-gradients"
    options = {"corpus": corpus, "base": BRIEF, "ranks": ranks}
    output = start(tmp_path / "graphs", f"{flags} graphs", **options).wait().check().output
    assert "graphs\n" in output and "warning: the fast" not in output, output
    train(tmp_path / "eager", flags, **options)
    assert_same_gradients(tmp_path / "graphs", tmp_path / "eager", 2e-3)


@slow
def test_a_micro_batch_costs_the_host_the_same_for_any_number_of_layers(tmp_path, corpus):
    def calls(layers, rows):
        flags = f"--num-layers {layers} --global-batch-size {rows} --train-iters 1 --eval-iters 0"
        flags += " --log-layers-interval 0"
        train_on("V100", tmp_path / f"{layers}-{rows}", flags, corpus=corpus, base=BRIEF)
        return sum(seen(tmp_path / f"{layers}-{rows}")[0]["operators"].values())

    assert calls(1, 3) - calls(1, 2) == calls(4, 3) - calls(4, 2) < 120


def with_a_planted_fault(argv):
    from megatron_ext.training import graphs

    fault, capture = argv.pop(argv.index("--gpu") - 1), graphs.Segment.capture

    def faulty(segment, *arguments):
        if fault == "random":
            segment._generator = segment._generator.manual_seed(1)
            segment.forward = lambda slot: (slot.forward.replay(), segment.passing.clone())[1]
        if fault == "weights":
            segment._parameters.pop(0)
        if fault == "rotary":  # attention sees only their differences, which packing keeps
            arguments[1]["rotary"].mul_(2)
        capture(segment, *arguments)
        slot = segment.slots[-1]
        if fault in slot.buffers:  # the graph goes on reading the first batch's
            segment.slots[-1] = slot._replace(
                buffers=slot.buffers | {fault: slot.buffers[fault].clone(), "old": slot.buffers}
            )

    graphs.Segment.capture = faulty
    return pretrain_on(argv)


@pytest.mark.parametrize(
    "fault", ["spans", *(pytest.param(x, marks=slow) for x in ("rotary", "random", "weights"))]
)
def test_the_start_up_check_catches_a_stale_replay(tmp_path, corpus, fault):
    flags = f"{LLAMA} --attention-dropout 0.1 --train-iters 1 --init-method-std 0.2 {fault}"
    output = train_on("V100", tmp_path, flags, corpus=corpus, base=BRIEF, main=with_a_planted_fault)
    assert "warning: the fast path graphs failed its check on rank 0" in output, output
    assert seen(tmp_path)[0]["operators"]["graph replay"] == 2  # those of the check alone


def with_a_hook_from_step_two(argv):
    from megatron.training.callbacks import Callback

    class Hooking(Callback):
        def on_train_step_start(self, context):
            if context.train_state.iteration == 1:
                mlp = next(x for x in context.model[0].modules() if hasattr(x, "linear_fc1"))
                mlp.register_forward_hook(lambda *_: calls.append(1))

    calls = []
    return pretrain_on(argv, [Hooking()]) or len(calls) != 2 * 4  # steps and micro-batches


@slow
def test_a_users_hook_is_never_passed_over(tmp_path, corpus):
    options = {"corpus": corpus, "base": BRIEF, "main": with_a_hook_from_step_two}
    output = train_on("V100", tmp_path, "--eval-iters 0", **options)
    assert "graphs are no longer used" in output


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--sharding full", "full sharding"),
        pytest.param("--attention-kernel tiled", "plans each micro-batch on the host", marks=slow),
        pytest.param("--save-activations-interval 9", "--save-activations-interval", marks=slow),
    ],
)
def test_the_summary_says_why_there_are_no_graphs(tmp_path, corpus, flags, reason):
    output = train_on("V100", tmp_path, f"{flags} --train-iters 1", corpus=corpus, base=BRIEF)
    (line,) = (line for line in output.splitlines() if "graphs" in line)
    assert line.startswith("graphs     off") and reason in line


def with_flex_like_timings(argv):
    from megatron_ext.training.tuning import kernel_choice

    seconds = {"softmax": 0.01, "tiled": float(argv.pop(argv.index("--gpu") - 1))}
    kernel_choice.FEWEST_TIMED_SCORES, kernel_choice._seconds = 0, lambda name, *_: seconds[name]
    return pretrain_on(argv)


@slow
@pytest.mark.parametrize(("seconds", "kernel"), [(0.009, "softmax"), (0.005, "tiled")])
def test_a_kernel_must_win_by_more_than_graphs_save(tmp_path, corpus, seconds, kernel):
    options = {"corpus": corpus, "base": BRIEF, "main": with_flex_like_timings}
    output = train_on("V100", tmp_path, f"--fp16 --train-iters 1 {seconds}", **options)
    assert f"kernel     {kernel}" in output


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 6), st.integers(2, 4), st.integers(1, 9), st.integers(0, 3), st.data())
def test_the_micro_batches_in_flight_are_those_of_megatrons_schedule(pp, chunks, n, more, data):
    from megatron.core.pipeline_parallel.schedules import get_schedule_table

    stage, group = data.draw(st.integers(0, pp - 1)), pp + more
    order = [chunk for _, chunk in get_schedule_table(n * pp, chunks, group)]
    waiting = [(chunks - 1 - chunk, -1) for chunk in order]
    warm_up, passes = 2 * (pp - 1 - stage) + (chunks - 1) * group, []
    for index, chunk in enumerate(order):
        passes += [(chunk, 1), *([waiting.pop(0)] if index >= warm_up else [])]
    held = ([change for owner, change in passes if owner == chunk] for chunk in range(chunks))
    expected = [max(itertools.accumulate(changes)) for changes in held]
    assert Layout(pp, 1, n * pp, pp=pp, chunks=chunks).in_flight(stage, group) == expected


def capture(work, pool=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
        result = work()
    return graph, result


def check_the_simulated_graphs():
    gpu, factor = simulate("V100"), [2]
    x = torch.ones(1024, device="cuda")
    graph, y = capture(lambda: x.add_(1) * factor[0])
    assert x[0] == 1  # a capture computes nothing
    factor[0], before = 5, gpu.operators.total()
    graph.replay()
    assert gpu.operators.total() == before + 1 and (x[0], y[0]) == (2, 4)

    allocated, pool = gpu.memory.allocated_bytes, torch.cuda.graph_pool_handle()
    first, _ = capture(lambda: (x + 1).sum(), pool)
    second, z = capture(lambda: x + 2, pool)
    assert x.nbytes <= gpu.memory.allocated_bytes - allocated < 2 * x.nbytes
    second.replay()
    assert z[0] == 4
    first.replay()
    assert z.isnan().all()  # it lies where the first graph keeps a temporary

    freed, _ = capture(lambda old=x.clone(): old + 1)  # noqa: B008
    for mistake, message in [
        (freed.replay, "has been freed"),
        (lambda: capture(lambda: x.sum().item()), "waited for the device"),
        (lambda: capture(lambda: torch.ones(2).to("cuda", non_blocking=True)), "host and the"),
        (lambda: capture(torch.cuda.get_rng_state), "during a capture"),
    ]:
        with pytest.raises(DeviceFault, match=message):
            mistake()


def test_the_simulated_gpu_replays_operators_and_not_python():
    Job(check_the_simulated_graphs).wait().check()
