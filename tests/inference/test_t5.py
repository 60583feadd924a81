"""T5, T5 v1.1 and Flan-T5 against transformers, and inference with an encoder-decoder."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from launching import Job, assert_same_run, train
from safetensors.torch import load_file, save_file
from transformers.activations import ACT2FN

from megatron_ext import cli
from megatron_ext.convert import t5
from megatron_ext.convert.base import Weight
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.importing import import_model
from megatron_ext.inference import generate
from megatron_ext.inference.evaluation import evaluate
from megatron_ext.masks import build_batch
from megatron_ext.models import build_model, load_model, save_model
from megatron_ext.models.build import activation_fields
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

slow = pytest.mark.slow
IDS = [(7 * i * i + 3) % 298 + 2 for i in range(60)]
SIZES = {"vocab_size": 300, "d_model": 24, "d_kv": 8, "d_ff": 40, "num_heads": 4, "num_layers": 2}
SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
MODELS = {
    "t5": {"num_decoder_layers": 1, "decoder_start_token_id": 0},
    "v1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    | {"num_decoder_layers": 3, "decoder_start_token_id": 5},
}


def open_model(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)


def their_logits(model, ids, prefix):
    answer = torch.tensor([ids[prefix:]])
    return model(torch.tensor([ids[:prefix]]), labels=answer, use_cache=False).logits[0]


@torch.no_grad()
def assert_same_model(ours, theirs, ids, prefixes=(1, 35)):
    batch = build_batch(torch.tensor([ids] * len(prefixes)), prefixes)
    logits = ours(*batch[:2], batch.spans, unpadded=True).cpu()
    for row, prefix in zip(logits, prefixes, strict=True):
        expected = their_logits(theirs, ids, prefix)
        torch.testing.assert_close(row[prefix - 1 :], expected, rtol=0, atol=1e-3)
        print(f"logits within {(row[prefix - 1 :] - expected).abs().max():.1e}")


def assert_same_text(ours, theirs, prompts, count=12):
    for prompt, found in zip(prompts, generate(ours, prompts, max_new_tokens=count), strict=True):
        wanted = theirs.generate(torch.tensor([prompt]), max_new_tokens=count, use_cache=False)
        assert found == [token for token in wanted[0, 1:].tolist() if token != 1]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model as transformers saved it, and as imported."""
    root = tmp_path_factory.mktemp("t5")
    torch.manual_seed(0)
    for name, settings in MODELS.items():
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES | settings))
        if "tie_word_embeddings" in settings:
            model.lm_head = torch.nn.Linear(24, 300, bias=False)
        for key, parameter in model.named_parameters():
            parameter.data.normal_(float("norm" in key), 1.0 if "bias" in key else 0.3)
        model.save_pretrained(root / name)
        assert import_model(str(root / name), root / f"{name}-in")["unused_weights"] == []
    return root


