"""Sentinel and mode tokens: found or added, and kept by generation and export."""

import json

import pytest
from launching import train
from tokenizer_kinds import SENTENCE, write_gpt2, write_sentencepiece

from megatron_ext import cli
from megatron_ext.inference import generate
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.tokenizers import choose_tokenizer, export_tokenizer, read_tokenizer
from megatron_ext.tokenizers.hugging_face import auto_tokenizer
from megatron_ext.tokenizers.special import decode_with, encode_with, find_tokens, with_tokens
from megatron_ext.util.errors import UsageError

NAMES = ["[S2S]", "<extra_id_0>", "<extra_id_1>", "<" + "long" * 40 + ">"]


def like_t5(folder):
    return write_sentencepiece(folder, control_symbols=["<extra_id_1>"])


@pytest.mark.parametrize(("write", "missing"), [(like_t5, 3), (write_gpt2, 4)])
def test_only_missing_tokens_are_added_and_no_text_changes(tmp_path, write, missing):
    old = read_tokenizer(write(tmp_path))
    new = with_tokens(old, NAMES)
    ids, text = find_tokens(new, NAMES), SENTENCE + " <extra_id_0>"
    assert new.pieces()[: old.vocab_size] == old.pieces() and list(ids) == NAMES
    assert new.vocab_size == old.vocab_size + missing and with_tokens(new, NAMES) is new
    assert new.encode(text) == old.encode(text)
    assert encode_with(new.encode, ids, "cat[S2S]") == [*old.encode("cat"), ids["[S2S]"]]
    spelt = decode_with(new, ids, encode_with(new.encode, ids, "a cat<extra_id_0>dog"))
    assert spelt.strip() == "a cat<extra_id_0> dog"  # both kinds put a space before a text

    (tmp_path / "out").mkdir()
    loaded = export_tokenizer(new, tmp_path / "out")
    assert loaded.encode("<extra_id_0>[S2S]", add_special_tokens=False) == [
        ids["<extra_id_0>"],
        ids["[S2S]"],
    ]
    assert choose_tokenizer({("corpus",): old, ("run",): new}) == ("run",)
    with pytest.raises(UsageError, match="differ from the tokenizer"):
        choose_tokenizer({("corpus",): with_tokens(old, ["<other>"]), ("run",): new})


@pytest.mark.slow
def test_they_survive_generation_export_and_import(tmp_path, corpus, capfd):
    run, out, back = (str(tmp_path / name) for name in ("run", "out", "back"))
    flags = "--objective ul2 --num-layers 2 --train-iters 60 --lr 1e-2 --eval-iters 0"
    train(run, f"{flags} --init-method-std 0.1", corpus=corpus)
    assert cli.main(["export", run, "--output", out]) == 0
    assert cli.main(["import", out, "--output", back]) == 0
    model, tokenizer = load_model(back), load_tokenizer(back)
    ids = model.objective.special_ids
    assert model.objective == load_model(run).objective == model.objective.for_evaluation(None)
    assert auto_tokenizer(out).convert_tokens_to_ids(list(ids)) == list(ids.values())
    assert "`[S2S] TEXT <extra_id_0> END`" in (tmp_path / "out" / "README.md").read_text()

    capfd.readouterr()
    assert cli.main(["generate", back, "--prompt", "the<extra_id_0> sees", "--json"]) == 0
    (sample,) = json.loads(capfd.readouterr().out)["samples"]
    assert sample["continuation"].startswith("<extra_id_0>")
    gap = [*tokenizer.encode("the"), ids["<extra_id_0>"], *tokenizer.encode(" sees")]
    framed = [ids["[NLU]"], *gap, tokenizer.eod_id]
    assert generate(model, [framed], max_new_tokens=64) == [sample["token_ids"]]
    assert cli.main(["eval", run]) == 0
    assert cli.main(["eval", run, "--seq-length", "7"]) == 2
