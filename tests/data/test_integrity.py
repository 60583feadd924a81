"""Changed data is never trained on or scored silently."""

import json
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from conftest import prepare_stories
from launching import pretrain, records, refusal, start, train
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.tokenizers import MegatronTokenizer

from megatron_ext import cli
from megatron_ext.data import integrity
from megatron_ext.data.checksums import write_checksums
from megatron_ext.data.corpus import Corpus, read_corpus, write_manifest
from megatron_ext.data.dataset import build_samples
from megatron_ext.data.indexed import Block, write_indexed
from megatron_ext.data.inspect import check_tokens
from megatron_ext.data.reader import CheckedDataset
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {1: FIXTURES / "v1" / "run" / "corpus", 2: FIXTURES / "v2" / "corpus"}
QUICK = "--num-layers 1 --train-iters 2 --eval-interval 2"


def flip(file, byte, bit=0):
    content = bytearray(file.read_bytes())
    content[byte] ^= 1 << bit
    file.write_bytes(content)


def numbered_corpus(folder, documents):
    folder.mkdir()
    tokens = (np.arange(4 * documents) % 250).astype("<u2")
    write_indexed(folder, [Block(tokens, np.full(documents, 4, np.int32))], tokens.dtype)
    write_checksums(folder)
    corpus = Corpus(folder, 300, 2, len(tokens), documents, "unused")
    write_manifest(corpus, sorted(folder.iterdir()))
    return corpus


def samples_of(corpus, cache):
    tokenizer = MegatronTokenizer.from_pretrained(
        metadata_path={"library": "null-text"}, vocab_size=300
    )
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=16,
        blend=([corpus.prefix], None),
        split="90,10,0",
        path_to_cache=str(cache),
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    return build_samples(config, PrefixLM(), 4, 4)


@pytest.mark.parametrize("version", STORED)
def test_a_flipped_bit_in_any_file_is_found_at_the_start(tmp_path, version):
    folder, draw = shutil.copytree(STORED[version], tmp_path / "corpus"), random.Random(0)
    assert json.loads((folder / "corpus.json").read_text())["format_version"] == version
    corpus = read_corpus(folder)
    for file in sorted(set(folder.iterdir()) - {folder / "corpus.json"}):
        size = file.stat().st_size
        for byte in {0, 17, 18, 26, size - 1, *draw.choices(range(size), k=30)} & {*range(size)}:
            integrity.check_corpus(corpus)
            flip(file, byte, bit := draw.randrange(8))
            with pytest.raises(UsageError, match="the corpus is damaged"):
                integrity.check_corpus(corpus)
            flip(file, byte, bit)


def test_a_large_corpus_is_checked_where_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "READ_WHOLE_BYTES", 0)
    corpus = numbered_corpus(tmp_path / "corpus", 10_000)
    token, length, offset = 8 * 5000 + 3, 34 + 4 * 5000, 34 + 40_000 + 8 * 5000
    for name, byte in (("corpus.bin", token), ("corpus.idx", length), ("corpus.idx", offset)):
        flip(corpus.folder / name, byte)
        integrity.check_corpus(corpus)
        dataset = CheckedDataset(corpus.prefix)
        assert dataset.get(1, 1, 2).tolist() == [5, 6]
        with pytest.raises(UsageError, match=f"{name}, the block at byte {byte // 4096 * 4096:,}"):
            dataset.get(5000)
        flip(corpus.folder / name, byte)
    flip(corpus.folder / "corpus.idx", length)
    with pytest.raises(UsageError, match="the corpus is damaged"):
        samples_of(corpus, tmp_path / "index")


def test_a_version_1_corpus_too_large_to_hash_gets_a_warning(monkeypatch):
    old, new = (read_corpus(folder).prefix for folder in STORED.values())
    assert integrity.unchecked_warning(old) is None
    monkeypatch.setattr(integrity, "HASHED_BYTES", 100)
    assert "has no checksums" in integrity.unchecked_warning(old)
    assert integrity.unchecked_warning(new) is None


def pretrain_as_if_large(argv):
    integrity.READ_WHOLE_BYTES = 0
    return pretrain(argv)


