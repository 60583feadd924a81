import pyarrow as pa
import pytest

from megatron_ext.data.documents import read_documents
from megatron_ext.data.inputs import find_files
from megatron_ext.util.errors import UsageError

TEXTS = [f"row {n}\r\n é \u2581 </s>" for n in range(700)] + [""]
WRITERS = [pa.ipc.new_file, pa.ipc.new_stream]


def write(path, texts, writer=pa.ipc.new_stream, compression=None):
    table = pa.table({"id": range(len(texts)), "text": texts})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with writer(path, table.schema, options=options) as output:
        output.write_table(table, max_chunksize=300)
    return path


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_both_formats_are_read_by_content(tmp_path, writer, compression):
    path = write(tmp_path / "data", TEXTS, writer, compression)
    assert list(read_documents(path)) == TEXTS
    with pytest.raises(UsageError, match=r'no column "body" \(found: id, text\)'):
        list(read_documents(path, json_key="body"))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_cut_anywhere_is_refused_as_arrow(tmp_path, writer):
    path = write(tmp_path / "a.arrow", ["one", "two"], writer)
    content = path.read_bytes()
    for size in range(0, len(content), 4):
        path.write_bytes(content[:size])
        with pytest.raises(UsageError, match="Arrow file"):
            list(read_documents(path))


def test_a_saved_data_set_gives_its_rows_once_and_its_splits_apart(tmp_path):
    (tmp_path / "dataset_dict.json").write_text("{}")
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        for name in ("dataset_info.json", "state.json", "cache-1f.arrow", "data-00000.arrow"):
            (tmp_path / split / name).touch()
    for given in (tmp_path / "train", tmp_path / "train" / "*"):
        assert find_files([given]) == ([tmp_path / "train" / "data-00000.arrow"], {})
    with pytest.raises(UsageError, match="several splits"):
        find_files([tmp_path])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"<html>Not found</html>", "does not start as a Parquet"),
        ("corpus.idx", b"MMIDIDX\0\0\1", "--data-path"),
        ("a.npy", b"\x93NUMPY\1\0", "has zero bytes"),
    ],
)
def test_other_files_are_refused_as_what_they_are(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        list(read_documents(tmp_path / name))
