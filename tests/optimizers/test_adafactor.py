"""Adafactor against transformers' on one process, and against one process in every layout."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import PACKED, assert_same_run, numbers, records, refusal, train, weights
from megatron.training.callbacks import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.checkpoint.checksums import read_index
from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.shards import MasterShard
from megatron_ext.models import build_model
from megatron_ext.optimizers.adafactor_update import AdafactorOptions, ShardedAdafactor
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.flags.checks import find_warnings
from megatron_ext.util.errors import UsageError

slow = pytest.mark.slow
FIXTURES = Path(__file__).parents[1] / "fixtures"
PLAIN = f"{PACKED} --optimizer adafactor"
EVERYTHING = f"""{PLAIN} --adafactor-beta1 0.5 --adafactor-scale-parameter --lr 0.05
    --adafactor-clip-threshold 0.8 --swiglu --position-embedding-type rope --group-query-attention
    --num-query-groups 2 --qk-layernorm --normalization RMSNorm"""
VOCABULARY = 50


def small_model():
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "seq_length": 8}
    return build_model("tiny", vocab_size=VOCABULARY, swiglu=True, seed=0, **sizes)


def optimizer_of(model, options, cuts=()):
    """Each parameter is cut at these shares of its length, as the sharded optimizer may."""
    masters = []
    for name, parameter in model.named_parameters():
        edges = [int(share * parameter.numel()) for share in cuts]
        for start, part in zip([0, *edges], parameter.detach().view(-1).tensor_split(edges)):  # noqa: B905
            masters.append(MasterShard(model.placements[name], VOCABULARY, part, start))
    group = {"params": [each.master for each in masters], "lr": 0.01, "weight_decay": 0.1}
    return ShardedAdafactor([group], masters, options)


def give(optimizer, gradients):
    parts = optimizer.param_groups[0]["params"]
    flat = torch.cat([each.flatten() for each in gradients]).split([len(x) for x in parts])
    for part, gradient in zip(parts, flat, strict=True):
        part.grad = gradient


def error_against_transformers(options, size, cuts=(), **theirs):
    from transformers.optimization import Adafactor

    model, draw = small_model(), torch.Generator().manual_seed(1)
    ours = optimizer_of(model, options, cuts)
    rows = [VOCABULARY if "word" in name else None for name, _ in model.named_parameters()]
    actual = [each.detach()[:stop] for each, stop in zip(model.parameters(), rows, strict=True)]
    expected = [each.clone() for each in actual]
    theirs = {"scale_parameter": False, "relative_step": False, "weight_decay": 0.1} | theirs
    reference = Adafactor(expected, lr=0.01, **theirs)
    for step in range(50):
        loudness = size * (1 + 9 * (step % 7 == 3))  # so that some updates are clipped
        gradients = [torch.randn(x.shape, generator=draw).to(x) for x in model.parameters()]
        for gradient, weight in zip(gradients, expected, strict=True):
            gradient.mul_(loudness)[1] = 0  # a row that is never used
            weight.grad = gradient[: len(weight)]
        give(ours, gradients)
        ours.step()
        reference.step()
    assert not model.embedding.word_embeddings.weight[VOCABULARY:].any()
    return max(float((a - b).abs().max()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("size", [100.0, 1e-4, 1e-15])
def test_fifty_steps_match_transformers(size):
    assert error_against_transformers(AdafactorOptions(), size) < 1e-5
    options = AdafactorOptions(0.9, 0.6, 0.7, 1e-20, scale_parameter=True)
    theirs = {"beta1": 0.9, "decay_rate": -0.6, "clip_threshold": 0.7, "eps": (1e-20, 1e-3)}
    cuts = (0.1, 0.11, 0.63)
    assert error_against_transformers(options, size, cuts, scale_parameter=True, **theirs) < 1e-5


def test_the_comparison_notices_an_unclipped_update():
    assert error_against_transformers(AdafactorOptions(clip_threshold=1e9), 1.0) > 1e-3


class Operators(TorchDispatchMode):
    """Records the operators that run, and the most elements that one of them allocates."""

    def __init__(self):
        super().__init__()
        self.names, self.most = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        result = operator(*args, **kwargs or {})
        if not any(each.alias_info for each in operator._schema.returns):
            made = [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]
            self.most = max(self.most, sum(x.numel() for x in made))
        return result


def test_a_step_reads_nothing_back_and_keeps_the_gradients():
    model = small_model()
    optimizer = optimizer_of(model, AdafactorOptions(0.9, scale_parameter=True))
    give(optimizer, [torch.ones_like(each) for each in model.parameters()])
    with Operators() as seen:
        optimizer.step()
    assert not [name for name in seen.names if "local_scalar" in name or "nonzero" in name]
    assert 0 < seen.most <= max(each.numel() for each in model.parameters())
    assert all((each.grad == 1).all() for each in optimizer.param_groups[0]["params"])


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, corpus):
    @functools.cache
    def trained(flags):
        folder = tmp_path_factory.mktemp("one")
        lines = train(folder, f"{flags} --sharding none", corpus=corpus)
        assert lines[-1]["loss"] < lines[0]["loss"] - 0.1
        return folder

    return trained


class CountCollectives(Callback):
    def on_train_step_start(self, context):
        inner = context.optimizer.optimizer

        def counted():
            with Operators() as seen:
                ShardedAdafactor.step(inner)
            assert 2 <= sum(name.startswith("c10d") for name in seen.names) <= 4

        inner.step = counted


def counting(argv):
    from megatron_ext.pretrain import main

    return main(argv, callbacks=[CountCollectives()])


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, "--sharding optimizer"),
        pytest.param(3, "--sharding none", marks=slow),
        pytest.param(3, "--sharding full", marks=slow),
    ],
)
def test_each_sharding_matches_one_process(baseline, tmp_path, corpus, ranks, flags):
    train(tmp_path, f"{PLAIN} {flags}", corpus=corpus, ranks=ranks, main=counting)
    assert_same_run(records(tmp_path), records(baseline(PLAIN)))


@slow
def test_each_leg_may_have_another_layout(baseline, tmp_path, corpus):
    layouts = [(4, "TP 2 --sharding full"), (4, "TP 2 PP 2 CHUNKS 3"), (3, "--sharding optimizer")]
    for ranks, flags in layouts:
        flags = f"{EVERYTHING} {flags} --exit-interval 3"
        train(tmp_path, flags, corpus=corpus, ranks=ranks, main=counting)
    assert_same_run(records(tmp_path), records(baseline(EVERYTHING)))
    torch.testing.assert_close(weights(tmp_path), weights(baseline(EVERYTHING)), rtol=0, atol=1e-5)


@slow
def test_resuming_is_exact(tmp_path, corpus):
    """The two stages cut their copies of the embedding in different places, and one is saved."""
    flags = f"{EVERYTHING} PP 2 --sharding optimizer --fp16 --save-interval 3"
    train(tmp_path / "whole", flags, corpus=corpus, ranks=4)
    again = shutil.copytree(tmp_path / "whole", tmp_path / "again")
    train(again, f"{flags} --ckpt-step 3", corpus=corpus, ranks=4)
    assert numbers(again) == numbers(tmp_path / "whole")
    assert torch.equal(weights(again), weights(tmp_path / "whole"))


def test_a_stored_run_goes_on_with_its_moments(tmp_path):
    expected = json.loads((FIXTURES / "adafactor" / "expected.json").read_text())
    run = shutil.copytree(FIXTURES / "adafactor" / "run", tmp_path / "run")
    index = read_index(find_checkpoint(run)).state_dict_metadata
    sizes = {key: each.size for key, each in index.items() if "fc1.weight" in key}
    key = "decoder.layers.mlp.linear_fc1.weight"
    factors = [sizes[f"optimizer.state.exp_avg_sq_{axis}.{key}"] for axis in ("row", "col")]
    assert (sizes[key], factors) == ((2, 32, 8), [(2, 32), (2, 8)])
    options = {"corpus": FIXTURES / "v1" / "run" / "corpus", "base": expected["flags"]}
    assert "no state for --adafactor-beta1" in refusal(run, "--adafactor-beta1 0.9", **options)
    train(run, **options)
    assert_same_run(records(run), expected["metrics"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--adafactor-beta1 1", r"--adafactor-beta1: must lie in \[0, 1\), not 1"),
        ("--adafactor-eps 0", "--adafactor-eps: must lie in"),
        ("--adafactor-decay-rate -0.8", "--adafactor-decay-rate: must lie in"),
        ("--adafactor-clip-threshold high", "--adafactor-clip-threshold: must be above 0"),
        ("--engine deepspeed", "DeepSpeed engine does not support --optimizer adafactor"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UsageError, match=message):
        read_command_line(["--optimizer", "adafactor", *flags.split()])


def test_another_optimizers_flag_gets_a_warning():
    for flags, warning in [
        ("--adafactor-beta1 0.9", "--adafactor-beta1 has no effect without --optimizer adafactor"),
        ("--optimizer adafactor --adam-eps 1", "--adam-eps has no effect without --optimizer adam"),
    ]:
        assert list(find_warnings(read_command_line(flags.split()))) == [warning]
