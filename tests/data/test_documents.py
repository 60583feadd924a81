import csv
import gzip
import io
import json
import lzma
import random

import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.data import lines
from megatron_ext.data.documents import read_documents
from megatron_ext.util.errors import UsageError


def in_two_frames(compress):
    return lambda data: compress(data[: len(data) // 2]) + compress(data[len(data) // 2 :])


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
forms = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
        "before": st.sampled_from(["", "\n", " \n\n"]),
        "after": st.sampled_from(["", "\n", "\n\n \n"]),
        "compress": st.sampled_from(
            [bytes, lzma.compress, *map(in_two_frames, [gzip.compress, zstd.compress])]
        ),
    }
)
line_texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0")).filter(str.strip)


def save(file, text, encoding, newline, before, after, compress):
    text = "\ufeff" + (before + text + after).replace("\n", newline)
    file.write_bytes(compress(text.encode(encoding)))
    return file


def read(folder, name, data, **options):
    (folder / name).write_bytes(data)
    return list(read_documents(folder / name, **options))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@seeded
@given(
    st.lists(st.text(), min_size=1, max_size=5),
    forms,
    st.sampled_from(["a.jsonl", "A.JSON", "a.NDJSON.GZ", "shard-0", "a.txt"]),
    st.sampled_from(["\n", "\n\n", "\n\ufeff"]),
    st.booleans(),
)
def test_json_lines_give_their_texts_in_any_form(folder, texts, form, name, gap, escaped):
    records = [json.dumps({"id": 1, "text": text}, ensure_ascii=escaped) for text in texts]
    assert list(read_documents(save(folder / name, gap.join(records), **form))) == texts


@seeded
@given(st.lists(st.lists(line_texts, min_size=1, max_size=3), min_size=1, max_size=3), forms)
def test_text_splits_the_same_in_any_form(folder, groups, form):
    paragraphs = ["\n".join(group) for group in groups]
    text = "\n \n\n".join(paragraphs)
    file = save(folder / "a.txt", text, **form)
    assert list(read_documents(file, "file")) == [text]
    assert list(read_documents(file, "paragraph")) == paragraphs
    assert list(read_documents(file, "line")) == [line for group in groups for line in group]


@seeded
@given(
    st.lists(st.lists(line_texts, min_size=1, max_size=2).map("\n".join), max_size=4),
    forms,
    st.sampled_from(["a.csv", "a.TSV", "a.csv.gz"]),
    st.sampled_from(",;\t"),
)
def test_a_sheet_gives_its_column_in_any_form(folder, texts, form, name, separator):
    sheet = io.StringIO()
    rows = [("", "body", "id"), *((n, text, n) for n, text in enumerate(texts))]
    csv.writer(sheet, delimiter=separator, lineterminator="\n").writerows(rows)
    file = save(folder / name, sheet.getvalue(), **form)
    assert list(read_documents(file, json_key="body")) == texts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"text\none, two\n", "line 2: 2 cells under the 1 columns"),
        (b"id,text\n1,a\n2\n", "line 3: 1 cells"),
        (b'id\ttext\n1\t"Yes," she said\n', "line 2: a quoted cell"),
        (b'id,text\n1,"a\n2,b\n', "line 2: a quoted cell"),
        (b"id,body\n1,a\n", 'no column "text" .found: id, body'),
        (b"text,text\na,b\n", "two columns named text"),
        (b"text\ncaf\xe9\n", "line 2: byte 0xE9"),
    ],
)
def test_a_broken_sheet_is_named(tmp_path, data, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, "a.csv", data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_is_not_needed(tmp_path, encoding):
    assert read(tmp_path, "a.txt", "Café ☕\n".encode(encoding)) == ["Café ☕"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "b"}', 'there is no key "text" .found: "body".*--json-key'),
        (b'{"text": null}', '"text" must be a string, not null'),
        (b'[{"text": "b"}]', "not a JSON object.*jq -c"),
        (b"{", "not valid JSON.*indented"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"text": "caf\xe9"}', "byte 0xE9 is not UTF-8"),
        (rb'{"text": "\udc80"}', ".udc80 is half of a Unicode character"),
        (rb'{"text": "\ud83d"}', ".ud83d is half of a Unicode character"),
    ],
    ids=lambda value: value[:16],
)
def test_a_broken_line_is_named(tmp_path, line, message):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 3: {message}"):
        read(tmp_path, "a.jsonl", b'{"text": "a"}\n\n' + line + b"\n")


def test_text_in_a_legacy_encoding_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"a\.txt, line 2: byte 0xE9 is not UTF-8"):
        read(tmp_path, "a.txt", "one\ncafé\n".encode("cp1252"))


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
@pytest.mark.parametrize("kept", [8, 50_000, -1])
def test_truncated_compression_is_noticed(tmp_path, compress, kept):
    text = random.Random(0).randbytes(200_000).hex("\n", 20)
    data = compress(text.encode())
    assert read(tmp_path, "a.txt", data) == [text]
    with pytest.raises(UsageError, match="truncated or damaged"):
        read(tmp_path, "a.txt", data[:kept])


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"PAR1\x15\x04", "damaged Parquet"),
        (b"PK\x03\x04\x14\x00\x00\x00", "archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, data, name):
    with pytest.raises(UsageError, match=f"is .*{name}"):
        read(tmp_path, "data", data)


def test_the_limit_applies_to_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "DOCUMENT_LIMIT", 10)
    data = b"0123456789\n" * 2
    assert read(tmp_path, "a.txt", data, split="line") == ["0123456789"] * 2
    with pytest.raises(UsageError, match=r"line 2: .* limit of 10 characters: use --split"):
        read(tmp_path, "a.txt", data)
    with pytest.raises(UsageError, match=r"line 1: .* limit of 10 characters"):
        read(tmp_path, "a.jsonl", b'{"text": "0123456789"}')
