import pytest
from launching import train
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizer_kinds import LINES, write_byte_pairs, write_llama, write_sentencepiece

from megatron_ext import cli
from megatron_ext.checkpoint.manifest import open_checkpoint
from megatron_ext.tokenizers import read_tokenizer
from megatron_ext.training.command_line import read_command_line
from megatron_ext.training.resolving.source import find_source
from megatron_ext.util.errors import UsageError

FILES = "--vocab-file vocab.json --merge-file merges.txt"


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_byte_pairs(tmp_path)


def source(folder, flags):
    return find_source(read_command_line(["--mock-data", *flags.split()]), folder, None)


def test_the_vocabulary_files_reach_generation_and_export(tmp_path, library, capfd):
    builder = IndexedDatasetBuilder("data.bin")
    for ids in ([*library.encode(line).ids, 0] for line in LINES):
        builder.add_document(ids, [len(ids)])
    builder.finalize("data.idx")
    files = f"--vocab-file {tmp_path}/vocab.json --merge-file {tmp_path}/merges.txt"
    flags = f"--data-path {tmp_path}/data --tokenizer-type GPT2BPETokenizer --train-iters 1"
    train(tmp_path / "run", f"{flags} {files}")
    manifest = open_checkpoint(tmp_path / "run")[1]
    assert (manifest.shape.vocab_size, manifest.end_token_id) == (library.get_vocab_size(), 0)
    (tmp_path / "vocab.json").unlink()
    assert cli.main(["generate", "run", "--prompt", "the cat", "--max-new-tokens", "1"]) == 0
    assert "the cat" in capfd.readouterr().out
    assert cli.main(["export", "run", "--output", "out"]) == 0
    assert read_tokenizer(tmp_path / "out").encode(LINES[0]) == library.encode(LINES[0]).ids


def test_each_type_reads_its_own_files(tmp_path, library):
    (tmp_path / "llama").mkdir()
    model, folder = write_sentencepiece(tmp_path), write_llama(tmp_path / "llama")
    for flags, paths in {
        FILES: (tmp_path / "vocab.json", tmp_path / "merges.txt"),
        f"--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {model}": (model,),
        f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}": (folder,),
    }.items():
        found, wanted = source(tmp_path, flags), read_tokenizer(*paths)
        assert (found.vocab_size, found.eod_id) == (wanted.vocab_size, wanted.eod_id)
        assert found.tokenizer().model == wanted.model


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vocab-file vocab.json", "--vocab-file needs --merge-file"),
        ("--vocab-file vocab.json --merge-file none.txt", "--merge-file none.txt is not a file"),
        ("--vocab-file merges.txt --merge-file vocab.json", "cannot open merges.txt and vocab"),
        (f"{FILES} --tokenizer-type BertWordPieceCase", "--vocab-file is not read with"),
        (f"{FILES} --tokenizer-special-tokens x", "--tokenizer-special-tokens would change"),
        ("--tokenizer-type Llama2Tokenizer --tokenizer-model none", "none does not exist"),
    ],
)
def test_mistakes_are_named(tmp_path, library, flags, message):
    with pytest.raises(UsageError, match=message):
        source(tmp_path, flags)
