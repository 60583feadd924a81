import json

import numpy as np
import pytest
import sentencepiece
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizer_kinds import (
    LINES,
    WORDS,
    write_byte_pairs,
    write_gpt2,
    write_llama,
    write_sentencepiece,
)

from megatron_ext import cli
from megatron_ext.tokenizers import choose_tokenizer, export_tokenizer, read_tokenizer
from megatron_ext.tokenizers.exporting import check_exported
from megatron_ext.tokenizers.sentence_piece import train_tokenizer
from megatron_ext.util.errors import UsageError

TEXT = " the<fim> green  house 42\n\tstops é 😀"
PARTS = [*WORDS, " ", "  ", "\n", "\t", "<fim>", "<0x41>", "ﬁ", "日本", "😀", "x"]
LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SETTINGS = """special_tokens_map all_special_ids chat_template padding_side truncation_side
    model_max_length model_input_names clean_up_tokenization_spaces added_tokens_decoder"""


def prepare(tokenizer, folder):
    """Return the corpus of TEXT, and its tokens."""
    (folder / "text.txt").write_text(TEXT)
    flags = [folder / "text.txt", "--tokenizer", tokenizer, "--output", folder / "corpus"]
    assert cli.main(["prepare", *map(str, flags)]) == 0
    return folder / "corpus", np.fromfile(folder / "corpus/corpus.bin", "<u2").tolist()


def export(tokenizer, folder, model_type="gpt2"):
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    export_tokenizer(tokenizer, folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("write", [write_llama, write_gpt2])
def test_a_folder_keeps_its_ids_and_settings_through_a_corpus_and_exports(tmp_path, write):
    theirs = transformers.AutoTokenizer.from_pretrained(write(tmp_path))
    corpus, ids = prepare(tmp_path, tmp_path)
    assert ids == [*theirs.encode(TEXT), theirs.eos_token_id]
    plain = theirs.encode(TEXT, add_special_tokens=False)
    for model_type in ("gpt2", "llama", "mistral", "qwen2", "qwen3"):
        exported = export(read_tokenizer(corpus), tmp_path / model_type, model_type)
        assert exported.encode(TEXT) == theirs.encode(TEXT)
        assert exported.decode(ids) == theirs.decode(ids)
        for name in SETTINGS.split():
            assert getattr(exported, name) == getattr(theirs, name), (model_type, name)
        assert read_tokenizer(tmp_path / model_type).encode(TEXT) == plain


@pytest.mark.parametrize("name", ["tokenizer.json", "mine.json", "mine", "."])
def test_a_bare_file_gives_the_ids_of_the_tokenizers_library(tmp_path, name):
    library = write_byte_pairs(tmp_path)
    wanted = [*library.encode(TEXT).ids, 0]
    if name != ".":
        library.enable_truncation(3)
        library.save(str(tmp_path / name))
    assert prepare(tmp_path / name, tmp_path)[1] == wanted


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "byte_fallback": True},
        {"model_type": "bpe", "byte_fallback": True, **LLAMA},
        {"model_type": "bpe", "add_dummy_prefix": False},
        {"model_type": "bpe", "user_defined_symbols": ["<fim>", "\n"], **LLAMA},
        {"model_type": "unigram", "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<fim>"]},
        {"model_type": "char"},
    ],
)
def test_an_exported_sentencepiece_model_gives_the_training_ids(tmp_path, options):
    file = write_sentencepiece(tmp_path, **options)
    stock = sentencepiece.SentencePieceProcessor(model_file=str(file))
    exported = export(read_tokenizer(file), tmp_path / "out")
    assert exported.eos_token_id == stock.eos_id()
    assert read_tokenizer(tmp_path / "out").model == file.read_bytes()

    @settings(derandomize=True, database=None, deadline=None, max_examples=40)
    @given(st.lists(st.sampled_from(PARTS)).map("".join))
    def same_ids(text):
        assert exported.encode(text) == stock.encode(text)

    same_ids()


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_tokenizer_trained_here_is_exported_exactly_and_comes_back(tmp_path, model_type):
    ours = train_tokenizer(LINES, 330)
    exported, text = export(ours, tmp_path, model_type), f"{TEXT} a▁b <s>"
    assert exported.encode(text) == ours.encode(text)
    assert exported.decode(ours.encode(text)) == text
    assert read_tokenizer(tmp_path).trained_here
    (tmp_path / "chat_template.jinja").write_text("added later")
    assert read_tokenizer(tmp_path).settings["chat_template"] == "added later"


def test_a_model_that_cannot_be_reproduced_is_not_exported(tmp_path):
    file = write_sentencepiece(tmp_path, treat_whitespace_as_suffix=True)
    with pytest.raises(UsageError, match="cannot reproduce this tokenizer: for 'The quick"):
        export(read_tokenizer(file), tmp_path / "out")


@pytest.mark.parametrize("name", ["chat_template", "padding_side", "bos_token"])
def test_the_check_sees_a_changed_setting(tmp_path, name):
    tokenizer = read_tokenizer(write_llama(tmp_path))
    exported = export(tokenizer, tmp_path / "out")
    setattr(exported, name, "right")
    with pytest.raises(UsageError, match=name):
        check_exported(tokenizer, exported, tokenizer.settings)


@pytest.mark.parametrize("both", [False, True])
def test_a_corpus_of_the_first_release_keeps_its_tokenizer(tmp_path, both):
    """It stored two settings, and could leave an earlier corpus's tokenizer.json behind."""
    library = write_byte_pairs(tmp_path)
    library.save(str(tmp_path / "tokenizer.json"))
    stored = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stored))
    assert read_tokenizer(tmp_path).model == (tmp_path / "tokenizer.json").read_bytes()
    (tmp_path / "corpus.json").write_text('{"format_version": 1}')
    file = write_sentencepiece(tmp_path) if both else tmp_path / "tokenizer.json"
    assert read_tokenizer(tmp_path).model == file.read_bytes()


def test_settings_are_taken_from_a_tokenizer_that_encodes_as_the_data_does(tmp_path):
    write_byte_pairs(tmp_path)
    found = {("data",): read_tokenizer(tmp_path)}
    for name, space in (("same", False), ("other", True)):
        config = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": space, f"add_{name}": 1}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        found[(name,)] = read_tokenizer(tmp_path)
    assert choose_tokenizer(found) == ("same",)
    del found[("same",)]
    assert choose_tokenizer(found) == ("data",)


def test_merges_read_alike_however_saved_and_wrong_ones_are_named(tmp_path):
    wanted = write_byte_pairs(tmp_path).encode(TEXT).ids
    vocabulary, merges = tmp_path / "vocab.json", tmp_path / "merges.txt"
    merges.write_text(merges.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert read_tokenizer(vocabulary, merges).encode(TEXT) == wanted
    for content, message in (("", "two tokens a line"), ("q z", "lacks the merge of q and z")):
        merges.write_text(content)
        with pytest.raises(UsageError, match=f"merges.txt.*{message}"):
            read_tokenizer(vocabulary, merges)
    vocabulary.write_text('{"a": "0"}')
    with pytest.raises(UsageError, match="each token to an integer id"):
        read_tokenizer(vocabulary, merges)
