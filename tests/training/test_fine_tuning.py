"""What a fine-tune does without flags, and the runs that could not learn."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from byte_tokenizer import VOCAB_SIZE, write_byte_tokenizer
from launching import numbers, records, refusal, start, steps, train

from megatron_ext import cli
from megatron_ext.checkpoint.folders import saved_steps
from megatron_ext.data.splits import documents_at
from megatron_ext.data.tracing import trace
from megatron_ext.inference.held_out import held_out_sets
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.report.status import read_status

TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}<stop>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<turn>{% endif %}"


def prepared(folder, name, lines):
    (folder / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    words = ["prepare", f"{folder}/a.jsonl", f"--tokenizer={folder}/model", f"-o{folder}/{name}"]
    assert cli.main(words) == 0
    return folder / name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a long context, and 200 short pairs that are sorted by their answer."""
    folder = tmp_path_factory.mktemp("fine-tuning")
    model = build_model("tiny", vocab_size=VOCAB_SIZE, num_layers=1, hidden_size=32, seq_length=512)
    save_model(model, folder / "model", tokenizer=write_byte_tokenizer(folder / "bytes", TEMPLATE))
    pairs = [
        {"prompt": f"{n:03} is", "completion": " low" if n < 100 else " top"} for n in range(200)
    ]
    prepared(folder, "pairs", pairs)
    return folder


def test_a_model_and_pairs_are_enough_and_a_resume_keeps_the_choices(folder, tmp_path):
    flags, run = f"--pretrained-checkpoint {folder}/model", tmp_path / "run"
    options = {"corpus": folder / "pairs", "base": ""}
    output = start(run, flags, **options).wait().check().output
    assert "--seq-length 64 --split random:90,10,0 --global-batch-size 1 --epochs 2" in output
    lines = steps(run)
    assert len(lines) == 60 and max(x["lr"] for x in lines) == pytest.approx(3e-4, rel=0.02)
    losses = [x["valid_loss"] for x in records(run) if "valid_loss" in x]
    assert len(losses) >= 4 and losses == sorted(losses, reverse=True)
    held_out = set(held_out_sets([run], [])[0].documents.tolist())
    read = {n for step in range(1, 31) for row in trace(run, step) for n in row["documents"]}
    assert read == set(range(200)) - held_out and 5 <= sum(n < 100 for n in held_out) <= 15

    train(tmp_path / "twice", f"{flags} --exit-interval 7", **options)
    train(tmp_path / "twice", **options)
    assert numbers(tmp_path / "twice") == numbers(run)
    assert (
        "already reached"
        in start(run, f"{flags} --log-interval 3", **options).wait().check().output
    )
    assert "lr 0.0003 -> 0.001" in refusal(run, f"{flags} --lr 1e-3", **options)


def test_a_causal_model_gets_the_steps_that_learning_a_prefix_takes(folder, tmp_path, capfd):
    model = load_model(folder / "model")
    model.objective = replace(model.objective, prefix_length="none")
    save_model(model, tmp_path / "causal", tokenizer=load_tokenizer(folder / "model"))
    few = prepared(folder, "few", [{"prompt": f"{n:034}", "completion": "!"} for n in range(60)])
    said = capfd.readouterr()
    assert f"--pretrained-checkpoint {folder}/model" in said.out and "chat template" in said.err
    flags, options = f"--pretrained-checkpoint {tmp_path}/causal", {"corpus": few, "base": ""}
    output = start(tmp_path / "a", flags, **options).wait().check().output
    # Each pair takes a row, so the six that are held out need two steps.
    assert "--global-batch-size 4 --epochs 3" in output and "--eval-iters 2" in output
    assert "try --prefix-length none" in output and len(steps(tmp_path / "a")) == 41
    assert len(train(tmp_path / "b", f"{flags} --prefix-length none", **options)) == 27


def test_a_random_split_keeps_each_chat_on_one_side(folder):
    turns = [{"role": role, "content": "ab"} for role in ("user", "assistant")] * 4
    prefix = f"{prepared(folder, 'chats', [{'messages': turns}] * 50)}/corpus"
    chats = documents_at(range(180, 200), prefix, "random:90,10,0") // 4
    assert set(np.bincount(chats)) == {0, 4} and chats.min() < 40


def test_the_best_checkpoint_of_another_corpus_is_kept_and_named(folder, tmp_path):
    """The model unlearns what the validation corpus asks for."""
    other = prepared(folder, "other", [{"prompt": "007 is", "completion": " lXYZ"}] * 9)
    flags = f"""--pretrained-checkpoint {folder}/model --valid-corpus {other} --train-iters 60
        --lr 1e-2 --save-interval 2 --eval-interval 2 --keep-checkpoints 1"""
    train(tmp_path, flags, corpus=folder / "pairs", base="")
    loss, step = min((x["valid_loss"], x["step"]) for x in records(tmp_path) if "valid_loss" in x)
    best, kept = read_status(tmp_path)["best_checkpoint"], saved_steps(tmp_path / "checkpoints")
    assert (best["step"], best["valid_loss"]) == (step, loss)
    assert step == kept[0] < 30 and len(kept) <= 3
    assert held_out_sets([tmp_path], [])[0].corpus.folder == other


def test_a_run_learns_and_keeps_to_its_epochs_or_is_refused(corpus, tmp_path):
    options = {"corpus": corpus, "base": "--num-layers 1 --hidden-size 32 --seq-length 32"}
    assert [x["lr"] for x in train(tmp_path / "a", "--train-iters 1 --lr 1e-3", **options)] == [
        1e-3
    ]
    message = refusal(tmp_path / "b", "--train-iters 1 --lr-warmup-fraction 0.1", **options)
    assert "at a learning rate of 0" in message
    message = refusal(tmp_path / "b", "--epochs 1 --global-batch-size 256", **options)
    assert "epochs: give --global-batch-size 4" in message
    output = start(tmp_path / "b", "--epochs 1", **options).wait().check().output
    assert 1 <= float(re.search(r"([\d.]+) epochs", output)[1]) < 1.1
    assert steps(tmp_path / "b")[-1]["step"] >= 16


def test_eval_scores_the_answers_to_held_out_pairs(folder, tmp_path, capfd):
    flags = f"--pretrained-checkpoint {folder}/model --lr 1e-2 --epochs 6"
    train(tmp_path, flags, corpus=folder / "pairs", base="")
    capfd.readouterr()
    assert cli.main(["eval", str(folder / "model"), str(tmp_path), "--generate", "--json"]) == 0
    before, after = json.loads(capfd.readouterr().out)["runs"]
    assert (before["exact_match"], after["exact_match"], after["chrf"]) == (0, 1, 100)
    assert after["difference"]["exact_match"] == {"mean": 1, "standard_error": 0, "documents": 20}
