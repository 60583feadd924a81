"""The DeepSpeed engine against the Megatron engine."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import (
    PACKED,
    assert_same_run,
    pretrain,
    records,
    refusal,
    start,
    train,
    weights,
)

from megatron_ext import cli
from megatron_ext.bench.memory import peak_bytes
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.engines.deepspeed.config import deepspeed_config
from megatron_ext.training.engines.deepspeed.config_file import SECTIONS
from megatron_ext.util.errors import UsageError

slow = pytest.mark.slow
ZERO = f"{PACKED} --engine deepspeed --micro-batch-size 2"
DEEPSPEED = "--engine=deepspeed"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 10**5}


@pytest.fixture(scope="module")
def megatron(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("megatron")
    train(folder, PACKED, corpus=corpus)
    return folder


def config_flag(folder, content):
    (folder / "zero.json").write_text(json.dumps(content))
    return f"--deepspeed-config {folder / 'zero.json'}"


@slow
def test_a_run_moves_between_engines_and_through_stage_two_with_offload(megatron, tmp_path, corpus):
    stage_two = config_flag(tmp_path, {"zero_optimization": {"stage": 2, **OFFLOAD}})
    for flags in (f"{ZERO} --sharding full", f"{PACKED} PP 2", f"{ZERO} {stage_two}"):
        train(tmp_path, f"{flags} --exit-interval 3", corpus=corpus, ranks=2)
    assert_same_run(records(tmp_path), records(megatron))
    assert cli.main(["generate", str(tmp_path), "--prompt=the cat", "--max-new-tokens=2"]) == 0
    assert cli.main(["export", str(tmp_path), f"--output={tmp_path / 'exported'}"]) == 0
    passed_on = deepspeed_config(
        (read_command_line([*stage_two.split(), "--hidden-size=32", DEEPSPEED])),
        micro_batches=1,
    )
    assert passed_on["zero_optimization"] == {"stage": 2, **OFFLOAD}


@slow
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_an_overflow_skips_the_step_and_lowers_the_scale(tmp_path, corpus, sharding):
    flags = f"{ZERO} --sharding {sharding} --fp16 --initial-loss-scale {2**30} --hysteresis 1"
    lines = train(tmp_path, f"{flags} --exit-interval 2 --save-interval 1", corpus=corpus, ranks=2)
    assert [(line["grad_norm"], line["loss_scale"]) for line in lines] == [
        (None, 2**30),
        (None, 2**29),
    ]
    first, second = map(weights, sorted(tmp_path.glob("checkpoints/iter_*")))
    assert torch.equal(first, second)


def noting_events(argv):
    from megatron.training.callbacks import VALID_EVENTS, Callback

    from megatron_ext.pretrain import main

    seen = []

    def noter(event):
        return lambda self, context: seen.append([event, context.train_state.iteration])

    noting = type("Noting", (Callback,), {event: noter(event) for event in VALID_EVENTS})
    assert main(argv, callbacks=[noting()]) == 0
    print(json.dumps([seen, sorted(VALID_EVENTS)]))


def test_a_callback_sees_the_same_events_under_both_engines(tmp_path, corpus):
    def events(engine):
        flags = f"--engine {engine} --train-iters 4 --save-interval 3 --split 70,15,15"
        job = start(tmp_path / engine, flags, corpus=corpus, main=noting_events)
        return json.loads(job.wait().check().output.splitlines()[-1])

    seen, every_event = events("megatron")
    assert sorted({event for event, _ in seen}) == every_event
    assert events("deepspeed")[0] == seen


def without_the_stage_0_patch(argv):
    from megatron_ext.patches import deepspeed_stage_0

    deepspeed_stage_0.apply = lambda *_: None
    return pretrain(argv)


@slow
def test_stock_deepspeed_takes_wrong_steps_at_stage_0(megatron, tmp_path, corpus):
    train(tmp_path, f"{ZERO} --sharding none --fp16", corpus=corpus, main=without_the_stage_0_patch)
    with pytest.raises(AssertionError, match=r"loss|grad_norm"):
        assert_same_run(records(tmp_path), records(megatron), 2e-3)


def allowing_every_setting(argv):
    from megatron_ext.training.engines.deepspeed import config_file

    config_file.ONLY.clear()
    return pretrain(argv)


@slow
def test_a_setting_that_would_scramble_the_weights_is_caught(tmp_path, corpus):
    reordered = config_flag(tmp_path, {"zero_optimization": {"round_robin_gradients": True}})
    options = {"corpus": corpus, "ranks": 2}
    assert "round_robin_gradients" in refusal(tmp_path, f"{ZERO} {reordered}", **options)
    result = start(tmp_path, f"{ZERO} {reordered}", main=allowing_every_setting, **options).wait()
    assert 0 not in result.statuses and "where it says" in result.output


def watching_memory(argv):
    from megatron_ext.training.engines.deepspeed import engine

    start_engine = engine.start_engine

    def watched(*given, **options):
        print(f"peak {peak_bytes(lambda: start_engine(*given, **options), torch.device('cpu'))}")
        raise SystemExit(3)

    engine.start_engine = watched
    return pretrain(argv)


@slow
def test_zero_3_partitions_the_model_as_it_is_built(tmp_path, corpus):
    """A rank's weights, masters and gradients are three quarters of the model; a whole one on top
    of its weights would be five."""
    flags = f"{ZERO} --sharding full --num-layers 24 --hidden-size 128 --global-batch-size 8"
    start(tmp_path, flags, corpus=corpus, ranks=4, main=watching_memory, on_gpu=False).wait()
    found = re.findall(r"peak (\d+)", (tmp_path / "train.log").read_text())
    peaks = [int(peak) / (24 * 12 * 128**2 * 4) for peak in found]
    assert len(peaks) == 4 and max(peaks) < 1.15, peaks


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("PP 2", {}, "--pipeline-model-parallel-size is not supported"),
        ("--sequence-parallel", {}, "--sequence-parallel is not supported"),
        ("--sharding full", {"zero_optimization": {"stage": 2}}, "conflicts with --sharding"),
        ("", {"fp16": {"enabled": True}}, "conflicts with --fp16"),
        ("", {"optimizer": {"type": "Adam"}}, "conflicts with --lr"),
        ("--clip-grad 2", {"gradient_clipping": 1}, "conflicts with --clip-grad"),
        ("", {"zero_optimization": {"stag": 2}}, "DeepSpeed refuses its configuration"),
        ("--engine megatron", {}, "needs --engine deepspeed"),
    ],
)
def test_conflicts_are_named(tmp_path, corpus, flags, content, message):
    assert message in refusal(
        tmp_path, f"{ZERO} {flags} {config_flag(tmp_path, content)}", corpus=corpus
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "must hold one JSON object"),
        ('{"fp16": {}, "fp16": {}}', "'fp16' is repeated"),
        ('{"zero_optimisation": {}}', "did you mean zero_optimization"),
        ('{"zero_optimization": true}', "must be an object"),
        ('{"gradient_allreduce_op": "sum"}', "does not support 'gradient_allreduce_op'"),
        ('{"zero_optimization": {"zenflow": {}}}', "does not support zero_optimization.zenflow"),
        ('{"zero_optimization": {"offload_param": {"device": "nvme"}}}', 'device = "nvme"'),
        ('{"train_batch_size": "12"}', 'cannot be "12"'),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(tmp_path, text, message):
    (tmp_path / "zero.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        (read_command_line([DEEPSPEED, f"--deepspeed-config={tmp_path / 'zero.json'}"]))


def test_the_files_numbers_count_where_no_flag_is_given(tmp_path):
    content = {
        "train_batch_size": 48,
        "gradient_clipping": "auto",
        "fp16": {"initial_scale_power": 9},
    }
    flags = read_command_line([DEEPSPEED, *config_flag(tmp_path, content).split()])
    flags = flags.filled({"global_batch_size": 8, "initial_loss_scale": 2}, {})
    assert (flags.global_batch_size, flags.initial_loss_scale, flags.clip_grad) == (48, 512, 1)


KEYS = st.sampled_from([*SECTIONS, "stage", "enabled", "loss_scale", "initial_scale_power"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "x"])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_any_json_is_taken_or_refused_by_name(tmp_path_factory, content):
    file = config_flag(tmp_path_factory.getbasetemp(), content).split()
    try:
        flags = read_command_line([DEEPSPEED, "--hidden-size=32", *file])
        assert deepspeed_config(flags, 1)["zero_optimization"]["stage"] in (0, 1, 2, 3)
    except UsageError as error:
        assert "zero.json" in str(error)
