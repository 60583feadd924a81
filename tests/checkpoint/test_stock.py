"""Checkpoints from and to stock Megatron, against its own save and load."""

import argparse
import json
import os
import shutil
from dataclasses import replace

import pytest
import stock_megatron
import torch
from launching import Job, refusal, train
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from stock_megatron import POSITIONS, TOKENS

from megatron_ext import cli
from megatron_ext.checkpoint.stock_settings import read_common_state
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

SIZES = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 16"
MODERN_FLAGS = """--swiglu --normalization RMSNorm --position-embedding-type rope --rotary-base 50
    --group-query-attention --num-query-groups 2 --disable-bias-linear --add-qkv-bias
    --qk-layernorm --untie-embeddings-and-output-weights --norm-epsilon 1e-2"""
MODERN = dict(
    swiglu=True, normalization="RMSNorm", position_embedding_type="rope", rotary_base=50,
    num_query_groups=2, add_bias_linear=False, add_qkv_bias=True, qk_layernorm=True,
    untie_embeddings_and_output_weights=True, layernorm_epsilon=1e-2,
)  # fmt: skip
ROPE_FLAGS = "--position-embedding-type rope --max-position-embeddings 16 --rotary-base 50"
HALVES = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"


@torch.no_grad()
def logits(model):
    model = model if isinstance(model, torch.nn.Module) else load_model(model, device="cpu")
    return model(TOKENS, POSITIONS, None)[..., :300]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5)


def small(**options):
    sizes = dict(num_layers=2, hidden_size=32, num_attention_heads=4, vocab_size=300)
    model = build_model("tiny", device="cpu", seq_length=16, **sizes | options).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    return model


def sagpt(capfd, *words):
    """Run a command, and return its figures or its message."""
    capfd.readouterr()
    status = cli.main([*" ".join(map(str, words)).split(), "--json"])
    out, err = capfd.readouterr()
    assert status in (0, 2)
    return err if status else json.loads(out)


def save_core(folder, ours, local_names=False, metadata=None, common=None, **config):
    """Save as a script on megatron-core alone does, with no arguments."""
    config = replace(ours.config, **config)
    spec = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization=config.normalization
    )
    if local_names:
        spec.submodules.sharded_state_dict_keys_map = {}
    shape, groups = ours.shape, ours.pg_collection
    model = GPTModel(
        config, spec, 384, 16, position_embedding_type=shape.position_embedding_type,
        share_embeddings_and_output_weights=not shape.untie_embeddings_and_output_weights,
        pg_collection=groups,
    )  # fmt: skip
    model.load_state_dict(ours.state_dict(), strict=not config.num_moe_experts)
    state = model.sharded_state_dict(metadata={"dp_cp_group": groups.dp_cp, **(metadata or {})})
    folder.mkdir()
    dist_checkpointing.save(state | (common or {}), str(folder))
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    Job(stock_megatron.save, f"{SIZES} {MODERN_FLAGS} {HALVES}", folder, ranks=4).wait().check()
    return folder


def test_import_needs_no_flag(saved, tmp_path, capfd, corpus):
    expected = torch.load(saved / "logits.pt")
    figures = sagpt(capfd, "import", saved / "save", "--output", tmp_path / "both")
    assert figures["vocab_size"] == 300 and not figures["assumed"]
    assert load_model(tmp_path / "both").shape == small(**MODERN).shape
    assert_close(logits(tmp_path / "both"), expected)

    step = shutil.copytree(saved / "save" / "iter_0000007", tmp_path / "step")
    (step / "run_config.yaml").rename(tmp_path / "run_config.yaml")
    sagpt(capfd, "import", step, "--output", tmp_path / "args", "--tokenizer", corpus)
    assert_close(logits(tmp_path / "args"), expected)
    assert load_tokenizer(tmp_path / "args").model == load_tokenizer(corpus).model

    (tmp_path / "run_config.yaml").rename(step / "run_config.yaml")
    torch.save({}, step / "common.pt")
    sagpt(capfd, "import", step, "--output", tmp_path / "config")
    assert_close(logits(tmp_path / "config"), expected)

    for flag, words in (
        ("--rotary-base 9", "--rotary-base is 50"),
        ("--vocab-size 513", "for 512"),
    ):
        assert words in sagpt(capfd, "import", step, "--output", tmp_path / "no", flag)
    with pytest.raises(UsageError, match="sagpt import"):
        load_model(saved / "save")


