"""`sagpt eval` on pairs, on several corpora, and for several runs."""

import json
from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
import torch

from megatron_ext import cli
from megatron_ext.inference import generate
from megatron_ext.inference.evaluation import evaluate
from megatron_ext.inference.held_out import held_out_sets
from megatron_ext.inference.scoring import QuestionAndAnswer, score_answers
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.objectives.pairs import Pairs
from megatron_ext.objectives.prefix import PrefixLM

OBJECTIVES = {"pairs": Pairs(), "causal": PrefixLM("none"), "blocks": PrefixLM(block_size=2)}


@pytest.fixture(scope="module")
def models(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("models")
    for seed, (name, objective) in enumerate(OBJECTIVES.items()):
        sizes = {"num_layers": 2, "hidden_size": 32, "vocab_size": 300, "seq_length": 16 + 8 * seed}
        model = build_model("tiny", **sizes, init_method_std=0.2, seed=seed)
        model.objective = objective
        save_model(model, folder / name, tokenizer=corpus)
    return folder


def figures(capfd, *argv):
    capfd.readouterr()
    assert cli.main(["eval", *map(str, argv), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


@torch.no_grad()
def test_packed_pairs_score_as_each_does_alone(capfd, models, pairs):
    model, tokenizer = load_model(models / "pairs"), load_tokenizer(pairs)
    lines = map(json.loads, (pairs.parent / "pairs.jsonl").read_text().splitlines())
    encoded = [[tokenizer.encode(line[key]) for key in "qa"] for line in lines]
    questions = [
        QuestionAndAnswer(q, [*a, tokenizer.eod_id]) for q, a in encoded if len(q + a) <= 16
    ]
    targets = sum(len(answer) for _, answer in questions)
    result = figures(capfd, "--corpus", pairs, models / "pairs")
    assert (result["target_tokens"], result["pairs_left_out"]) == (targets, 150 - len(questions))
    for name, reading in (("prefix", "prompt"), ("causal", "none")):
        model.objective = replace(model.objective, prefix_length=reading)
        total = sum(score for score, _ in score_answers(model, questions, tokenizer.eod_id))
        assert result[name]["loss"] == pytest.approx(-total / targets, rel=1e-5)
    assert abs(result["prefix"]["loss"] - result["causal"]["loss"]) > 1e-3


def test_several_runs_get_the_same_targets_of_each_corpus(capfd, models, corpus, pairs):
    runs, few = [models / "causal", models / "pairs"], "--max-tokens=300"
    both = figures(capfd, *runs, "--corpus", corpus, pairs, few)
    for run, result in zip(runs, both["runs"], strict=True):
        alone = [
            figures(capfd, run, "--corpus", c, few, "--seq-length=16") for c in (corpus, pairs)
        ]
        assert result["run"] == str(run) and list(result["corpora"].values()) == alone
        total = sum(each["causal"]["loss"] * each["target_tokens"] for each in alone)
        assert result["causal"]["loss"] == pytest.approx(total / both["target_tokens"])
    assert cli.main(["eval", *map(str, runs), "--corpus", str(corpus), str(pairs), few]) == 0
    loss = both["runs"][1]["corpora"]["pairs"]["prefix"]["loss"]
    _, losses, differences = capfd.readouterr().out.split("\n\n")
    assert f"{loss:.4f}" in losses.splitlines()[-2] and "may be chance" in differences
    assert cli.main(["eval", str(runs[0]), str(models / "blocks"), f"--corpus={corpus}"]) == 2
    assert "the block sizes [1, 2] cannot score the same targets" in capfd.readouterr().err


@torch.no_grad()
def test_the_difference_is_paired_and_its_error_is_clustered_by_document(capfd, models, pairs):
    runs, tokenizer = [models / "causal", models / "pairs"], load_tokenizer(pairs)
    found = figures(capfd, *runs, "--corpus", pairs, "--generate")["runs"]
    lines = map(json.loads, (pairs.parent / "pairs.jsonl").read_text().splitlines())
    encoded = [[tokenizer.encode(line[key]) for key in "qa"] for line in lines]
    fitting = [(q, a) for q, a in encoded if len(q + a) <= 16]
    questions = [QuestionAndAnswer(q, [*a, tokenizer.eod_id]) for q, a in fitting]
    first, second = (
        np.array(
            [-score for score, _ in score_answers(load_model(run), questions, tokenizer.eod_id)]
        )
        for run in runs
    )
    counts = np.array([len(answer) for _, answer in questions])
    mean = (second - first).sum() / counts.sum()
    error = ((second - first - mean * counts) / counts.mean()).std(ddof=1) / len(counts) ** 0.5
    difference = [found[1]["difference"][key] for key in ("loss", "standard_error", "documents")]
    assert difference == pytest.approx([mean, error, len(counts)], rel=1e-3)

    written = [generate(load_model(runs[1]), [q], max_new_tokens=16)[0] for q, _ in fitting]
    texts = [
        [tokenizer.decode(ids).strip() for ids in x] for x in (written, [a for _, a in fitting])
    ]
    chrf = sacrebleu.corpus_chrf(texts[0], texts[1:]).score
    assert [found[1][key] for key in ("answers", "exact_match", "chrf")] == [len(counts), 0, chrf]
    assert chrf > 0


def test_running_text_counts_each_target_for_its_document(models, corpus):
    (held_out,) = held_out_sets([models / "causal"], [corpus])
    how = {"seq_length": 16, "batch_size": 5, "prefix_length": "none"}
    found = evaluate(
        load_model(models / "causal"), held_out.read(), clusters=held_out.clusters(), **how
    )
    lengths = np.diff(held_out.clusters(), prepend=1)  # the first token is no target
    assert found["by_document"][0].tolist() == lengths.tolist()
