import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megatron_ext.cli import main
from megatron_ext.data.corpus import read_corpus
from megatron_ext.data.writer import STAGING


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/a.txt").write_text("first paragraph\n\nsecond paragraph\n")
    Path("in/b.jsonl").write_text('{"body": "third"}\n{"body": ""}\n')
    Path("in/c.png").touch()


def sagpt(arguments):
    return main(["prepare", *arguments.split()])


def test_json_figures_and_notes(capsys):
    assert sagpt("in --output out --split paragraph --json-key body --json") == 0
    out, err = capsys.readouterr()
    figures = json.loads(out)
    assert (figures["files"], figures["documents"], figures["empty_documents"]) == (2, 3, 1)
    assert figures["fingerprint"] == read_corpus(Path("out")).fingerprint
    assert "in/c.png" in err
    assert f"only {figures['vocab_size']} of 32,000" in err


def test_a_second_corpus_shares_the_tokenizer(capsys):
    assert sagpt("in/a.txt --output one --vocab-size 300") == 0
    assert sagpt("in/*.jsonl --output two --json-key body --tokenizer one") == 0
    assert Path("one/tokenizer.model").read_bytes() == Path("two/tokenizer.model").read_bytes()
    assert "--corpus two" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.txt --output out", "absent.txt"),
        ("in --output out", 'in/b.jsonl, line 1: there is no key "text"'),
        ("in/a.txt --output in/a.txt", "must be a folder"),
        ("in/a.txt --output in/a.txt/out", "Not a directory"),
        ("in/a.txt --output out --vocab-size 0", "vocabulary size must be from 300"),
        ("in/a.txt --output out --workers 0", "--workers must be at least 1"),
        ("in/a.txt --output out --tokenizer none.model", "there is no tokenizer"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, message):
    assert sagpt(arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_the_earlier_corpus(capsys, sent, status):
    assert sagpt("in/a.txt --output out") == 0
    earlier = read_corpus(Path("out"))
    Path("big.txt").write_text("a line of text\n" * 1_000_000)
    arguments = ["big.txt", "--output", "out", "--tokenizer", "out", "--split", "line"]
    # A job that a shell runs in the background inherits an ignored SIGINT.
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from megatron_ext.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "prepare", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not Path("out", STAGING, "corpus.idx").exists():
            time.sleep(0.01)
        assert sagpt("in/a.txt --output out") == 2
        assert "out is in use by another job" in capsys.readouterr().err
        process.send_signal(sent)
        assert process.communicate()[1] == b""
    assert process.returncode == status
    assert read_corpus(Path("out")) == earlier
    assert sagpt("in/a.txt --output out") == 0
    assert not Path("out", STAGING).exists()
