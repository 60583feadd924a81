import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from comparing import TEXT, assert_same_model
from launching import Job, train

from megatron_ext import cli
from megatron_ext.convert import exporting, gpt2
from megatron_ext.convert.base import Weight
from megatron_ext.convert.importing import import_model
from megatron_ext.data.builtin import builtin_documents
from megatron_ext.masks import build_batch
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.tokenizers.hugging_face import convert
from megatron_ext.tokenizers.sentence_piece import train_tokenizer
from megatron_ext.util.errors import UsageError


def compare_in_halves(imported, source, ids):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert_same_model(load_model(imported, tensor_model_parallel_size=2), theirs, ids)


@pytest.mark.slow
def test_real_gpt2_comes_in_and_goes_out(tmp_path):
    name = "openai-community/gpt2"
    assert cli.main(["import", name, "--output", str(tmp_path / "in")]) == 0
    ours, tokenizer = load_model(tmp_path / "in"), load_tokenizer(tmp_path / "in")
    ids = tokenizer.encode(TEXT)
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    assert tokenizer.eod_id == 50256 not in tokenizer.encode("a<|endoftext|>b")
    assert_same_model(ours, transformers.AutoModelForCausalLM.from_pretrained(name), ids)
    print(Job(compare_in_halves, tmp_path / "in", name, ids, ranks=2).wait().check().output)

    assert cli.main(["export", str(tmp_path / "in"), "--output", str(tmp_path / "out")]) == 0
    assert_same_model(
        ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), ids
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT) == ids


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("run")
    flags = "TP 2 --sharding full --block-size 2 --init-method-std 0.2 --train-iters 2"
    train(folder, flags, corpus=corpus, ranks=2)
    return folder


@pytest.mark.parametrize("file_bytes", [exporting.FILE_BYTES, 100_000])
def test_a_run_goes_out_and_comes_back(run, tmp_path, corpus, monkeypatch, file_bytes):
    monkeypatch.setattr(exporting, "FILE_BYTES", file_bytes)
    exporting.export_model(run, tmp_path / "out")
    assert (len(list(tmp_path.glob("out/*.safetensors"))) > 1) == (file_bytes == 100_000)
    ours, theirs = (
        load_model(run),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(
        "the cat sees a red stone é"
    )
    assert ids == load_tokenizer(run).encode("the cat sees a red stone é")
    assert_same_model(ours, theirs, ids)

    card = {}
    exec(
        re.search(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text(), re.S)[1],
        card,
    )
    batch = build_batch(torch.tensor([ids]), [3], block_size=2)
    expected = ours(batch.tokens, batch.position_ids, batch.spans)[..., :300].cpu()
    torch.testing.assert_close(
        card["logits_with_prefix"](theirs, batch.tokens, 3), expected, rtol=0, atol=1e-3
    )

    import_model(str(tmp_path / "out"), tmp_path / "back")
    back = load_model(tmp_path / "back")
    assert (back.objective, back.shape) == (ours.objective, ours.shape)
    assert all(map(torch.equal, back.parameters(), ours.parameters()))
    flags = f"--pretrained-checkpoint {tmp_path / 'back'} --train-iters 1"
    assert len(train(tmp_path / "more", flags, corpus=corpus, base="")) == 1


@pytest.mark.parametrize(
    ("key", "wrong"),
    [
        ("self_attention.linear_qkv.", Weight("attn.c_attn", transposed=True)),
        ("self_attention.linear_proj.", Weight("attn.c_proj")),
    ],
    ids=["heads left interleaved", "a square matrix not transposed"],
)
def test_a_wrong_conversion_is_caught(run, tmp_path, monkeypatch, key, wrong):
    monkeypatch.setitem(gpt2.GPT2.weights, key, wrong)
    with pytest.raises(UsageError, match="logits differ"):
        exporting.export_model(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_one_wrong_matrix_of_the_last_layer_is_caught(run, tmp_path, monkeypatch):
    right, name = gpt2.GPT2.export_weights, "transformer.h.5.attn.c_proj.weight"

    def wrong(*given):
        return {k: v.t().contiguous() if k == name else v for k, v in right(*given).items()}

    monkeypatch.setattr(gpt2.GPT2, "export_weights", wrong)
    with pytest.raises(UsageError, match="logits differ"):
        exporting.export_model(run, tmp_path / "out")


def test_an_export_that_names_no_objective_is_a_prefix_model(run, tmp_path):
    exporting.export_model(run, tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["sagpt_objective"].pop("name") == "prefix"
    assert config["architectures"] == ["GPT2LMHeadModel"]
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    import_model(str(tmp_path / "out"), tmp_path / "back")
    assert load_model(tmp_path / "back").objective == load_model(run).objective


def test_what_cannot_be_converted_is_refused_by_name(run, tmp_path, corpus):
    train(tmp_path / "rope", "--position-embedding-type rope --train-iters 1", corpus=corpus)
    with pytest.raises(UsageError, match="cannot express position_embedding_type=rope"):
        exporting.export_model(tmp_path / "rope", tmp_path / "out")
    with pytest.raises(UsageError, match="is not empty"):
        exporting.export_model(run, tmp_path / "rope")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(UsageError, match="a bert model"):
        import_model(str(tmp_path / "bert"), tmp_path / "out")


def test_a_converted_tokenizer_gives_the_same_ids_and_prepares_a_corpus(tmp_path, capfd):
    texts = [*builtin_documents()[:400], "  two  spaces\t😀 </s> 日本語\n"]
    ours = train_tokenizer(texts[:200], 1000)
    convert(ours).save(tmp_path)
    theirs = read_tokenizer(tmp_path)
    assert [theirs.encode(text) for text in texts] == [ours.encode(text) for text in texts]
    assert theirs.decode(theirs.encode(texts[-1])) == texts[-1]

    (tmp_path / "a.txt").write_text(texts[0])
    prepare = ["prepare", str(tmp_path / "a.txt"), "--output", str(tmp_path / "corpus"), "--json"]
    assert cli.main([*prepare, "--vocab-size=300"]) == 0
    capfd.readouterr()
    assert cli.main([*prepare, "--tokenizer", str(tmp_path / "tokenizer.json")]) == 0
    assert json.loads(capfd.readouterr().out)["tokens"] == len(ours.encode(texts[0])) + 1
    assert load_tokenizer(tmp_path / "corpus").vocab_size == 1000


@pytest.mark.slow
def test_the_research_example_learns_its_task(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples" / "prompt_and_answer.py"), run_name="__main__"
    )
    assert int(capsys.readouterr().out.splitlines()[-1].split()[0]) >= 90
