"""transformers on an export gives `sagpt generate`'s text, and an import is used as it was made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from byte_tokenizer import VOCAB_SIZE, write_byte_tokenizer
from drafting_support import drafting_model
from launching import start, train

from megatron_ext import cli
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.importing import import_model
from megatron_ext.inference import generate
from megatron_ext.inference.generation import continue_prompts
from megatron_ext.inference.prompting import Prompting
from megatron_ext.inference.sampling import Sampler
from megatron_ext.models import load_model, load_tokenizer, save_model
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.objectives.span_corruption import SpanCorruption
from megatron_ext.util.errors import UsageError

slow = pytest.mark.slow
LLAMA = {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 2}
TEXTS = ["a", "the red", "one, two, six", "stone, river"]
SENTINELS = {"<extra_id_0>": 257}
# The objective, the tokenizer's rule, and the model's further settings.
KINDS = {
    "prefix": (PrefixLM(), None, {}),
    "fixed-prefix": (PrefixLM(4), "<start> $A", LLAMA),
    "blocks": (PrefixLM(block_size=3), None, {}),
    "causal-blocks": (PrefixLM("none", block_size=2), None, LLAMA),
    "framed-pairs": (Pairs(prompt_frame=[[259], []]), "<start> $A", LLAMA),
    "spans": (SpanCorruption(eod_id=256, special_ids=SENTINELS), None, {}),
    "drafts": (PrefixLM(draft_tokens=2), None, {"draft_tokens": 2}),
    "adapter": (Pairs("none", draft_tokens=2), None, {"draft_tokens": 2, "draft_adapter_rank": 2}),
}
KINDS["llama-adapter"] = (PrefixLM(draft_tokens=2), None, KINDS["adapter"][2] | LLAMA)


def saved(folder, objective, frame, options):
    model = drafting_model(objective, **{"vocab_size": VOCAB_SIZE, "draft_tokens": 0} | options)
    with torch.no_grad():  # few tokens are likely, so that drafts are often right
        model.output_layer.weight[4:] = 0
    save_model(
        model, folder / "model", tokenizer=write_byte_tokenizer(folder / "text", None, frame)
    )
    return folder / "model"


def opened(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def our_rows(folder, length=8):
    model = load_model(folder)
    prompts = map(Prompting(model, load_tokenizer(folder)).encode, TEXTS)
    return continue_prompts(model, list(prompts), length, Sampler(), drafts=True)


def their_ids(model, tokenizer, /, texts=TEXTS, length=8, **options):
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=length, **options)
    output = getattr(output, "sequences", output)
    assert torch.equal(output[:, : inputs.input_ids.shape[1]], inputs.input_ids)
    new = output[:, inputs.input_ids.shape[1] :].tolist()
    return [[token for token in row if token != tokenizer.eos_token_id] for row in new]


@pytest.mark.parametrize("kind", KINDS)
def test_generate_and_pipeline_give_our_text(tmp_path, kind):
    objective, _, options = KINDS[kind]
    folder = saved(tmp_path, *KINDS[kind])
    export_model(folder, tmp_path / "out")
    assert len({path.stat().st_mode for path in tmp_path.glob("out/**/*.*")}) == 1
    rows = our_rows(folder)
    wanted = [row.continuation for row in rows]
    model, tokenizer = opened(tmp_path / "out", trust_remote_code=True)
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        assert their_ids(model, tokenizer, drafts=True) == wanted
    if options.get("draft_tokens"):  # equal passes show that the drafter has arrived whole
        assert len(passes) == sum(row.passes for row in rows) < 8 * len(rows)
        assert their_ids(model, tokenizer) == wanted
    elif objective.block_size == 1:
        assert their_ids(model, tokenizer, use_cache=False, return_dict_in_generate=True) == wanted
        assert their_ids(model, tokenizer, num_beams=2)
    pipeline = transformers.pipeline("text-generation", tmp_path / "out", trust_remote_code=True)
    answers = pipeline(TEXTS, max_new_tokens=8, return_full_text=False, batch_size=4)
    assert [each["generated_text"] for (each,) in answers] == tokenizer.batch_decode(wanted)
    if kind != "adapter":  # that one reads causally anyway
        assert their_ids(*opened(tmp_path / "out")) != wanted

    import_model(str(tmp_path / "out"), tmp_path / "back")
    ours, back = load_model(folder), load_model(tmp_path / "back")
    assert (back.shape, back.objective) == (ours.shape, ours.objective)
    assert all(map(torch.equal, back.parameters(), ours.parameters()))


def test_drafts_stop_at_the_end_of_the_context_and_scoring_stays_causal(tmp_path):
    folder = saved(tmp_path, *KINDS["drafts"])
    export_model(folder, tmp_path / "out")
    model, tokenizer = opened(tmp_path / "out", trust_remote_code=True)
    wanted = [row.continuation for row in our_rows(folder, 99)]
    assert their_ids(model, tokenizer, length=99, drafts=True) == wanted
    their_ids(model, tokenizer, drafts=False, do_sample=True)
    ids = torch.arange(10)[None]
    torch.testing.assert_close(model(ids).logits[:, :4], model(ids[:, :4]).logits)

    (tmp_path / "out/custom_generate/drafter.safetensors").unlink()
    with pytest.raises(UsageError, match=r"drafter\.safetensors is missing"):
        import_model(str(tmp_path / "out"), tmp_path / "back")


def test_an_option_gives_the_text_without_drafts_or_is_refused_by_name(tmp_path):
    export_model(saved(tmp_path, *KINDS["drafts"]), tmp_path / "out")
    model, tokenizer = opened(tmp_path / "out", trust_remote_code=True)
    plain = their_ids(model, tokenizer)
    for option in (
        {"prefix_allowed_tokens_fn": lambda row, ids: [100 + row]},
        {"stop_strings": tokenizer.decode(plain[1][2:3]), "tokenizer": tokenizer},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[tokenizer.encode("a")[0]], 9.0]]},
        {"bad_words_ids": [plain[0][:2]]},
        {"eos_token_id": plain[2][1]},
        {"do_sample": True, "temperature": 3.0, "num_return_sequences": 1},
    ):
        found = []
        for drafts in (False, True):
            torch.manual_seed(0)
            found.append(their_ids(model, tokenizer, drafts=drafts, **option))
        assert found[0] == found[1] != plain, option
    used = transformers.DynamicCache()
    assert their_ids(model, tokenizer, past_key_values=used) == plain
    for name, value, drafts in (
        ("past_key_values", used, False),
        ("cache_implementation", "static", False),
        ("guidance_scale", 2.0, False),
        ("prefill_chunk_size", 2, False),
        ("num_beams", 2, True),
    ):
        with pytest.raises(ValueError, match=name):
            their_ids(model, tokenizer, drafts=drafts, **{name: value})


def test_a_causal_model_needs_no_code_and_a_stored_drafter_comes_in(tmp_path):
    export_model(saved(tmp_path, PrefixLM("none"), None, {}), tmp_path / "out")
    assert not (tmp_path / "out/custom_generate").exists()
    stored = Path(__file__).parents[1] / "fixtures" / "drafter"
    import_model(str(stored / "export"), tmp_path / "back")
    for folder in (stored / "model", tmp_path / "back"):
        (row,) = continue_prompts(load_model(folder), [[1, 2, 3]], 16, Sampler(), drafts=True)
        assert [row.continuation, row.passes] == json.loads((stored / "expected.json").read_text())


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """A Llama in bf16 whose tokenizer adds a start token, and which has two end tokens."""
    folder = tmp_path_factory.mktemp("imported")
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
    }
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 64, "initializer_range": 0.3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    write_byte_tokenizer(folder / "theirs", frame="<start> $A")
    ids = transformers.AutoTokenizer.from_pretrained(folder / "theirs").encode("the red")
    model.generation_config.eos_token_id = None
    text = model.float().generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :].tolist()
    model.generation_config.eos_token_id = [256, text[3]]
    model.save_pretrained(folder / "theirs")
    (folder / "theirs/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    import_model(str(folder / "theirs"), folder / "smol")
    records = [{"prompt": "the red", "completion": " stone"}] * 40
    (folder / "a.json").write_text(json.dumps(records))
    words = ["prepare", folder / "a.json", "--tokenizer", folder / "smol", "-o", folder / "pairs"]
    assert cli.main(list(map(str, words))) == 0
    return folder, ids, text[: text.index(text[3])]


def command(capfd, *words):
    capfd.readouterr()
    assert cli.main(list(map(str, words))) == 0
    return capfd.readouterr()


def test_an_imported_model_gets_its_start_token_and_stops_at_each_end_token(imported, capfd):
    folder, ids, text = imported
    out = command(capfd, "generate", folder / "smol", "--prompt=the red", "--json").out
    assert text and json.loads(out)["samples"][0]["token_ids"] == text
    assert generate(load_model(folder / "smol"), [ids], max_new_tokens=9) == [text]


@slow
def test_export_says_what_a_causal_reader_and_rounding_lose(imported, tmp_path, capfd):
    folder, ids, text = imported
    base, run = shutil.copytree(folder / "smol", tmp_path / "smol"), tmp_path / "run"
    flags = f"--pretrained-checkpoint {base} --train-iters 2 --lr 1e-5 --global-batch-size 1"
    output = start(run, f"{flags} --split 50,50,0", corpus=folder / "pairs", base="").wait().check()
    assert "model      smol: " in output.output
    assert load_model(run).objective.prompt(ids[1:]) == ids

    out, err = command(capfd, "export", run, "--output", tmp_path / "a", "--dtype=bf16", "--json")
    figures, scores = json.loads(out), json.loads(command(capfd, "eval", run, "--json").out)
    assert figures["losses"]["loss"] == pytest.approx(scores["prefix"]["loss"], rel=1e-5)
    assert figures["losses"]["loss_read_causally"] == pytest.approx(scores["causal"]["loss"], 1e-5)
    assert figures["update_rounded_away"] > 0.9 and "warning: rounding to bf16 takes" in err
    assert figures["largest_unrounded_logit_difference"] > 10 * figures["largest_logit_difference"]

    shutil.rmtree(base)  # the run has its own copy of the model's settings
    out, err = command(capfd, "export", run, "--output", tmp_path / "b")
    assert "ignores the prefix" in out and not err
    facts = "- Base model: `theirs`\n- Its licence: `apache-2.0`\n- Data: `pairs`\n- Step: 2,"
    assert facts in (tmp_path / "b/README.md").read_text()
    ends = json.loads((tmp_path / "b/generation_config.json").read_text())["eos_token_id"]
    assert ends == load_model(run).origin.stop_ids and len(ends) == 2 and text


def test_a_draft_adapter_prompts_as_its_model_does(imported, tmp_path):
    """Running text has no start token of its own, and pairs have another mask."""
    folder, _, _ = imported
    flags = "--train-iters 1 --global-batch-size 1 --eval-iters 0 --pretrained-checkpoint"
    train(tmp_path / "base", f"{flags} {folder}/smol", corpus=folder / "pairs", base="")
    (tmp_path / "a.txt").write_text("the red stone, " * 40)
    words = ["prepare", tmp_path / "a.txt", "--tokenizer", folder / "smol", "-o", tmp_path / "text"]
    assert cli.main(list(map(str, words))) == 0
    flags += f" {tmp_path}/base --draft-tokens 2 --draft-adapter-rank 2"
    train(tmp_path / "adapter", flags, corpus=tmp_path / "text", base="")
    base, adapted = (our_rows(tmp_path / name) for name in ("base", "adapter"))
    assert [(x.tokens, x.prefix) for x in adapted] == [(x.tokens, x.prefix) for x in base]


@slow
def test_a_t5_reads_a_pair_with_its_end_token(tmp_path, capfd):
    write_byte_tokenizer(tmp_path / "t5", frame="$A <stop>")
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 4,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=256)
    theirs = transformers.T5ForConditionalGeneration(config).eval()
    theirs.save_pretrained(tmp_path / "t5")
    import_model(str(tmp_path / "t5"), tmp_path / "model")
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "red", "completion": "blue"}] * 9))
    command(
        capfd, "prepare", tmp_path / "a.json", f"--tokenizer={tmp_path}/model", f"-o{tmp_path}/c"
    )
    words = ("eval", tmp_path / "model", "--corpus", tmp_path / "c", "--seq-length=16", "--json")
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path / "t5").encode
    wanted = theirs(
        torch.tensor([encode("red")]), labels=torch.tensor([encode("blue")])
    ).loss.item()
    assert json.loads(command(capfd, *words).out)["prefix"]["loss"] == pytest.approx(wanted, 1e-4)

    # Fine-tuned on pairs it keeps the end token, and on running text it has met none.
    for name, objective in (("pairs", ""), ("text", "--objective prefix")):
        flags = f"--pretrained-checkpoint {tmp_path}/model --train-iters 1 --seq-length 16"
        flags += f" --global-batch-size 1 --eval-iters 0 {objective}"
        train(tmp_path / name, flags, corpus=tmp_path / "c", base="")
        out = tmp_path / f"{name}-out"
        assert export_model(tmp_path / name, out)["custom_generate"] == (name == "text")
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(out, trust_remote_code=True)
        seen = []
        model.shared.register_forward_pre_hook(lambda _, ids, seen=seen: seen.append(ids[0]))
        model.encoder.embed_tokens = model.shared
        model.generate(torch.tensor([encode("red")]), max_new_tokens=1)
        assert seen[0].tolist() == [
            load_model(tmp_path / name).objective.prompt(encode("red")[:-1])
        ]
