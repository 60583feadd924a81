"""Our lm-eval model against the harness's own, on an export of the same causal weights."""

import json

import datasets
import lm_eval
import pytest
import torch
import transformers
from launching import Job
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokenizer_kinds import LINES, write_gpt2, write_llama, write_sentencepiece

from megatron_ext.checkpoint.manifest import Manifest, write_manifest
from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.checkpoint.tensors import write_tensors
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.importing import import_model
from megatron_ext.inference.harness import SemiAutoregressiveLM
from megatron_ext.masks import build_batch
from megatron_ext.models import build_model
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.objectives.ul2 import UL2
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.tokenizers.sentence_piece import train_tokenizer
from megatron_ext.tokenizers.special import find_tokens, with_tokens
from megatron_ext.util.errors import UsageError

KINDS = {
    "trained here": lambda folder: train_tokenizer(LINES, 330),
    "sentencepiece": lambda folder: read_tokenizer(write_sentencepiece(folder)),
    "llama": lambda folder: read_tokenizer(write_llama(folder)),
    "gpt2": lambda folder: read_tokenizer(write_gpt2(folder)),
}
CONTEXTS = ["the cat", "a green house ", "<s>we stop</s> then", " ".join(LINES[:5]), "é"]
PAIRS = [(context, " dog runs") for context in ["", *CONTEXTS]] + [("the ri", "ver is a cat")]


def store(folder, tokenizer, objective):
    sizes = {"num_layers": 1, "hidden_size": 32, "seq_length": 32}
    model = build_model(
        "tiny", vocab_size=tokenizer.vocab_size, init_method_std=0.3, seed=0, **sizes
    )
    folder.mkdir()
    write_tensors(folder, model_shards(model))
    tokenizer.save(folder)
    write_manifest(folder, Manifest(model.shape, objective, tokenizer.eod_id))
    return str(folder)


def harness_model(folder):
    return HFLM(transformers.AutoModelForCausalLM.from_pretrained(folder))


def ask(model, method, arguments):
    return getattr(model, method)([Instance(method, {}, each, 0) for each in arguments])


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    path = store(folder / "ours", KINDS[request.param](folder), PrefixLM("none"))
    export_model(folder / "ours", folder / "theirs")
    ours = SemiAutoregressiveLM(path, batch_size=3, device="cpu")
    return ours, harness_model(folder / "theirs")


def test_scores_agree(models):
    ours, theirs = (ask(model, "loglikelihood", PAIRS) for model in models)
    assert ours == [(pytest.approx(score, rel=1e-4), greedy) for score, greedy in theirs]
    texts = [(context,) for context in CONTEXTS]
    ours, theirs = (ask(model, "loglikelihood_rolling", texts) for model in models)
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_generation_agrees(models):
    settings = [
        {"max_new_tokens": 2},
        {"max_gen_toks": 20, "until": ["e", " a"]},
        {"max_tokens": 3, "do_sample": False, "temperature": 2.0, "num_beams": 1},
        {"max_gen_toks": 3, "temperature": 2.0, "top_k": 1},
    ]
    requests = [(context, each) for context in CONTEXTS for each in settings]
    ours, theirs = (ask(model, "generate_until", requests) for model in models)
    assert ours == theirs and any(ours)


@pytest.mark.slow
def test_a_stored_penalty_and_the_usual_arguments_act_as_in_the_hf_model(tmp_path):
    store(tmp_path / "ours", KINDS["llama"](tmp_path), PrefixLM("none"))
    export_model(tmp_path / "ours", tmp_path / "theirs")
    requests, found = [(context, {"max_gen_toks": 9}) for context in CONTEXTS], []
    for name, stored in (("plain", {}), ("penalty", {"repetition_penalty": 3.0})):
        (tmp_path / "theirs/generation_config.json").write_text(json.dumps(stored))
        import_model(str(tmp_path / "theirs"), tmp_path / name)
        usual = "dtype=float32,max_length=24,trust_remote_code=False,add_bos_token=False,device=cpu"
        ours = SemiAutoregressiveLM.create_from_arg_string(f"pretrained={tmp_path / name},{usual}")
        theirs = HFLM.create_from_arg_string(f"pretrained={tmp_path / 'theirs'},{usual}")
        found.append(ask(ours, "generate_until", requests))
        assert found[-1] == ask(theirs, "generate_until", requests)
    assert found[0] != found[1]