def test_damage_that_a_loader_worker_meets_gets_one_message(tmp_path):
    corpus = numbered_corpus(tmp_path / "corpus", 5120)
    flip(corpus.folder / "corpus.bin", 9 * 4096)  # among the validation documents
    flags = f"{QUICK} --vocab-size 300 --num-workers 1"
    result = start(tmp_path / "run", flags, corpus=corpus.folder, main=pretrain_as_if_large).wait()
    assert result.statuses == [2] and "Traceback" not in result.output, result.output
    assert "corpus.bin, the block at byte 36,864" in result.output


def test_eval_refuses_a_damaged_replaced_or_missing_corpus(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "v1" / "run", tmp_path / "run")

    def message():
        assert cli.main(["eval", str(run)]) == 2
        return capsys.readouterr().err

    flip(run / "corpus" / "corpus.bin", 1600)
    assert "the corpus is damaged" in message()
    (tmp_path / "new.txt").write_text("the old cat\n" * 50)
    flags = f"--split line --tokenizer {STORED[1]} -o {run / 'corpus'}"
    assert cli.main(["prepare", str(tmp_path / "new.txt"), *flags.split()]) == 0
    assert "has changed since" in message()
    assert cli.main(["eval", str(run), "--corpus", str(run / "corpus")]) == 0
    shutil.rmtree(run / "corpus")
    assert "which is gone" in message()


@pytest.mark.parametrize(
    "cache", [pytest.param("", marks=pytest.mark.slow), "--data-cache-path {}/cache"]
)
def test_rewritten_held_out_data_gets_a_new_index(tmp_path, corpus, cache):
    def write_held_out(documents):
        text = prepare_stories(tmp_path, seed=documents, documents=documents).parent / "stories.txt"
        flags = f"--split line --tokenizer {corpus} -o {tmp_path}/held"
        assert cli.main(["prepare", str(text), *flags.split()]) == 0

    held = f"{tmp_path}/held/corpus"
    base = f"""--hidden-size 16 --num-attention-heads 2 --seq-length 32 --global-batch-size 4
        --eval-iters 1 {QUICK} {cache.format(tmp_path)} --train-data-path {corpus}/corpus
        --valid-data-path {held} --test-data-path {held}"""
    write_held_out(200)
    train(tmp_path / "run", base=base)
    write_held_out(20)
    train(tmp_path / "run", "--train-iters 4", base=base)
    assert [line["step"] for line in records(tmp_path / "run") if "valid_loss" in line] == [2, 4]
    assert len(list(tmp_path.glob("cache/*" if cache else "run/data-index/*"))) == 2


def test_a_start_with_an_index_does_not_pass_over_the_documents(tmp_path, monkeypatch):
    corpus = numbered_corpus(tmp_path / "corpus", documents := 500_000)
    built = samples_of(corpus, tmp_path / "index")[0].__getitems__([3])[0]
    read, lengths = [], CheckedDataset.lengths
    monkeypatch.setattr(
        CheckedDataset, "lengths", lambda self, a, b: read.append(b - a) or lengths(self, a, b)
    )
    check_tokens(corpus.prefix, 300, None)
    tracemalloc.start()
    loaded = samples_of(corpus, tmp_path / "index")[0].__getitems__([3])[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < documents and sum(read) < 1000
    assert loaded.tokens.tolist() == built.tokens.tolist()


def test_a_short_member_of_a_blend_is_named_and_no_rank_hangs(tmp_path, corpus):
    short = numbered_corpus(tmp_path / "short", 20).prefix
    (tmp_path / "short" / "corpus.json").unlink()
    (tmp_path / "blend.txt").write_text(f"# mix\r\n9 {corpus}/corpus\r\n1 {short}\r\n", "utf-8-sig")
    flags = f"{QUICK} --data-args-path {tmp_path}/blend.txt"
    message = refusal(tmp_path / "run", flags, ranks=2)
    assert f"validation data of {short} is shorter" in message and "--split" in message
    assert len(train(tmp_path / "run", f"{flags} --eval-iters 0", ranks=2)) == 2
