import os
import subprocess
import sys

import numpy as np
import pytest

from megatron_ext.data.builtin import prepare_builtin
from megatron_ext.data.corpus import read_corpus
from megatron_ext.tokenizers import read_tokenizer


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return prepare_builtin(tmp_path_factory.mktemp("builtin"))


def test_it_holds_the_reference_and_the_docstrings_once_and_mixed(corpus):
    tokens = np.fromfile(corpus.prefix + ".bin", np.uint16)
    documents = np.split(tokens, np.flatnonzero(tokens == corpus.eod_id)[:-1] + 1)
    texts = list(map(read_tokenizer(corpus.folder).decode, documents))
    assert corpus.vocab_size == 2048
    assert corpus.tokens == len(tokens) > 400_000
    assert len(set(texts)) == len(texts) == corpus.documents
    assert os.walk.__doc__.splitlines()[0] in {text.splitlines()[0] for text in texts}
    assert any(text.startswith('The "assert" statement') for text in texts)
    assert len({text[0] for text in texts[-100:]}) > 10


def test_an_existing_corpus_is_left_alone(corpus):
    written = os.stat(corpus.prefix + ".bin").st_mtime_ns
    assert prepare_builtin(corpus.folder) == corpus
    assert os.stat(corpus.prefix + ".bin").st_mtime_ns == written


def test_two_processes_at_once_make_the_same_corpus_without_torch(corpus, tmp_path):
    script = (
        "import pathlib, sys; from megatron_ext.data.builtin import prepare_builtin\n"
        "prepare_builtin(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_corpus(tmp_path).fingerprint == corpus.fingerprint
