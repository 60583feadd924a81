import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from megatron.core.datasets.utils import get_blend_from_list

from megatron_ext.data.blends import parse_blend, read_blend, read_split_blends
from megatron_ext.data.indexed import Block, write_indexed
from megatron_ext.data.inspect import check_tokens
from megatron_ext.training.flags.parser import parse_flags
from megatron_ext.training.resolving.source import find_source
from megatron_ext.util.errors import UsageError

BLEND = (["a/corpus", "b c/corpus"], [0.7, 0.3])


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b c"):
        Path(name).mkdir()
        block = Block(np.arange(8, dtype="<u2"), np.array([4, 4], np.int32))
        write_indexed(Path(name), [block], block.tokens.dtype)
    Path("raw.jsonl").touch()
    Path("half.idx").touch()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path -1 a/corpus 1 a/corpus", "weight of a/corpus is -1"),
        ("--data-path 0 a/corpus", "weight of a/corpus is 0"),
        ("--data-path nan a/corpus", "weight of a/corpus is nan"),
        ("--data-path 70% a/corpus", "70% is not a plain number"),
        ("--data-path 1 a/corpus 2", "2 is a weight with no path"),
        ("--data-path 1 2 a/corpus a/corpus", "1 is a weight with no path"),
        ("--data-path 1 a/corpus a/corpus a/corpus", "a/corpus has no weight"),
        ("--data-path 1 a/corpus 1 gone", "gone.idx does not exist"),
        ("--data-path 1,a/corpus", "with spaces alone"),
        ("--data-path half", "half.bin does not exist"),
        ("--data-path a", "a is a folder.*give a/corpus"),
        ("--data-path a/corpus.bin", "has an extension: give a/corpus"),
        ("--data-path raw.jsonl", "not tokenized"),
        ("--data-path", "no corpus is named"),
        ("--train-data-path a/corpus --test-data-path a", "--test-data-path: a is a folder"),
        ("--train-data-path a/corpus --split 9,1,0", "--split has nothing to divide"),
        ("--data-path a/corpus --valid-data-path a/corpus", "both name the data"),
        ("--data-path a/corpus --mock-data", "both name the data"),
        ("--valid-data-path a/corpus", "needs --train-data-path"),
        ("--data-args-path gone.txt", "gone.txt: No such file"),
        ("--data-args-path raw.jsonl", "no corpus is named"),
        ("--per-split-data-args-path raw.jsonl", "is not JSON"),
        ("--corpus raw.jsonl", "is a file, not a corpus folder"),
        ("--corpus a/corpus", "with --data-path"),
    ],
)
def test_the_advice_fits_the_mistake(flags, message):
    with pytest.raises(UsageError, match=message):
        find_source(parse_flags(flags.split())[0], Path("run"), None)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(["1", "0.25", "-1", "a/corpus", "b c/corpus", "", "a"]), max_size=5)
)
def test_a_blend_is_refused_or_read_as_megatron_reads_it(words):
    try:
        blend = parse_blend(words, "--data-path")
    except UsageError:
        return
    assert blend == get_blend_from_list(words) == get_blend_from_list(blend.words())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    file = Path("blend")
    file.write_text('# ours\r\n0.7\ta/corpus \\\r\n\r\n 0.3 "b c/corpus"  # new', encoding)
    assert read_blend(file) == BLEND
    splits = {"train": [0.7, "a/corpus", 0.3, "b c/corpus"], "valid": "a/corpus"}
    file.write_text(json.dumps(splits), encoding)
    assert read_split_blends(file) == [BLEND, (["a/corpus"], None), None]
    file.write_text(json.dumps({"train": "a/corpus", "validation": "a/corpus"}), encoding)
    with pytest.raises(UsageError, match='has the key "validation"'):
        read_split_blends(file)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["corpus.bin", "corpus.idx"])
def test_a_file_cut_anywhere_gets_a_message(name):
    content = Path("a", name).read_bytes()
    for size in range(len(content)):
        Path("a", name).write_bytes(content[:size])
        with pytest.raises(UsageError, match="again"):
            check_tokens("a/corpus", 10, None)
