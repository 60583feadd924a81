import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_ext.data.documents import read_documents
from megatron_ext.data.prepare import prepare
from megatron_ext.util.errors import UsageError

TEXTS = [f"row {n}\r\n é \u2581 </s>" for n in range(700)] + [""]


@pytest.mark.parametrize("compression", ["none", "gzip", "zstd"])
def test_parquet_gives_the_same_corpus_as_json_lines(tmp_path, compression):
    table = pa.table({"id": range(len(TEXTS)), "body": TEXTS})
    pq.write_table(table, tmp_path / "a.PARQUET", compression=compression, row_group_size=300)
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in TEXTS))
    first, second = (
        prepare([tmp_path / f"a.{kind}"], tmp_path / kind, vocab_size=300, json_key="body")
        for kind in ("PARQUET", "jsonl")
    )
    assert first.corpus.fingerprint == second.corpus.fingerprint
    assert (first.corpus.documents, first.empty_documents) == (700, 1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"body": ["a"]}, r'no column "text" \(found: body\)'), ({"text": ["a", None]}, "row 2")],
)
def test_mistakes_are_named(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=message):
        list(read_documents(tmp_path / "a.parquet"))