@pytest.mark.parametrize("name", MODELS)
def test_it_comes_in_and_goes_out(models, tmp_path, name):
    ours, source = load_model(models / f"{name}-in"), open_model(models / name)
    assert ours.shape.untie_embeddings_and_output_weights == (name == "v1.1")
    assert_same_model(ours, source, IDS)
    assert_same_text(ours, source, [[*IDS[:30], 1], [9, 1], [*IDS[20:27], 1]])
    assert export_model(models / f"{name}-in", tmp_path / "out")["family"] == "t5"
    back = open_model(tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert_same_model(ours, back, IDS)
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert written["tie_word_embeddings"] == (name == "t5")  # which transformers 4 goes by
    import_model(str(tmp_path / "out"), tmp_path / "again")
    assert load_model(tmp_path / "again").shape == ours.shape


def test_the_relative_bias_gets_the_gradient_that_transformers_gives_it(models):
    ours, theirs = load_model(models / "v1.1-in"), open_model(models / "v1.1")
    batch = build_batch(torch.tensor([IDS]), [35])
    ours(*batch[:2], batch.spans, labels=batch.labels, loss_mask=batch.loss_mask).sum().backward()
    logits = their_logits(theirs, IDS, 35)
    F.cross_entropy(logits, torch.tensor(IDS[35:]), reduction="sum").backward()
    for stack in ("encoder", "decoder"):
        wanted = theirs.get_parameter(f"{stack}.{t5.BIAS}.weight").grad.T
        found = ours.get_parameter(f"{stack}_bias.weight").grad.cpu()
        # Entries are sums that cancel. If each of transformers' own matmuls rounds the last bit
        # another way, they move by up to 2.1e-4 of the largest.
        largest = float(wanted.abs().max())
        torch.testing.assert_close(found, wanted, rtol=0, atol=3e-4 * largest)
        assert largest > 0.01


@pytest.mark.parametrize(
    ("key", "wrong"),
    [
        ("cross_attention.linear_kv.", Weight("EncDecAttention.k", "EncDecAttention.v")),
        ("decoder_bias.", t5.T5.weights["encoder_bias."]),
    ],
)
def test_a_wrong_table_fails_the_check(models, tmp_path, monkeypatch, key, wrong):
    monkeypatch.setitem(t5.T5.weights, key, wrong)
    with pytest.raises(UsageError, match="logits differ"):
        import_model(str(models / "t5"), tmp_path / "in")


@pytest.mark.parametrize(("function", "is_gated"), t5.ACTIVATIONS)
def test_each_activation_is_that_of_transformers(function, is_gated):
    given = transformers.T5Config(dense_act_fn=function, is_gated_act=is_gated)
    shape = t5.T5.to_shape(given.to_dict())
    back = transformers.T5Config(**t5.T5(shape).to_config())
    assert (back.dense_act_fn, back.is_gated_act) == (function, is_gated)
    ours, gated = activation_fields(shape).values()
    x = torch.linspace(-4, 4, 33)
    assert gated == is_gated and (ours(x) - ACT2FN[function](x)).abs().max() < 1e-6


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_the_one_embedding_may_have_a_stacks_name(models, tmp_path, stack):
    source = shutil.copytree(models / "v1.1", tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors[f"{stack}.embed_tokens.weight"] = embedding = tensors.pop("shared.weight").clone()
    save_file({k: v.clone() for k, v in tensors.items()}, source / "model.safetensors")
    import_model(str(source), tmp_path / "in")
    weights = load_model(tmp_path / "in").state_dict()
    assert weights["embedding.word_embeddings.weight"][: len(embedding)].equal(embedding)
    assert weights["output_layer.weight"][: len(embedding)].equal(tensors["lm_head.weight"])


def test_what_has_no_counterpart_is_refused_by_name(models, tmp_path):
    source = shutil.copytree(models / "v1.1", tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    own = {"decoder.embed_tokens.weight": tensors["shared.weight"] + 1}
    save_file(tensors | own, source / "model.safetensors")
    with pytest.raises(UsageError, match=r"decoder\.embed_tokens\.weight is not shared"):
        import_model(str(source), tmp_path / "in")
    with pytest.raises(UsageError, match="dense_act_fn=relu with is_gated_act=True"):
        t5.T5.to_shape(transformers.T5Config(feed_forward_proj="gated-relu").to_dict())
    save_model(build_model("tiny", architecture="encoder-decoder", hidden_size=8), tmp_path / "new")
    with pytest.raises(UsageError, match="t5 cannot express position_embedding_type=learned"):
        export_model(tmp_path / "new", tmp_path / "out")


@pytest.mark.parametrize(
    ("positions", "objective"),
    [
        ("rope", PrefixLM()),
        ("learned_absolute", PrefixLM("none")),
        ("relative", PrefixLM(3, reset_attention_mask=True, reset_position_ids=True, eod_id=3)),
    ],
)
def test_generation_runs_the_encoder_once_and_gives_what_training_would(positions, objective):
    sizes = {"hidden_size": 32, "vocab_size": 300, "seq_length": 24, "init_method_std": 0.3}
    model = build_model(
        "tiny", architecture="encoder-decoder", position_embedding_type=positions, seed=1, **sizes
    )
    model.objective, calls = objective, []
    for module in (model.encoder, model.decoder.layers[0].cross_attention.linear_kv):
        module.register_forward_hook(lambda *_: calls.append(1))
    prompts = [IDS[:20], [8], [*IDS[:6], 3, *IDS[9:14]]]
    continuations = generate(model, prompts, max_new_tokens=8)
    assert len(calls) == 2 and [len(each) for each in continuations] == [5, 8, 8]
    for prompt, new in zip(prompts, continuations, strict=True):
        visible = prompt[::-1].index(3) if objective.splitting_id in prompt else len(prompt)
        batch = objective.batch(torch.tensor([prompt + new]), [objective.prompt_prefix(visible)])
        assert model(*batch[:2], batch.spans)[0, len(prompt) - 1 :].argmax(-1).tolist() == new


def test_evaluation_gives_the_loss_of_transformers(models):
    ours, theirs = load_model(models / "t5-in"), open_model(models / "t5")
    figures = evaluate(ours, np.array(IDS), seq_length=59, batch_size=1, prefix_length=20)
    wanted = F.cross_entropy(their_logits(theirs, IDS, 20), torch.tensor(IDS[20:])).item()
    assert (figures["target_tokens"], figures["prefix"]["loss"]) == (40, pytest.approx(wanted))


def compare_in_parts(root):
    layout = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    source = open_model(root / "v1.1")
    source.decoder.block, source.config.num_decoder_layers = source.decoder.block[:2], 2
    assert_same_text(load_model(root / "even-in", **layout), source, [[*IDS[:30], 1], [9, 1]])


@slow
def test_it_generates_across_shards_and_stages(models):
    source = shutil.copytree(models / "v1.1", models / "even")
    config = json.loads((source / "config.json").read_text()) | {"num_decoder_layers": 2}
    (source / "config.json").write_text(json.dumps(config))
    import_model(str(source), models / "even-in")
    Job(compare_in_parts, models, ranks=4).wait().check()


@slow
def test_it_trains_on_with_adafactor_and_goes_out(models, tmp_path, corpus):
    base = "--seq-length 32 --global-batch-size 4 --train-iters 3 --eval-iters 0 --lr 1e-2"
    flags = f"--pretrained-checkpoint {models / 'v1.1-in'} --optimizer adafactor"
    one = train(tmp_path / "one", flags, corpus=corpus, base=base)
    two = train(tmp_path / "two", f"{flags} TP 2", corpus=corpus, base=base, ranks=2)
    assert_same_run(two, one)
    export_model(tmp_path / "two", tmp_path / "out")
    before, after = open_model(models / "v1.1"), open_model(tmp_path / "out")
    assert_same_model(load_model(tmp_path / "one"), after, IDS)
    for name in (f"encoder.{t5.BIAS}.weight", f"decoder.{t5.BIAS}.weight"):
        assert (before.get_parameter(name) - after.get_parameter(name)).abs().max() > 1e-3


PROMPT = "translate English to German: The house is wonderful, and the garden is small."
GAPS = "The <extra_id_0> walks in <extra_id_1> park"


def compare_real(folder, source, tp):
    theirs, text = open_model(source), transformers.AutoTokenizer.from_pretrained(source)
    ours, prompt = load_model(folder, tensor_model_parallel_size=tp), text.encode(PROMPT)
    assert_same_model(ours, theirs, prompt + text.encode("Das Haus ist schön."), [len(prompt)])
    assert_same_text(ours, theirs, [prompt, text.encode("Who wrote Hamlet?")])


@slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_weights_come_in_and_go_out(tmp_path, capsys, name):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from megatron_ext.inference.harness import SemiAutoregressiveLM

    ours, out = tmp_path / "in", tmp_path / "out"
    assert import_model(name, ours)["unused_weights"] == []
    export_model(ours, out)
    compare_real(ours, name, 1)
    Job(compare_real, ours, out, 2, ranks=2).wait().check()

    exported = open_model(out)
    exported.config.tie_word_embeddings = False  # or the harness ties Flan-T5's own head away
    harnesses = SemiAutoregressiveLM(str(ours), batch_size=2), HFLM(exported)

    def ask(method, *arguments):
        requests = [Instance(method, {}, each, 0) for each in arguments]
        return [getattr(harness, method)(requests) for harness in harnesses]

    found, wanted = ask("loglikelihood", (PROMPT, " Das Haus"), ("Is ice cold?", " yes"))
    assert np.array(found) == pytest.approx(np.array(wanted), abs=1e-3)
    found, wanted = ask("generate_until", (PROMPT, {"until": ["\n"], "max_gen_toks": 20}))
    assert found == wanted and found[0].startswith("Das Haus ist")
    capsys.readouterr()
    prompts = ["--prompt", PROMPT, "--prompt", GAPS, "--max-new-tokens", "20"]
    assert cli.main(["generate", str(ours), *prompts, "--json"]) == 0
    translated, filled = json.loads(capsys.readouterr().out)["samples"]
    assert translated["continuation"] == found[0]
    ids = torch.tensor([harnesses[1].tokenizer.encode(GAPS)])
    wanted = exported.generate(ids, max_new_tokens=20)[0, 1:].tolist()
    assert filled["token_ids"] == [token for token in wanted if token != 1]
