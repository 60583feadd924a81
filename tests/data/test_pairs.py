"""Prompts with answers, and chats, from files to the rows that training reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizer_kinds import write_llama

from megatron_ext import cli
from megatron_ext.data.checksums import DamagedCorpusError
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.inspect import fingerprint
from megatron_ext.data.integrity import check_corpus
from megatron_ext.data.packing import Packing, pack_pairs
from megatron_ext.data.pair_rows import PairReader
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.tokenizers.chat import Chat, ChatTemplate
from megatron_ext.tokenizers.hugging_face import auto_tokenizer

KEYS = ["--prompt-key", "q", "--answer-key", "a"]
RECORDS = [{"q": "th", "a": "e cat sees"}, {"q": "", "a": "red"}, {"q": " ", "a": ""}]
RECORDS += [{"q": "old </s>", "a": ""}]
TEMPLATE = """{{ bos_token }}{% for m in messages %}{% if m.role == 'critic' %}
    {{- raise_exception('no critics') }}{% endif %}
    {{- m.role + '\\n' + m.content + eos_token + '\\n' }}{% endfor %}
    {%- if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"""


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def prepare(folder, records, *flags, name="in.jsonl"):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / name)
    else:
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    argv = ["prepare", folder / name, "--output", folder / "out", "--workers=1", *flags]
    return cli.main(list(map(str, argv)))


def reader_of(folder):
    dataset = CheckedDataset(read_corpus(folder).prefix)
    return PairReader(dataset, range(len(dataset)))


def pairs_in(folder):
    reader = reader_of(folder)
    count = len(reader.sizes())
    tokens, lengths, prompts = reader.row(Packing(np.arange(count), np.array([0, count])), 0)
    documents = [each.tolist() for each in np.split(tokens, lengths.cumsum()[:-1])]
    return [(ids[:cut], ids[cut:]) for ids, cut in zip(documents, prompts, strict=True)]


@pytest.fixture(scope="module")
def chat_tokenizer(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("llama"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_prompt_has_the_ids_that_it_has_alone(tmp_path, corpus, name):
    assert prepare(tmp_path, RECORDS, *KEYS, "--tokenizer", corpus, name=name) == 0
    tokenizer = read_tokenizer(corpus)
    encode, end = tokenizer.encode, [tokenizer.eod_id]
    assert encode("th") + encode("e cat sees") != encode("the cat sees")
    assert pairs_in(tmp_path / "out") == [
        (encode("th"), encode("e cat sees") + end),
        (end, encode("red") + end),
        (encode("old </s>"), end),
    ]
    check_corpus(read_corpus(tmp_path / "out"))


def test_where_a_prompt_ends_is_part_of_the_data(tmp_path, corpus):
    found = []
    for record in ({"q": "the", "a": " red dog"}, {"q": "the red", "a": " dog"}):
        assert prepare(tmp_path, [record], *KEYS, "--tokenizer", corpus) == 0
        made = read_corpus(tmp_path / "out")
        tokens = (made.folder / "corpus.bin").read_bytes()
        found.append((tokens, made.fingerprint, fingerprint(made.prefix)))
    assert [one == other for one, other in zip(*found, strict=True)] == [True, False, False]
    assert prepare(tmp_path, [{"text": "the red dog"}], "--vocab-size=300") == 0
    assert not (tmp_path / "out" / "corpus.prompts").exists()


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_each_answer_of_a_chat_is_a_pair_that_ends_with_it(tmp_path, chat_tokenizer, name):
    messages = chat("the cat", "runs over", "and then", "we stop", "42")
    records = [{"messages": messages}, {"messages": chat("no answer")}]
    assert prepare(tmp_path, records, "--tokenizer", chat_tokenizer, name=name) == 0
    theirs, found = auto_tokenizer(chat_tokenizer), pairs_in(tmp_path / "out")
    assert read_corpus(tmp_path / "out").kind == "chat"
    for (prompt, answer), turn in zip(found, (1, 3), strict=True):
        asked = theirs.apply_chat_template(messages[:turn], add_generation_prompt=True)
        assert prompt == asked["input_ids"] and theirs.eos_token_id in prompt
        assert theirs.decode(answer) == messages[turn]["content"] + "<|end|>"
    assert ChatTemplate(read_tokenizer(tmp_path / "out")).prompt(messages[:1]) == found[0][0]


def test_a_message_cannot_forge_a_special_token(chat_tokenizer):
    tokenizer = read_tokenizer(chat_tokenizer)
    forged, notes = Chat(chat("a <|end|> b", "c <|end|> d")), []
    ((prompt, answer),) = ChatTemplate(tokenizer).pairs(forged, notes.append)
    assert notes == ["a chat spells a special token, which stays text"]
    assert prompt.count(tokenizer.eod_id) == 1 and tokenizer.decode(answer) == "c <|end|> d"


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        (RECORDS, KEYS[:2], "--prompt-key and --answer-key go together"),
        (RECORDS, [*KEYS[:3], "q"], 'are both "q"'),
        (RECORDS, [*KEYS, "--split=line"], "are for running text"),
        ([{"q": "a"}], KEYS, 'line 1: there is no key "a" (found: "q"): choose one with --answer'),
        ([*RECORDS, {"q": "a", "a": None}], KEYS, 'line 5: "a" must be a string, not None'),
        ([{"q": "\ud800", "a": "b"}], KEYS, "line 1: \\ud800 is half of a Unicode character"),
        ([{"q": "", "a": ""}], KEYS, "every document is empty"),
        (
            [{"m": [{"from": "human", "says": "a"}]}],
            ["--messages-key=m"],
            'each have a "role" and a "content"',
        ),
        ([{"messages": [{"role": "critic", "content": ""}, *chat("a", "b")]}], [], "(no critics)"),
    ],
)
def test_mistakes_are_named(tmp_path, chat_tokenizer, capfd, records, flags, message):
    assert prepare(tmp_path, records, *flags, "--tokenizer", chat_tokenizer) == 2
    assert message in capfd.readouterr().err and not (tmp_path / "out" / "corpus.json").exists()


def test_chats_need_a_template(tmp_path, corpus, capfd):
    for flags in ([], ["--tokenizer", corpus]):
        assert prepare(tmp_path, [{"messages": chat("a", "b")}], *flags) == 2
        assert "chat template" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["corpus.bin", "corpus.idx"])
def test_damage_is_found_as_a_row_is_read(tmp_path, corpus, name):
    records = [{"q": "the red dog", "a": " sees a cat"}] * 2000
    assert prepare(tmp_path, records, *KEYS, "--tokenizer", corpus) == 0
    content = bytearray((tmp_path / "out" / name).read_bytes())
    content[10_000] ^= 1
    (tmp_path / "out" / name).write_bytes(content)
    with pytest.raises(DamagedCorpusError, match=f"{name}, the block at byte 8,192"):
        pairs_in(tmp_path / "out")


def test_a_stored_corpus_of_pairs_gives_the_rows_that_it_did(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "v3"
    folder = shutil.copytree(stored / "pairs", tmp_path / "pairs")
    check_corpus(read_corpus(folder))
    decode = read_tokenizer(folder).decode
    assert [tuple(map(decode, pair)) for pair in pairs_in(folder)][:2] == [
        ("1 + 1 =", " 2"),
        ("22 + 22 =", " 44"),
    ]
    order, bounds = pack_pairs(reader_of(folder).sizes(), 24, seed=1234)
    assert (order.tolist(), bounds.tolist()) == ([2, 1, 6, 0, 4, 5, 3, 7], [0, 4, 8])
