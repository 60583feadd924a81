"""Llama, Mistral, Qwen2 and Qwen3, against transformers' own loading and saving."""

import json
import re
import shutil

import pytest
import torch
import transformers
from byte_tokenizer import write_byte_tokenizer
from comparing import TEXT, assert_same_model
from launching import Job, refusal, train
from safetensors.torch import load_file, save_file

from megatron_ext import cli
from megatron_ext.convert import llama, rotary
from megatron_ext.convert.base import Weight
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.importing import import_model
from megatron_ext.inference import generate
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.util.errors import UsageError

IDS = [(7 * i * i + 3) % 300 for i in range(40)]
SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "eos_token_id": [5, 6],
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR = {"rope_type": "linear", "factor": 3.0}
MODELS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "head_dim": 16}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}),
    "mistral": ("mistral", {"sliding_window": 16384, "head_dim": 12}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
}


def open_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model as transformers saved it, in bf16 and in several files, and as imported."""
    root = tmp_path_factory.mktemp("families")
    torch.manual_seed(0)
    for name, (family, settings) in MODELS.items():
        config = transformers.AutoConfig.for_model(family, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, parameter in model.named_parameters():  # norms and biases must differ too
            parameter.data.normal_(float("norm" in key), 0.2)
        model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[5, 6, 7])
        model.bfloat16().save_pretrained(root / name, max_shard_size="30KB")
        assert len(list((root / name).glob("*.safetensors"))) > 1
        assert import_model(str(root / name), root / f"{name}-in")["unused_weights"] == []
    return root


@pytest.mark.parametrize("name", MODELS)
def test_a_family_comes_in_and_goes_out(models, tmp_path, name):
    ours, source = load_model(models / f"{name}-in"), open_model(models / name)
    assert_same_model(ours, source, IDS)
    assert export_model(models / f"{name}-in", tmp_path / "out")["family"] == MODELS[name][0]
    back = open_model(tmp_path / "out")
    assert type(back) is type(source) and back.config.eos_token_id == [5, 6]
    assert back.generation_config.to_dict() == source.generation_config.to_dict()
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert_same_model(ours, back, IDS)


def compare_in_halves(root):
    for name in MODELS:
        ours = load_model(root / f"{name}-in", tensor_model_parallel_size=2)
        assert_same_model(ours, open_model(root / name), IDS)


def test_every_family_agrees_at_tp_2(models):
    Job(compare_in_halves, models, ranks=2).wait().check()


@pytest.mark.slow
def test_a_run_at_tp_2_goes_out_in_16_bits_with_the_settings_that_came_in(models, tmp_path, corpus):
    flags = f"--pretrained-checkpoint {models / 'qwen3-in'} TP 2 --seq-length 16 --train-iters 1"
    train(tmp_path / "run", flags + " --global-batch-size 2", corpus=corpus, ranks=2, base="")
    ours, end = load_model(tmp_path / "run"), load_tokenizer(tmp_path / "run").eod_id
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        out = tmp_path / name
        assert cli.main(["export", str(tmp_path / "run"), f"--output={out}", "--dtype", name]) == 0
        assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {dtype}
        assert transformers.AutoConfig.from_pretrained(out).dtype == dtype
    theirs = open_model(out)
    assert theirs.generation_config.eos_token_id == [5, 6, 7, end]
    assert theirs.generation_config.temperature == 0.6
    assert_same_model(ours.half().float(), theirs, IDS)


def test_the_configuration_of_transformers_4_is_read_and_written(models, tmp_path):
    export_model(models / "llama3-in", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    del config["rope_parameters"]
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, LLAMA3)
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    import_model(str(tmp_path / "out"), tmp_path / "in")
    assert load_model(tmp_path / "in").shape == load_model(models / "llama3-in").shape


@pytest.mark.parametrize(
    ("key", "wrong"),
    [
        ("mlp.linear_fc1.", Weight("mlp.up_proj", "mlp.gate_proj")),
        ("self_attention.linear_qkv.", Weight(*(f"self_attn.{x}_proj" for x in "qkv"))),
    ],
    ids=["gate and up swapped", "heads not interleaved"],
)
def test_a_wrong_table_fails_in_both_directions(models, tmp_path, monkeypatch, key, wrong):
    monkeypatch.setitem(llama.LlamaLike.weights, key, wrong)
    with pytest.raises(UsageError, match="logits differ"):
        import_model(str(models / "llama3"), tmp_path / "in")
    with pytest.raises(UsageError, match=r"logits differ|config\.json implies"):
        export_model(models / "llama3-in", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_lost_rotary_scaling_fails_the_check(models, tmp_path, monkeypatch):
    def wrong(rope):
        return rotary.from_rope_parameters(rope) | {"rope_scaling_factor": 8.0}

    monkeypatch.setattr(llama, "from_rope_parameters", wrong)
    with pytest.raises(UsageError, match="logits differ"):
        import_model(str(models / "llama3"), tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral", {"sliding_window": 4096}, "sliding_window=4096"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
            | {"layer_types": None},
            "sliding_window=8",
        ),
        ("llama3", {"sliding_window": 4096}, "sliding_window=4096"),
        ("llama3", {"attention_chunk_size": 64}, "attention_chunk_size=64"),
        ("llama3", {"is_causal": False}, "is_causal=False"),
        ("llama3", {"original_max_position_embeddings": 4096}, "position_embeddings=4096"),
        ("llama3", {"per_layer_config": {"1": {"rms_norm_eps": 1e-7}}}, "per_layer_config"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types=chunked_attention"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type=yarn"),
        ("llama3", {"rope_scaling": LLAMA3 | {"low_freq_factor": 2.0}}, "low_freq_factor=2.0"),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": None}}, "theta=None"),
        ("llama3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("llama3", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama3", {"num_hidden_layers": 3}, "lacks the weights model.layers.2."),
        ("llama3", {"vocab_size": 301}, "config.json implies floats [301, 32]"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(models, tmp_path, name, changes, message):
    edit_config(shutil.copytree(models / name, tmp_path / "source"), **changes)
    with pytest.raises(UsageError, match=re.escape(message)) as refused:
        import_model(str(tmp_path / "source"), tmp_path / "in")
    assert not (tmp_path / "in").exists()
    if advice := re.search(r"set (\w+) to (\d+) in config.json", str(refused.value)):
        edit_config(tmp_path / "source", **{advice[1]: int(advice[2])})
        import_model(str(tmp_path / "source"), tmp_path / "in")


def test_generation_settings_in_config_json_are_kept(models, tmp_path):
    edit_config(shutil.copytree(models / "qwen2", tmp_path / "source"), repetition_penalty=1.5)
    (tmp_path / "source/generation_config.json").unlink()
    import_model(str(tmp_path / "source"), tmp_path / "in")
    export_model(tmp_path / "in", tmp_path / "out")
    for name in ("source", "out"):
        assert open_model(tmp_path / name).generation_config.repetition_penalty == 1.5


def test_a_tokenizer_may_be_wider_than_its_model(tmp_path):
    """Its last token, the start token, has no row. Data that has it needs the advised size."""
    model = build_model("tiny", vocab_size=259, num_layers=1, hidden_size=32, seq_length=16)
    save_model(model, tmp_path / "model")
    tokenizer = write_byte_tokenizer(tmp_path / "bytes", frame="<start> $A")
    (tmp_path / "a.txt").write_text("the red stone " * 9)
    words = ["prepare", f"{tmp_path}/a.txt", f"--tokenizer={tokenizer}", f"-o{tmp_path}/c"]
    flags = f"--pretrained-checkpoint {tmp_path}/model --train-iters 1 --global-batch-size 2"
    options = {"corpus": tmp_path / "c", "base": "--split 1,0,0"}
    assert cli.main([*words, "--no-start-token"]) == 0
    train(tmp_path / "same", flags, **options)
    assert cli.main(words) == 0
    assert "--vocab-size 260" in refusal(tmp_path / "grown", flags, **options)
    train(tmp_path / "grown", f"{flags} --vocab-size 260", **options)
    assert [load_model(tmp_path / x).shape.vocab_size for x in ("same", "grown")] == [259, 260]
    assert load_model(tmp_path / "grown").objective.prompt([5]) == [259, 5]


def test_an_incomplete_download_is_named(models, tmp_path):
    last = max(shutil.copytree(models / "llama3", tmp_path / "source").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-8])
    with pytest.raises(UsageError, match=f"{last.name} is damaged"):
        import_model(str(last.parent), tmp_path / "in")
    last.unlink()
    with pytest.raises(UsageError, match=last.name):
        import_model(str(last.parent), tmp_path / "in")


def test_a_head_of_its_own_is_kept_and_spare_weights_are_named(models, tmp_path):
    source = shutil.copytree(models / "llama3", tmp_path / "source")
    edit_config(source, tie_word_embeddings=True, num_hidden_layers=1)
    unused = import_model(str(source), tmp_path / "in")["unused_weights"]
    assert len(unused) == 9 and all(name.startswith("model.layers.1.") for name in unused)
    assert_same_model(load_model(tmp_path / "in"), open_model(source), IDS)


def test_weights_too_large_for_fp16_are_refused(models, tmp_path):
    export_model(models / "qwen2-in", tmp_path / "source")
    tensors = load_file(tmp_path / "source" / "model.safetensors")
    tensors["model.norm.weight"] = torch.full((32,), 1e5)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")  # as some tools save ties
    save_file(tensors, tmp_path / "edited")
    (tmp_path / "edited").replace(tmp_path / "source" / "model.safetensors")
    import_model(str(tmp_path / "source"), tmp_path / "in")
    with pytest.raises(UsageError, match=r"final_layernorm.weight holds 1e\+05.*--dtype"):
        export_model(tmp_path / "in", tmp_path / "out", "fp16")


@pytest.mark.slow
def test_real_smollm2_comes_in_trains_on_and_goes_out(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    imported, corpus, run, out = (tmp_path / each for each in ("in", "corpus", "run", "out"))
    assert cli.main(["import", name, "--output", str(imported)]) == 0
    ours, theirs, ids = (
        load_model(imported),
        open_model(name),
        load_tokenizer(imported).encode(TEXT),
    )
    assert_same_model(ours, theirs, ids)
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    assert generate(ours, [ids], max_new_tokens=12, temperature=0) == [greedy[0, -12:].tolist()]

    (tmp_path / "a.txt").write_text(f"{TEXT}\n" * 40)
    flags = [f"--tokenizer={imported}", f"--output={corpus}", "--split=line", "--workers=1"]
    assert cli.main(["prepare", str(tmp_path / "a.txt"), *flags]) == 0
    flags = f"""--pretrained-checkpoint {imported} PP 2 --seq-length 16 --global-batch-size 2
        --train-iters 3 --lr 1e-4 --split 1,0,0 --eval-iters 0 --no-save-optim"""
    steps = train(run, flags, corpus=corpus, ranks=2, base="")
    assert len(steps) == 3 and steps[0]["loss"] < 6  # new weights would start at 10.8

    assert cli.main(["export", str(run), "--output", str(out)]) == 0
    trained = open_model(out)
    assert_same_model(load_model(run), trained, ids)
    text = torch.tensor([ids])
    assert trained(text, labels=text).loss < theirs(text, labels=text).loss
    assert trained.generation_config.to_dict() == theirs.generation_config.to_dict()
    assert transformers.AutoTokenizer.from_pretrained(out).encode(TEXT) == ids
