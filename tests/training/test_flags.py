"""No flag is silently ignored, and a command's mistakes come in one message."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import SMALL, assert_same_run, pretrain, records, refusal, start, train, weights

from megatron_ext.config.layout import SHARDINGS
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.flags import support as flag_table
from megatron_ext.training.flags.parser import full_parser, own_parser
from megatron_ext.training.flags.support import classify
from megatron_ext.training.resolving.resolve import mistakes_of_a_new_run
from megatron_ext.util.errors import UsageError

NAMES = {a.dest for a in full_parser()._actions} - {a.dest for a in own_parser()._actions}
NAMES.add("accumulate_allreduce_grads_in_fp32")  # Megatron's, to which we add a negation
MODES = list(itertools.product(["megatron", "deepspeed"], SHARDINGS))
TINY = "--num-layers 2 --train-iters 3"


def test_every_flag_is_classified_for_each_engine_and_sharding():
    assert len(NAMES) > 900 and classify("a_new_flag", *MODES[0]) is None
    assert sorted({name for name in NAMES for mode in MODES if not classify(name, *mode)}) == []


def test_every_pattern_matches_a_flag():
    tables = [flag_table.HONOURED, flag_table.HARMLESS, *flag_table.IGNORED.values()]
    tables += [each.patterns for each in flag_table.LIMITED]
    patterns = " ".join(tables).split()
    assert [p for p in patterns if not any(flag_table.matches(p, name) for name in NAMES)] == []


def mistakes(flags):
    try:
        return "\n".join(mistakes_of_a_new_run(read_command_line([*SMALL.split(), *flags]), 1))
    except UsageError as error:
        return str(error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--apply-residual-connection-post-layernorm", "no layer reads it"),
        ("--embedding-min-norm 1 --engine deepspeed", "it needs --engine megatron"),
        ("--save-params-interval 1 --engine deepspeed", "it needs --engine megatron"),
        ("--embedding-min-norm 1 --sharding full", "it needs --sharding optimizer"),
        ("--lr-warmup-iters 8", "--lr-warmup-iters 8 must be below --train-iters 8"),
        ("--split abc", "--split must be up to three numbers"),
        ("--split 0,1,1", "the first above 0"),
        ("--split 98,-2", "--split must be up to three numbers"),
        ("--split 1,1e-2", "--split must be up to three numbers"),
        ("--adam-beta2 1.5", "--adam-beta2 must lie in [0, 1), not 1.5"),
        ("--enable-ft-package", "--enable-ft-package is not supported: the trainer finds a hung"),
        ("--check-for-spiky-loss", "use --on-divergence"),
        ("--optimizer-cpu-offload", "the optimizer's state"),
        ("--fault-injector-ranks 0", "needs the nvidia-resiliency-ext package"),
        ("--profile --profile-step-end 3", "must be above --profile-step-start 10"),
        ("--lr nan", "--lr must be finite"),
        ("--min-lr 1", "--min-lr 1.0 must not exceed --lr 0.003"),
        ("--wandb-project p", "--wandb-project needs --wandb-exp-name"),
        ("--start-weight-decay 0.1", "go together"),
        ("--train-samples 9", "choose one of --train-iters and --train-samples"),
        ("--optimizer lion", "--optimizer must be adafactor or adam or muon or sgd, not lion"),
    ],
)
def test_a_mistake_names_its_flag(flags, message):
    assert message in mistakes(flags.split())
    assert mistakes([]) == ""


@pytest.mark.parametrize("shares", ["949,50,1", " 98, 2", "[98,2,0]", "98:2:0", "98-2-0", "98%,2%"])
def test_a_split_is_taken_as_megatron_takes_it(shares):
    assert mistakes(["--split", shares]) == ""


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize(
    "flags",
    [
        "--profile",
        "--record-memory-history",
        "--log-device-memory-used",
        "--log-memory-to-tensorboard",
        "--gpu-sniff-test-interval 2",
    ],
)
def test_a_flag_that_needs_a_gpu_is_refused_without_one(flags):
    assert f"{flags.split()[0]} needs a GPU" in mistakes(flags.split())


def test_torchs_profiler_and_the_other_reports_need_no_gpu(tmp_path, corpus):
    flags = f"""{TINY} --profile --use-pytorch-profiler --profile-step-start 1 --profile-step-end 2
        --log-memory-interval 1 --log-interval 1 --log-progress --log-throughput --log-straggler
        --train-sync-interval 1 --eval-empty-cuda-cache --async-save --use-persistent-ckpt-worker
        --otel-enabled"""
    output = start(tmp_path, flags, corpus=corpus).wait().check().output
    assert (tmp_path / "torch_profile" / "rank-0.json.gz").exists()
    assert "--use-persistent-ckpt-worker has no effect: --async-save needs no worker" in output
    assert "--otel-enabled has no effect without the nemo-lens package" in output


def test_all_mistakes_come_at_once(tmp_path, corpus):
    flags = "--trian-iters 3 --sed 1 --lr fast --adam-beta2 1.5 --sft TP 3 --block-size 0"
    message = refusal(tmp_path / "run", flags, corpus=corpus)
    for named in ("--trian-iters", "--sed", "--lr", "--adam-beta2", "--sft", "--block-size"):
        assert named in message
    assert "4 attention heads" in message and not (tmp_path / "run").exists()


NUMERIC = sorted(
    action.option_strings[0]
    for action in full_parser()._actions
    if action.type in (int, float) and (classify(action.dest, *MODES[1]) or "?")[0] == "honoured"
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.dictionaries(st.sampled_from(NUMERIC), st.sampled_from(["-1", "0", "1", "3", "x", "inf"]))
)
def test_any_numbers_are_taken_or_refused_without_a_traceback(values):
    assert isinstance(mistakes([f"{flag}={value}" for flag, value in values.items()]), str)


def test_flags_without_an_effect_get_a_warning_and_a_resume_lists_what_changed(
    tmp_path, corpus, other_corpus
):
    flags = f"{TINY} --corpus {corpus} --fp16 --lr 2.7e-3 --rotary-base 5 --muon-momentum 0.5"
    flags += " --exit-interval 2"
    output = start(tmp_path, flags, corpus=other_corpus).wait().check().output
    assert f"warning: --corpus is given twice, and only the last counts: {corpus}" in output
    assert "warning: --rotary-base has no effect without --position-embedding-type rope" in output
    assert "warning: --muon-momentum has no effect" in output and "changed " not in output
    output = start(tmp_path, f"{TINY} --exit-interval 2", corpus=corpus).wait().check().output
    assert "changed    fp16 True -> False; lr 0.0027 -> 0.003; min-lr 0.00027 -> 0.0003" in output


def test_a_run_of_version_1_lists_what_changed_too(tmp_path):
    import json

    v1 = Path(__file__).parents[1] / "fixtures" / "v1"
    run = shutil.copytree(v1 / "run", tmp_path / "run")
    flags = json.loads((v1 / "expected.json").read_text())["flags"]
    job = start(run, f"{flags} --lr 0.125", corpus=run / "corpus", base="")
    assert " -> 0.125" in job.wait().check().output


GROUPS = f"""{TINY} --normalization RMSNorm --qk-layernorm --weight-decay 5 --decoupled-lr 1e-2
    --decoupled-min-lr 1e-3 --rmsnorm-weight-decay-mult 2 --eval-interval 1
    --start-eval-at-iter 2"""


def without_the_patch(argv):
    from megatron_ext.patches import fsdp_weight_decay

    fsdp_weight_decay.apply = lambda: None
    return pretrain(argv)


@pytest.mark.parametrize(
    ("flags", "others"),
    [
        (GROUPS, ["--sharding full", "--engine deepspeed --sharding full"]),
        pytest.param(
            f"{TINY} --qk-layernorm --weight-decay 5 --apply-wd-to-qk-layernorm",
            ["--sharding full", "--engine deepspeed"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["rates and decay", "qk"],
)
def test_parameter_groups_are_the_same_everywhere(tmp_path, corpus, flags, others):
    train(tmp_path / "one", f"{flags} --sharding none", corpus=corpus)
    for number, other in enumerate(others):
        train(tmp_path / str(number), f"{flags} {other}", corpus=corpus)
        assert_same_run(records(tmp_path / str(number)), records(tmp_path / "one"))
        found, wanted = weights(tmp_path / str(number)), weights(tmp_path / "one")
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)
    if flags == GROUPS:
        train(tmp_path / "stock", f"{flags} --sharding full", corpus=corpus, main=without_the_patch)
        assert (weights(tmp_path / "stock") - wanted).abs().max() > 1e-2
