import os
from pathlib import Path

import pytest

from megatron_ext.data.inputs import find_files
from megatron_ext.util.errors import UsageError


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["b.TXT", "a/x.jsonl.zst", "c[1].md", "photo.png", ".git/y.txt", "._b.txt"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()
    Path("in/a/loop").symlink_to("..")
    Path("empty").mkdir()
    os.mkfifo("pipe")


def names(*inputs):
    return tuple([file.name for file in files] for files in find_files(inputs))


def test_a_folder_gives_its_visible_text_files_in_order():
    assert names("in") == (["x.jsonl.zst", "b.TXT", "c[1].md"], ["photo.png"])


def test_inputs_keep_their_order_and_each_file_is_read_once():
    files = ["c[1].md", "photo.png", "x.jsonl.zst", "b.TXT"]
    assert names("in/c[1].md", "in/*.png", "in") == (files, [])


@pytest.mark.parametrize(
    ("read", "others"),
    [
        ("data/train-00000-of-00001.parquet", "data/holdout-00000-of-00001.parquet README.md"),
        ("train.jsonl", "dev.jsonl test.jsonl dataset_infos.json scores.json"),
        ("en/train/test_1.txt fr/train/a.txt", "en/val/a.txt fr/eval2/a.txt LICENSE.txt"),
        ("Train.csv", "Test.csv metadata.csv"),
        ("data.jsonl", "data_test.jsonl"),
        ("test.jsonl", "README.md"),
        ("README.md The_Test.txt contest.txt the_train_home.txt", ""),
    ],
)
def test_a_data_set_gives_only_its_training_files(read, others):
    for name in f"{read} {others}".split():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()
    found = [sorted(str(x.relative_to("set")) for x in files) for files in find_files(["set"])]
    assert found == [read.split(), sorted(others.split())]


@pytest.mark.parametrize(
    ("name", "message"),
    [("in/*.csv", "no file or folder"), ("empty", "holds no text"), ("pipe", "is a pipe")],
)
def test_every_input_must_give_a_file(name, message):
    with pytest.raises(UsageError, match=message):
        find_files(["in", name])
