import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from byte_tokenizer import write_byte_tokenizer

from megatron_ext import cli
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.prepare import draw_sample, prepare
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.tokenizers.sentence_piece import train_tokenizer
from megatron_ext.util.errors import UsageError

FILES = ("corpus.bin", "corpus.idx", "corpus.crc", "tokenizer.model", "corpus.json")


def write_records(file, texts):
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    source = write_records(tmp_path / "earlier.jsonl", ["an earlier", "corpus"])
    return prepare([source], tmp_path / "out", vocab_size=300).corpus


def test_the_bytes_do_not_depend_on_the_workers(tmp_path):
    texts = [f"document {n} " * (n % 13 + 1) for n in range(20_000)]
    source = write_records(tmp_path / "a.jsonl", texts)
    for workers in (1, 5):
        output = tmp_path / str(workers)
        prepare([source], output, vocab_size=400, sample_size=50_000, workers=workers)
    assert read_corpus(tmp_path / "1").documents == len(texts)
    assert contents(tmp_path / "1") == contents(tmp_path / "5")


def test_empty_documents_are_skipped_and_counted(tmp_path):
    (tmp_path / "empty.txt").touch()
    write_records(tmp_path / "a.jsonl", ["", "one", " \n", "two"])
    result = prepare([tmp_path], tmp_path / "out", vocab_size=300)
    assert (result.corpus.documents, result.empty_documents) == (2, 3)
    assert prepare([tmp_path], tmp_path / "out", vocab_size=300) == result  # not its own input


def test_the_fingerprint_follows_the_content(tmp_path, earlier):
    def fingerprint(*texts):
        source = write_records(tmp_path / "a.jsonl", texts)
        tokenizer = read_tokenizer(earlier.folder)
        return prepare([source], tmp_path / "new", tokenizer=tokenizer).corpus.fingerprint

    assert fingerprint("an earlier", "corpus") == earlier.fingerprint
    assert fingerprint("corpus", "an earlier") != earlier.fingerprint


def test_the_sample_is_bounded_and_even():
    sample = [int(part) for part in draw_sample((f"{n:068}" for n in range(50_000)), 100_000)]
    assert len(set(sample)) == 1000
    assert 450 < sum(n < 25_000 for n in sample) < 550


def test_memory_does_not_grow_with_the_input(tmp_path, earlier):
    def peak(documents):
        source = write_records(tmp_path / "a.jsonl", ["x" * 2000] * documents)
        tracemalloc.start()
        try:
            prepare([source], tmp_path / "new", tokenizer=read_tokenizer(earlier.folder), workers=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < 1.5 * peak(1000)


@pytest.mark.parametrize(
    "text", ['{"text": "fine"}\n' * 20_000 + "broken", '{"text": ""}'], ids=len
)
def test_a_failed_run_leaves_the_folder_as_it_was(tmp_path, earlier, text):
    (earlier.folder / "notes.txt").write_text("mine")
    before = contents(earlier.folder)
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(UsageError, match=r"line 20001|holds no text"):
        prepare([tmp_path / "a.jsonl"], earlier.folder, tokenizer=train_tokenizer(["fine"], 300))
    assert contents(earlier.folder) == before


@pytest.mark.parametrize("name", FILES)
def test_an_interrupt_among_the_last_renames_leaves_a_whole_corpus(
    tmp_path, earlier, monkeypatch, name
):
    replace = Path.replace

    def interrupt_once(source, target):
        if target != earlier.folder / name:
            return replace(source, target)
        monkeypatch.undo()
        assert not (earlier.folder / "corpus.json").exists()
        raise KeyboardInterrupt

    source = write_records(tmp_path / "a.jsonl", ["something new"])
    prepare([source], tmp_path / "undisturbed", vocab_size=300)
    monkeypatch.setattr(Path, "replace", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        prepare([source], earlier.folder, vocab_size=300)
    assert contents(earlier.folder) == contents(tmp_path / "undisturbed")


@pytest.mark.parametrize("name", FILES)
def test_a_users_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=f"holds {name}"):
        prepare([write_records(tmp_path / "a.jsonl", ["text"])], tmp_path, vocab_size=300)
    assert (tmp_path / name).read_text() == "mine"


def test_the_given_tokenizer_may_lie_in_the_output(tmp_path):
    train_tokenizer(["text"], 300).save(tmp_path)
    source = write_records(tmp_path / "a.jsonl", ["text"])
    assert prepare([source], tmp_path, tokenizer=read_tokenizer(tmp_path)).corpus.tokens == 2


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_missing_file_is_named(earlier, name):
    assert read_corpus(earlier.folder) == earlier
    file = earlier.folder / name
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(UsageError, match=f"{name} .*(truncated|damaged)"):
        read_corpus(earlier.folder)
    file.unlink()
    with pytest.raises(UsageError, match=f"{name} is missing|has no {name}"):
        read_corpus(earlier.folder)


def test_a_missing_corpus_says_how_to_make_one(tmp_path):
    with pytest.raises(UsageError, match=r"no corpus folder.*sagpt prepare"):
        read_corpus(tmp_path / "absent")


def test_running_text_gets_the_tokenizers_start_token_and_takes_no_key(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("ab\ncd")
    tokenizer = write_byte_tokenizer(tmp_path / "bytes", frame="<start> $A")
    words = ["prepare", f"{tmp_path}/a.txt", f"--tokenizer={tokenizer}", f"-o{tmp_path}/out"]
    for flags, start in (([], [259]), (["--no-start-token"], [])):
        assert cli.main([*words, "--split=line", *flags]) == 0
        tokens = np.fromfile(tmp_path / "out/corpus.bin", np.uint16).tolist()
        assert tokens == [*start, 64, 65, 256, *start, 66, 67, 256]
    assert cli.main([*words, "--json-key=body"]) == 2
    assert "--json-key body cannot apply" in capsys.readouterr().err
