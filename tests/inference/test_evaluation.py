import json

import numpy as np
import pytest
import torch
from launching import PACKED, Job, train

from megatron_ext import cli
from megatron_ext.inference.evaluation import evaluate
from megatron_ext.models import build_model, load_model, load_tokenizer
from megatron_ext.objectives.prefix import PrefixLM


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("run")
    train(folder, f"{PACKED} --init-method-std 0.1", corpus=corpus)
    return folder


def sagpt(argv):
    return cli.main(argv)


def figures(capfd, *argv):
    capfd.readouterr()
    assert cli.main([*map(str, argv), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


@torch.no_grad()
def test_both_losses_are_means_over_the_same_targets():
    model = build_model("tiny", num_layers=2, vocab_size=50, seq_length=16, init_method_std=0.2)
    tokens = np.random.default_rng(0).integers(50, size=40)
    losses = {"prefix": [], "causal": []}
    for row in (tokens[:17], tokens[16:33], tokens[32:]):
        batch = PrefixLM().batch(torch.tensor(row)[None], [[5]])
        for name, spans in (("prefix", batch.spans), ("causal", None)):
            logits = model(batch.tokens, batch.position_ids, spans)[0, 4:].cpu()
            losses[name] += torch.nn.functional.cross_entropy(
                logits, batch.labels[0, 4:], reduction="none"
            ).tolist()
    result = evaluate(model, tokens, seq_length=16, batch_size=2, prefix_length=5)
    assert result["target_tokens"] == 12 + 12 + 3
    for name, values in losses.items():
        assert result[name]["loss"] == pytest.approx(np.mean(values), rel=1e-5)
    assert abs(result["prefix"]["loss"] - result["causal"]["loss"]) > 1e-3


def test_the_batch_size_changes_nothing(capfd, run, corpus):
    one, many = (figures(capfd, "eval", run, "--corpus", corpus, "--batch-size", n) for n in (1, 7))
    assert one["target_tokens"] == many["target_tokens"]
    assert one["prefix"] == pytest.approx(many["prefix"], rel=1e-5)
    assert 0 < figures(capfd, "eval", run)["target_tokens"] < one["target_tokens"] / 5


def test_a_corpus_of_another_tokenizer_is_refused(capfd, run, other_corpus):
    assert cli.main(["eval", str(run), "--corpus", str(other_corpus)]) == 2
    assert "differ from the tokenizer" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("ranks", "tp", "pp"), [(4, 2, 2), pytest.param(6, 1, 3, marks=pytest.mark.slow)]
)
def test_many_ranks_match_one_process(capfd, run, ranks, tp, pp):
    layout = [
        f"--tensor-model-parallel-size={tp}",
        f"--pipeline-model-parallel-size={pp}",
        "--json",
    ]

    def both(*argv):
        output = Job(sagpt, [*argv, *layout], ranks=ranks).wait().check().output
        return json.loads(output), figures(capfd, *argv)  # so no rank printed a warning

    many, one = both("eval", str(run), "--batch-size=2")
    assert many["target_tokens"] == one["target_tokens"]
    for name in ("prefix", "causal"):
        assert many[name] == pytest.approx(one[name], rel=1e-5)
    prompts = ["--prompt=the cat sees", "--prompt=a red dog follows the old river"]
    many, one = both("generate", str(run), *prompts, "--max-new-tokens=9", "--top-k=20", "--seed=3")
    assert many == one and any(sample["token_ids"] for sample in one["samples"])


@pytest.mark.slow
def test_the_real_harness_reads_the_context_as_the_prefix(run, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets
    import lm_eval.tasks

    import megatron_ext.inference.harness  # noqa: F401

    rows = [{"question": "the cat sees a", "choices": [" red dog", " stone"], "answer": 0}]
    common = {
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "question",
        "target_delimiter": "",
    }
    choice = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    generation = {"output_type": "generate_until", "generation_kwargs": {"until": [" the"]}}
    tasks = [
        common | choice | {"task": "choose"},
        common | generation | {"task": "write"},
        common | {"task": "read", "output_type": "loglikelihood_rolling", "doc_to_text": ""},
    ]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate("sagpt", f"path={run}", tasks, task_manager=manager)[
        "samples"
    ]

    model, tokenizer = load_model(run), load_tokenizer(run)
    context, whole = (
        tokenizer.encode(text) for text in ("the cat sees a", "the cat sees a red dog")
    )
    batch = model.objective.batch(torch.tensor([whole]), [[len(context)]])
    losses = model(
        batch.tokens,
        batch.position_ids,
        batch.spans,
        labels=batch.labels,
        loss_mask=batch.loss_mask,
    )
    assert samples["choose"][0]["filtered_resps"][0][0] == pytest.approx(
        -losses.sum().item(), rel=1e-5
    )
    assert " the" not in samples["write"][0]["filtered_resps"][0]
    assert samples["read"][0]["filtered_resps"][0] < 0