def evaluate_task(path, output):
    questions = [{"text": line} for line in LINES[:7]]
    task = {"task": "lines", "output_type": "loglikelihood", "test_split": "test"}
    task |= {"doc_to_text": "text", "doc_to_target": " the cat"}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(questions)}
    model, rows = SemiAutoregressiveLM(path), []
    model.model.register_forward_hook(lambda *_: rows.append(1))
    found = lm_eval.simple_evaluate(model, tasks=[task], bootstrap_iters=0)
    if found:
        output.write_text(json.dumps([found["results"]["lines"]["perplexity,none"], len(rows)]))


@pytest.mark.slow
def test_ranks_share_a_task(tmp_path):
    path = store(tmp_path / "model", train_tokenizer(LINES, 330), PrefixLM())
    for ranks in (1, 2):
        Job(evaluate_task, path, tmp_path / str(ranks), ranks=ranks).wait().check()
    (one, passes), two = (json.loads((tmp_path / name).read_text()) for name in "12")
    assert passes == 7 and two == [pytest.approx(one), 4]


def test_a_temperature_alone_samples_from_transformers_top_50(models):
    ours, request = models[0], ("the cat", {"max_gen_toks": 1, "temperature": 100.0})
    torch.manual_seed(0)
    ours.batch_size = 200
    assert 20 < len(set(ask(ours, "generate_until", [request] * 200))) <= 50
    with pytest.raises(UsageError, match="num_beams=4 is not supported"):
        ask(ours, "generate_until", [("the cat", {"num_beams": 4})])


def test_chat_templates_agree_or_are_refused(models):
    ours, theirs = models
    if theirs.tokenizer.chat_template:
        chat = [{"role": "user", "content": "the cat"}]
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
        assert ours.chat_template(True) == theirs.chat_template(True)
    else:
        with pytest.raises(UsageError, match="no chat template"):
            ours.chat_template(True)


@pytest.mark.parametrize("block_size", [1, 3])
def test_batches_take_one_pass_and_change_no_score_of_a_prefix_model(tmp_path, block_size):
    path = store(tmp_path / "model", train_tokenizer(LINES, 330), PrefixLM(block_size=block_size))
    one, many = (SemiAutoregressiveLM(path, batch_size=size) for size in (1, "auto"))
    passes = []
    many.model.register_forward_hook(lambda *_: passes.append(1))
    pairs = [*PAIRS, (CONTEXTS[3], "")]
    wanted = [(pytest.approx(s, rel=1e-4), g) for s, g in ask(one, "loglikelihood", pairs)]
    assert ask(many, "loglikelihood", pairs) == wanted
    assert len(passes) == 1
    requests = [(context, {"max_gen_toks": 3 * block_size}) for context in CONTEXTS]
    assert ask(many, "generate_until", requests) == ask(one, "generate_until", requests)
    assert len(passes) == 1 + 3


@torch.no_grad()
def test_a_long_context_keeps_ul2s_frame_and_only_the_answer_is_scored(tmp_path):
    names = UL2().special_tokens(32)
    tokenizer = with_tokens(train_tokenizer(LINES, 330), names)
    ids, end = find_tokens(tokenizer, names), tokenizer.eod_id
    lm = SemiAutoregressiveLM(store(tmp_path / "ul2", tokenizer, UL2(eod_id=end, special_ids=ids)))
    text = " ".join(LINES[:9])
    context, answer, gap = tokenizer.encode(text), [7, 8, 9], ids["<extra_id_0>"]
    assert len(context) > 32
    batch = build_batch(
        torch.tensor([[ids["[S2S]"], *context[-26:], gap, end, gap, *answer]]), [29]
    )
    losses = lm.model(batch.tokens, batch.position_ids, batch.spans, labels=batch.labels)
    ((score, _),) = lm._loglikelihood_tokens([(None, context, answer)])
    assert score == pytest.approx(-losses[0, -3:].sum().item(), rel=1e-5)
    request = Instance("generate_until", {}, (text, {"until": [], "max_gen_toks": 2}), 0)
    assert len(lm.generate_until([request])) == 1
