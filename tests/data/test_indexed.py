import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder

from megatron_ext.data.indexed import pack, token_dtype, write_indexed
from megatron_ext.data.prepare import prepare
from megatron_ext.tokenizers import read_tokenizer


@pytest.mark.parametrize(("vocab_size", "count"), [(300, 70_000), (65_499, 9), (65_500, 9)])
def test_the_files_equal_those_of_megatrons_builder(tmp_path, vocab_size, count):
    generator = np.random.default_rng(0)
    lengths = generator.integers(0, 5, count)
    documents = np.split(generator.integers(3, vocab_size, lengths.sum()), lengths.cumsum()[:-1])
    dtype = token_dtype(vocab_size)
    batches = [documents[:4], [np.zeros(0, np.int32)], documents[4:]]
    write_indexed(tmp_path, [pack(batch, 2, dtype) for batch in batches], dtype)

    builder = IndexedDatasetBuilder(str(tmp_path / "stock.bin"), DType.optimal_dtype(vocab_size))
    for document in filter(len, documents):
        builder.add_document([*document, 2], [len(document) + 1])
    builder.finalize(str(tmp_path / "stock.idx"))

    for kind in ("bin", "idx"):
        ours, stock = (tmp_path / f"{name}.{kind}" for name in ("corpus", "stock"))
        assert ours.read_bytes() == stock.read_bytes()


def test_megatron_reads_back_each_document_with_one_end_token(tmp_path):
    texts = ["  Hello\tworld ", "ends with </s>", "▁ 日本語 😀"]
    (tmp_path / "a.txt").write_text("\n".join(texts), encoding="utf-8")
    corpus = prepare([tmp_path / "a.txt"], tmp_path / "out", vocab_size=300, split="line").corpus
    dataset = IndexedDataset(corpus.prefix)
    documents = [dataset[index].tolist() for index in range(len(dataset))]
    assert [read_tokenizer(corpus.folder).decode(ids[:-1]) for ids in documents] == texts
    assert all(ids.index(corpus.eod_id) == len(ids) - 1 for ids in documents)
    assert (corpus.documents, corpus.tokens) == (3, sum(map(len, documents)))
