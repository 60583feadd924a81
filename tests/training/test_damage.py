"""Changed bytes are noticed, the advice works, and no command erases what is not its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import numbers, records, refusal, start, train, weights

from megatron_ext.checkpoint import manifest
from megatron_ext.cli import main
from megatron_ext.models import load_model, load_tokenizer
from megatron_ext.util.errors import UsageError

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
SHORT = "--num-layers 1 --train-iters 3 --save-interval 1 --eval-iters 0"


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, SHORT, corpus=corpus)
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def saved(run, step, name=""):
    return run / f"checkpoints/iter_{step:07d}" / name


def flip(path, place, bit=0):
    data = bytearray(path.read_bytes())
    data[place] ^= 1 << bit
    path.write_bytes(data)


def flip_a_weight(folder):
    values = load_model(folder).embedding.word_embeddings.weight[1].detach().cpu().numpy().tobytes()
    (path,) = (path for path in folder.glob("*.distcp") if values in path.read_bytes())
    flip(path, path.read_bytes().index(values))
    return path


def flip_consumed_samples(path):
    flip(path, path.read_bytes().index(b'"consumed_samples": ') + 20)


def test_a_flipped_weight_stops_every_reader(copy, tmp_path, corpus, capfd):
    path = flip_a_weight(saved(copy, 3))
    with pytest.raises(UsageError, match=f"{path} has changed.*last good step is 2"):
        load_model(copy)
    message = refusal(tmp_path / "new", f"{SHORT} --pretrained-checkpoint {copy}", corpus=corpus)
    assert str(path) in message and "--ckpt-step 2" in message
    flip_a_weight(saved(copy, 2))
    assert main(["export", str(copy), "--output", str(tmp_path / "out")]) == 2
    assert "last good step is 1" in capfd.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_sound_file_of_another_step_is_noticed(copy):
    path = shutil.copy(saved(copy, 2, "__0_0.distcp"), saved(copy, 3))
    with pytest.raises(UsageError, match=f"{path} has changed"):
        load_model(copy)


def test_version_1_is_checked_too(tmp_path):
    run = shutil.copytree(V1 / "imported", tmp_path / "imported")
    with pytest.raises(UsageError, match=f"{flip_a_weight(run)} has changed"):
        load_model(run)


@pytest.mark.parametrize("name", [".metadata", "metadata.json", "tokenizer.model", "sagpt.json"])
def test_a_flip_in_any_other_file_is_named(copy, name):
    path = saved(copy, 3, name)
    flip_consumed_samples(path) if name == "sagpt.json" else flip(path, path.stat().st_size // 2)
    for load in (load_model, load_tokenizer):
        with pytest.raises(UsageError, match=f"{path} .*has changed.*last good step is 2"):
            load(copy)


@pytest.mark.slow
def test_no_flip_in_a_shards_headers_changes_the_weights_unnoticed(tmp_path):
    run = shutil.copytree(V1 / "imported", tmp_path / "imported")
    path, expected, noticed = run / "__0_0.distcp", weights(run), 0
    data = path.read_bytes()
    entry = data.rindex(b"/data/0") - len("archive") - 46  # in the last shard's directory
    for place in range(entry, entry + 46):
        flip(path, place, bit=4)
        try:
            assert torch.equal(weights(run), expected)
        except UsageError as error:
            noticed += 1
            assert str(path) in str(error)
        path.write_bytes(data)
    assert noticed > 10


def with_large_checkpoints(argv):
    from megatron_ext.pretrain import main

    manifest.WHOLE_CHECK_BYTES = 0
    return main(argv)


def test_the_advice_works_each_time(whole, copy, corpus):
    back, options = f"{SHORT} --ckpt-step 2", {"corpus": corpus, "main": with_large_checkpoints}
    saved(copy, 3, "sagpt.json").write_text("{")
    train(copy, back, **options)
    path = flip_a_weight(saved(copy, 3))
    message = refusal(copy, back, **options)
    assert str(path) in message and "--ckpt-step 2" in message
    train(copy, back, **options)
    assert numbers(copy) == numbers(whole)
    assert torch.equal(weights(copy), weights(whole))
    assert len(list(copy.glob("checkpoints/after_2_*/iter_0000003"))) == 2


def test_metrics_without_checkpoints_and_a_damaged_run_json_are_kept(whole, copy, corpus):
    shutil.rmtree(copy / "checkpoints")
    flags = f"{SHORT} --exit-interval 1"
    message = refusal(copy, f"{flags} --exit-on-missing-checkpoint", corpus=corpus)
    assert "no checkpoint to resume" in message and records(copy) == records(whole)
    output = start(copy, flags, corpus=corpus).wait().check().output
    (aside,) = copy.glob("metrics_set_aside_*.jsonl")
    assert aside.read_bytes() == (whole / "metrics.jsonl").read_bytes() and str(aside) in output

    (copy / "run.json").write_text("")
    job = start(copy, f"{flags} --exit-on-missing-checkpoint", corpus=corpus)
    assert "run.json is damaged" in job.wait().check().output
    assert [line["step"] for line in records(copy)] == [1, 2]
    assert [x["step"] for x in json.loads((copy / "run.json").read_text())["starts"]] == [1]
    assert len(list(copy.glob("*_set_aside_*"))) == 2


@pytest.mark.parametrize(
    "command",
    [
        "report RUN --output",
        "plan search --preset gpt3-125m --nodes 1 --sbatch",
        "plan search --preset gpt3-125m --nodes 1 --rehearsal",
        "plan scaling --preset gpt3-125m --nodes 1 --chart",
    ],
)
def test_an_output_replaces_only_its_own_kind(copy, tmp_path, capfd, command):
    words = command.replace("RUN", str(copy)).split()
    (tmp_path / "link.png").symlink_to(saved(copy, 3, "sagpt.json"))
    for path in (saved(copy, 3, "sagpt.json"), saved(copy, 3, ".metadata"), tmp_path / "link.png"):
        before = path.read_bytes()
        assert main([*words, str(path)]) == 2
        assert path.read_bytes() == before and f"{words[-1]} {path}" in capfd.readouterr().err
    assert [main([*words, str(tmp_path / "new.png")]) for _ in range(2)] == [0, 0]
