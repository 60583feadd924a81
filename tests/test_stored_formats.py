"""What a release stored opens in every later one. Never regenerate these files: add a folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import assert_same_run, records, train
from simulating import train_on

from megatron_ext import cli
from megatron_ext.checkpoint.manifest import read_manifest
from megatron_ext.checkpoint.origin import find_origin
from megatron_ext.data.corpus import read_corpus
from megatron_ext.masks import build_batch
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.planner import load_cluster
from megatron_ext.util.errors import UsageError
from megatron_ext.util.metrics import read_metrics

V1 = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.mark.parametrize("name", ["run", "imported"])
def test_checkpoints(name):
    model, ids = load_model(V1 / name), load_tokenizer(V1 / name).encode("the old cat")
    assert (ids, model.objective.block_size) == (EXPECTED["ids"], 2)
    logits = model(torch.tensor([ids]), torch.arange(len(ids))[None], None)
    assert logits[0, -1, :8].tolist() == pytest.approx(EXPECTED["logits"], abs=1e-5)


def test_an_encoder_decoder():
    folder = V1.with_name("v2") / "encoder-decoder"
    batch = build_batch(torch.arange(1, 9)[None], [4])
    logits = load_model(folder / "model")(batch.tokens, batch.position_ids, batch.spans)
    expected = json.loads((folder / "logits.json").read_text())
    assert logits[0, -1, :8].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_run_goes_on_with_the_same_samples_and_optimizer(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    train(run, EXPECTED["flags"], corpus=run / "corpus", base="")
    assert_same_run(records(run), EXPECTED["metrics"])


def test_corpus_and_metrics(tmp_path):
    assert read_corpus(V1 / "run" / "corpus").documents == 40
    assert [line["step"] for line in read_metrics(V1 / "run" / "metrics.jsonl")] == [1, 2, 2]
    assert cli.main(["report", str(V1 / "run"), "--output", str(tmp_path / "page.html")]) == 0
    assert cli.main(["eval", str(V1 / "run")]) == 0


def test_a_later_format_is_refused_by_name(tmp_path):
    model = shutil.copytree(V1 / "imported", tmp_path / "model")
    manifest = json.loads((model / "sagpt.json").read_text())
    (model / "sagpt.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(UsageError, match="format version 99"):
        load_model(model)


def test_cluster_file():
    cluster = load_cluster(str(V1 / "cluster.toml"))
    assert (cluster.gpus_per_node, cluster.network.gbit) == (4, 135)


def test_the_settings_of_an_imported_model():
    origin = find_origin(V1.with_name("v2"), read_manifest(V1 / "imported"))
    assert (origin.family, origin.token_ids["bos_token_id"]) == ("llama", 1)
    assert origin.generation_config["pad_token_id"] == 2


def test_a_gpu_run_without_a_course_keeps_its_choices_and_gains_graphs(tmp_path):
    folder = shutil.copytree(V1.with_name("gpu-run"), tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    output = train_on("V100", folder / "run", expected["flags"], base="")
    assert output.count("as in the checkpoint") == 2 and "norm, graphs\n" in output, output
    assert_same_run(records(folder / "run"), expected["metrics"], 2e-3)


def test_a_lora_run_with_a_course_goes_on_across_its_switch(tmp_path):
    folder = shutil.copytree(V1.with_name("lora"), tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    train(folder / "run", expected["flags"].format(run=folder / "run"), base="")
    assert_same_run(records(folder / "run"), expected["metrics"])