@pytest.mark.slow
def test_training_starts_from_it(saved, tmp_path, corpus):
    flags = "--train-iters 1 --global-batch-size 3 --lr 0 --eval-iters 0"
    options = dict(corpus=corpus, base=flags)
    train(tmp_path / "run", f"--pretrained-checkpoint {saved}/save", ranks=3, **options)
    assert_close(logits(tmp_path / "run"), torch.load(saved / "logits.pt"))
    assert "--pretrained-checkpoint" in refusal(tmp_path / "no", f"--load {saved}/save", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--no-bias-gelu-fusion", "--squared-relu --no-bias-gelu-fusion"]
)
def test_a_tied_model_keeps_its_activation(tmp_path, capfd, flags):
    Job(stock_megatron.save, f"{SIZES} {flags} {HALVES}", tmp_path, ranks=4).wait().check()
    sagpt(capfd, "import", tmp_path / "save", "--output", tmp_path / "ours")
    assert_close(logits(tmp_path / "ours"), torch.load(tmp_path / "logits.pt"))


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"local_names": True},
        {"local_names": True, "metadata": {"non_homogeneous_layers": True}},
        {"metadata": {"singleton_local_shards": True}},
    ],
)
def test_without_arguments_flags_say_what_tensors_cannot(tmp_path, capfd, how):
    model = small(**MODERN)
    command = ("import", save_core(tmp_path / "stock", model, **how), "--output", tmp_path / "ours")
    message = sagpt(capfd, *command)
    assert "--num-attention-heads, --position-embedding-type, --max-position-embeddings" in message
    assert "does not fit" in sagpt(capfd, *command, ROPE_FLAGS, "--num-attention-heads 5")
    figures = sagpt(capfd, *command, ROPE_FLAGS, "--num-attention-heads 4 --norm-epsilon 1e-2")
    assert figures["vocab_size"] == 384 and "rotary_percent=1.0" in figures["assumed"]
    assert_close(logits(tmp_path / "ours"), logits(model))


def test_older_arguments_and_zero_centred_norms(tmp_path, capfd):
    model = small(layernorm_epsilon=0.1, openai_gelu=True)
    expected = logits(model)
    for name, parameter in model.named_parameters():
        parameter.data -= float(name.endswith("norm.weight"))
    stock = save_core(tmp_path / "stock", model)
    args = dict(num_attention_heads=4, norm_epsilon=0.1, apply_layernorm_1p=True)
    torch.save({"args": argparse.Namespace(**args, bias_gelu_fusion=True)}, stock / "common.pt")
    sagpt(capfd, "import", stock, "--output", tmp_path / "ours")
    assert_close(logits(tmp_path / "ours"), expected)


def test_other_models_and_formats_are_named(tmp_path, capfd):
    args = argparse.Namespace(num_attention_heads=4, window_size=(4, 0))
    save_core(tmp_path / "window", small(), common={"args": args})
    save_core(tmp_path / "experts", small(add_bias_linear=False), num_moe_experts=2)
    for name in ("torch/iter_0000001/mp_rank_00/model_optim_rng.pt", "zarr/embedding/.zarray"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    cut = save_core(tmp_path / "cut", small(), common={"args": {"num_attention_heads": 4}})
    for file in cut.glob("*.distcp"):
        os.truncate(file, file.stat().st_size // 2)
    cases = dict(window="window_size=(4, 0)", experts="MoE", torch="`torch` format", zarr="`zarr`")
    for name, words in (cases | {"cut": "damaged"}).items():
        assert words in sagpt(capfd, "import", tmp_path / name, "--output", tmp_path / "no")
    assert not (tmp_path / "no").exists()


class Call:
    def __init__(self, function, *args):
        self.__reduce_ex__ = lambda _: (function, args)


def test_a_pickle_in_the_arguments_is_never_run(tmp_path):
    kept = tmp_path / "kept"
    kept.mkdir()
    args = argparse.Namespace(heads=4, other=Call(shutil.rmtree, str(kept)))
    torch.save({"args": args}, tmp_path / "common.pt")
    assert read_common_state(tmp_path, None)["args"].heads == 4
    torch.save({"args": Call(os.rmdir, str(kept))}, tmp_path / "common.pt")
    with pytest.raises(UsageError, match="would run code"):
        read_common_state(tmp_path, None)
    assert kept.exists()
    torch.load(tmp_path / "common.pt", weights_only=False)
    assert not kept.exists()


@pytest.mark.parametrize(
    ("options", "layout"), [({}, ""), pytest.param(MODERN, HALVES, marks=pytest.mark.slow)]
)
def test_megatron_loads_an_export_strictly(tmp_path, capfd, corpus, options, layout):
    model, out = small(**options), tmp_path / "out"
    model.objective = PrefixLM(block_size=2)
    save_model(model, tmp_path / "ours", tokenizer=corpus)
    figures = sagpt(capfd, "export", tmp_path / "ours", "--format megatron --output", out)
    flags = " ".join([*figures["megatron_flags"], layout])
    Job(
        stock_megatron.load, flags, out, tmp_path / "logits.pt", ranks=4 if layout else 1
    ).wait().check()
    assert_close(torch.load(tmp_path / "logits.pt"), logits(model))

    assert sagpt(capfd, "import", out, "--output", tmp_path / "back")["tokenizer"]
    back = load_model(tmp_path / "back", device="cpu")
    assert (back.shape, back.objective) == (model.shape, model.objective)
    assert torch.equal(logits(back), logits(model))
