"""Several corpora: their weights, their validation losses, and new weights at a resume."""

import json
from pathlib import Path

import pytest
from byte_tokenizer import write_byte_tokenizer
from launching import numbers, records, refusal, start, train

from megatron_ext import cli
from megatron_ext.checkpoint.folders import find_checkpoint
from megatron_ext.checkpoint.manifest import open_checkpoint, read_manifest
from megatron_ext.data.corpus import corpus_names
from megatron_ext.data.dataset import Samples, Split
from megatron_ext.data.mixture import Mixture
from megatron_ext.training.flags.parser import parse_flags
from megatron_ext.training.resolving.migration import migrated

BRIEF = "--num-layers 2 --train-iters 6 --eval-interval 2 --global-batch-size 10"


def noting_rows(argv):
    """Train, and print which rows of which corpus the steps were given."""
    from megatron.training.callbacks import Callback

    from megatron_ext.data.rows import Rows
    from megatron_ext.pretrain import main

    seen, read = [], Rows._read

    def noting(self, offset):
        if self.index_split.name == "train":
            seen.append([self.dataset_path.split("/")[-2], offset])
        return read(self, offset)

    class Begin(Callback):
        def on_train_start(self, context):
            Rows._read = noting

    status = main([*argv, "--num-workers", "0"], callbacks=[Begin()])
    print(json.dumps(seen))
    return status


def rows_of(run, flags):
    output = start(run, f"{BRIEF} {flags}", main=noting_rows).wait().check().output
    seen = json.loads(output.splitlines()[-1])
    return output, [[row for name, row in seen if name == each] for each in ("corpus", "more")]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, corpus, more_stories):
    run = tmp_path_factory.mktemp("mixed")
    return run, *rows_of(run, f"--corpus 0.7 {corpus} 0.3 {more_stories} --exit-interval 2")


def test_weights_can_change_at_a_resume_and_no_row_is_read_again(mixed, corpus, more_stories):
    run, output, rows = mixed
    assert rows == [list(range(14)), list(range(6))]
    assert "corpus: weight 0.7, " in output and "more: weight 0.3, " in output
    changed = f"--corpus 0.2 {corpus} 0.8 {more_stories} --exit-interval 2"
    assert "add --reweight" in refusal(run, f"{BRIEF} {changed}")
    assert rows_of(run, f"{changed} --reweight")[1] == [list(range(14, 18)), list(range(6, 22))]
    assert rows_of(run, changed)[1] == [list(range(18, 22)), list(range(22, 38))]
    manifest = json.loads((run / "checkpoints" / "iter_0000006" / "sagpt.json").read_text())
    assert manifest["training"]["updates"] == 6


@pytest.mark.slow
def test_each_corpus_has_the_validation_loss_that_it_has_alone(
    mixed, tmp_path, corpus, more_stories, capfd
):
    run, _, _ = mixed
    line = next(line for line in records(run) if "valid_loss" in line)
    weights = f"--skip-train --pretrained-checkpoint {run}/checkpoints/iter_0000002"
    alone = start(tmp_path, f"{BRIEF} {weights}", corpus=more_stories).wait().check().output
    assert f"validation loss {line['valid_loss/corpus/more']:.4f}" in alone
    assert abs(line["valid_loss/corpus/more"] - line["valid_loss/corpus/corpus"]) > 1e-3
    capfd.readouterr()
    assert cli.main(["eval", str(run), "--json"]) == 0
    assert list(json.loads(capfd.readouterr().out)["corpora"]) == ["corpus", "more"]


@pytest.mark.slow
def test_a_mixture_is_megatrons_blend_in_any_layout(tmp_path, corpus, more_stories):
    long = f"{BRIEF} --train-iters 3 --global-batch-size 120 --micro-batch-size 60"
    job = start(tmp_path / "a", f"{long} --corpus 9 {corpus} 1 {more_stories}")
    output = job.wait().check().output
    assert "warning: this run repeats corpus for" in output and "repeats more" not in output
    blend = f"--data-path 9 {corpus}/corpus 1 {more_stories}/corpus"
    train(tmp_path / "b", f"{long} {blend} PP 2", ranks=2)
    for found, wanted in zip(numbers(tmp_path / "b"), numbers(tmp_path / "a"), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)


def test_corpora_are_named_by_the_ends_of_their_paths():
    assert corpus_names(["/d/web/corpus", "/d/books_text"]) == ["web", "books_text"]
    assert corpus_names(["/d/a/valid/corpus", "/d/b/valid/corpus"]) == ["a/valid", "b/valid"]


def test_after_a_first_epoch_without_weights_no_row_is_skipped(tmp_path, corpus, more_stories):
    def read(flags):
        return rows_of(tmp_path, f"--eval-iters 0 --seq-length 128 --global-batch-size 5 {flags}")[
            1
        ]

    first = read(f"--corpus {corpus} {more_stories} --train-iters 10")
    second = read(f"--corpus 1 {corpus} 1 {more_stories} --reweight --train-iters 18")
    for before, after in zip(first, second, strict=True):
        size = len(set(before))
        assert size < len(before) < 2 * size < len(before + after)
        assert sorted((before + after)[size : 2 * size]) == list(range(size))


def test_an_earlier_releases_blend_keeps_its_order():
    run = Path(__file__).parents[1] / "fixtures/v3/run"
    folder, manifest = open_checkpoint(run)
    stored = migrated(folder, manifest, parse_flags([])[0]).training
    assert Mixture().resumed(stored.mixture).strides
    rows = [{"row": number} for number in range(7)]
    samples = Samples(rows, Split.train, None, 8, 1234, 2**48, strides=True)
    assert [samples._row(index) for index in range(7, 14)] == [1, 2, 3, 4, 5, 6, 0]


def test_plain_pairs_can_join_a_run_on_chats(tmp_path):
    template = "{% for m in messages %}<turn>{{ m.content }}<stop>{% endfor %}"
    tokenizer = write_byte_tokenizer(tmp_path / "tokenizer", template, "<start> $A")
    for name, keys in (("chats", ("instruction", "output")), ("pairs", ("prompt", "completion"))):
        (tmp_path / "a.json").write_text(json.dumps([dict.fromkeys(keys, "text")] * 30))
        words = ["prepare", tmp_path / "a.json", "--tokenizer", tokenizer, "-o", tmp_path / name]
        assert cli.main(list(map(str, words))) == 0
    run, flags = tmp_path / "run", f"{BRIEF} --eval-iters 0 --exit-interval 2"
    train(run, flags, corpus=tmp_path / "chats")
    train(run, f"{flags} --corpus 1 {tmp_path}/chats 1 {tmp_path}/pairs --reweight")
    manifest = read_manifest(find_checkpoint(run))
    assert (manifest.step, manifest.objective.chat) == (4, True)
