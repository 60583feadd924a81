"""The benchmark of saves runs the trainer with both writers. No test looks at a time."""

import json

import pytest
from launching import Job

from megatron_ext import cli
from megatron_ext.bench import save
from megatron_ext.cli import bench_tables


@pytest.mark.slow
def test_both_kinds_of_save_take_turns(tmp_path):
    Job(save._measure, str(tmp_path), "tiny", 2, 1).wait().check()
    figures = json.loads((tmp_path / "figures.json").read_text())
    counts = {name: len(each) for name, each in figures["seconds"].items()}
    assert counts == {"step": 5, "background": 2, "step while writing": 2, "blocking": 1}
    assert figures["checkpoint_bytes"] == 12 * figures["parameters"]
    assert "background, later" in bench_tables.save(figures)


@pytest.mark.parametrize("words", ["--rounds 0", "--folder nowhere"])
def test_bad_input_is_refused(capfd, words):
    assert cli.main(["bench", "save", *words.split()]) == 2
    assert words.split()[0] in capfd.readouterr().err
