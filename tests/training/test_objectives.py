"""Each objective in other layouts, under both engines, and across a resume."""

import functools
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from launching import assert_same_run, numbers, pretrain, records, refusal, start, steps, train

from megatron_ext.models import load_model, load_tokenizer

slow = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "fill_in_the_middle.py"
BRIEF = "--num-layers 2 --train-iters 4 --eval-interval 2 --lr-decay-iters 4"


def fill_in_the_middle(argv, end_weight=2.5):
    from megatron_ext.pretrain import main

    return main(argv, objective=runpy.run_path(str(EXAMPLE))["FillInTheMiddle"](end_weight))


def with_another_weight(argv):
    return fill_in_the_middle(argv, 1.0)


@pytest.fixture(scope="module")
def how(corpus, pairs):
    def options(objective, flags=""):
        is_flag = objective in ("span-corruption", "ul2")
        return {
            "flags": f"{BRIEF} {f'--objective {objective}' * is_flag} {flags}",
            "corpus": pairs if objective == "pairs" else corpus,
            "main": fill_in_the_middle if objective == "custom" else pretrain,
        }

    return options


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, how):
    @functools.cache
    def trained(objective):
        folder = tmp_path_factory.mktemp(objective)
        train(folder, **how(objective, "--sharding none --attention-kernel reference"))
        return folder

    return trained


def parts(folder):
    """The losses by denoiser or corpus."""
    return {(x["step"], k): v for x in records(folder) for k, v in x.items() if "/" in k}


def summary(folder):
    return json.loads((folder / "run.json").read_text())["starts"][-1]["summary"]


@pytest.mark.parametrize(
    ("objective", "first", "then"),
    [
        pytest.param("pairs", "TP 2 --sequence-parallel", "--engine deepspeed", marks=slow),
        pytest.param("span-corruption", "--engine deepspeed", "PP 2", marks=slow),
        pytest.param("ul2", "PP 2", "--engine deepspeed --sharding full", marks=slow),
        pytest.param("custom", "--engine deepspeed", "--sharding full --num-workers 1", marks=slow),
    ],
)
def test_two_layouts_and_a_resume_match_one_process(
    one_process, how, tmp_path, objective, first, then
):
    train(tmp_path, **how(objective, f"{first} --micro-batch-size 3 --exit-interval 2"), ranks=2)
    train(tmp_path, **how(objective, f"{then} --micro-batch-size 2"), ranks=2)
    assert_same_run(records(tmp_path), records(one_process(objective)))
    assert parts(tmp_path) == pytest.approx(parts(one_process(objective)), rel=1e-4)


@slow
@pytest.mark.parametrize("objective", ["pairs", "ul2", "custom"])
def test_an_encoder_decoder_learns_from_the_same_targets(one_process, how, tmp_path, objective):
    lines = train(tmp_path, **how(objective, "--architecture encoder-decoder"))
    targets = [line["target_tokens"] for line in steps(one_process(objective))]
    assert [line["target_tokens"] for line in lines] == targets
    assert lines[-1]["loss"] < lines[0]["loss"]


@slow
def test_a_resume_with_added_tokens_is_exact(one_process, how, tmp_path):
    flags = "--sharding none --attention-kernel reference --vocab-size 300"
    train(tmp_path, **how("ul2", f"{flags} --exit-interval 2"))
    train(tmp_path, **how("ul2", flags))
    assert numbers(tmp_path) == numbers(one_process("ul2"))


@slow
def test_a_stored_run_goes_on_with_the_same_spans_and_rows(tmp_path):
    """It had changed its corpora's weights before it stopped. Never regenerate it."""
    stored = Path(__file__).parents[1] / "fixtures" / "v3"
    expected = json.loads((stored / "expected.json").read_text())
    run = shutil.copytree(stored / "run", tmp_path / "run")
    train(run, expected["flags"].format(run=run), base="")
    assert_same_run(records(run), expected["metrics"])


def test_ul2_logs_each_denoiser_and_stores_its_tokens(one_process):
    run = one_process("ul2")
    for line in records(run):
        name = "loss" if "loss" in line else "valid_loss"
        losses = [value for key, value in line.items() if key.startswith(f"{name}/")]
        assert min(losses) < line[name] < max(losses)
    assert {key for _, key in parts(run)} >= {"loss/R", "loss/S", "loss/X", "valid_loss/X"}
    model, tokenizer = load_model(run), load_tokenizer(run)
    assert model.shape.vocab_size == tokenizer.vocab_size == 300 + len(model.objective.special_ids)
    assert model.objective.special_ids.items() < tokenizer.special_ids().items()


def weighted_step_in_plain_torch(argv):
    from megatron_ext.masks import Batch
    from megatron_ext.models import build_model
    from megatron_ext.training.step import ForwardStep

    seen, forward = [], ForwardStep.__call__

    def recording(self, batches, model):
        seen.append(next(batches))
        return forward(self, iter(seen[-1:]), model)

    ForwardStep.__call__ = recording
    assert fill_in_the_middle(argv) == 0
    batch = Batch(*map(torch.cat, zip(*seen, strict=True)))
    sizes = {"num_layers": 2, "hidden_size": 32, "seq_length": 32, "vocab_size": 303}
    model = build_model("tiny", **sizes, seed=1234)
    logits = model(batch.tokens, batch.position_ids, batch.spans).cpu()
    losses = torch.nn.functional.cross_entropy(logits.mT, batch.labels, reduction="none")
    loss = (losses * batch.loss_mask).sum() / batch.loss_mask.sum()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    print(json.dumps([loss.item(), norm.item(), batch.loss_mask.count_nonzero().item()]))


def test_a_users_weights_give_the_weighted_mean_and_its_gradient(tmp_path, corpus):
    flags = "--num-layers 2 --train-iters 1 --eval-iters 0 --micro-batch-size 2"
    job = start(tmp_path, flags, corpus=corpus, main=weighted_step_in_plain_torch)
    expected = json.loads(job.wait().check().output.splitlines()[-1])
    (line,) = steps(tmp_path)
    assert [line["loss"], line["grad_norm"], line["target_tokens"]] == pytest.approx(expected, 1e-5)

    name = "fill-in-the-middle (custom), end_weight 2.5"
    assert summary(tmp_path)["objective"] == str(load_model(tmp_path).objective) == name
    message = refusal(tmp_path, flags, corpus=corpus)
    assert "objective is fill-in-the-middle there and prefix here" in message
    message = refusal(tmp_path, flags, corpus=corpus, main=with_another_weight)
    assert "is end_weight 2.5 there and end_weight 1.0 here" in message


def test_an_epoch_of_pairs_scores_each_answer_that_fits_once(tmp_path, pairs):
    tokenizer = load_tokenizer(pairs)
    lines = map(json.loads, (pairs.parent / "pairs.jsonl").read_text().splitlines())
    sizes = [[len(tokenizer.encode(line[key])) for key in "qa"] for line in lines]
    answers = [answer + 1 for prompt, answer in sizes if prompt + answer <= 16]
    base = """--num-layers 1 --hidden-size 16 --num-attention-heads 1 --seq-length 16
        --global-batch-size 1 --split 100 --epochs 1 --eval-iters 0"""
    output = start(tmp_path, corpus=pairs, base=base).wait().check().output
    assert sum(line["target_tokens"] for line in steps(tmp_path)) == sum(answers)
    assert f"warning: {150 - len(answers)} of the 150 training pairs" in output
    assert f"{len(answers)} pairs in {len(steps(tmp_path))} rows" in output
    assert "pairs, the prompt read both ways" in output and ", 1 epochs" in output


@slow
@pytest.mark.parametrize(
    ("on_pairs", "flags", "message"),
    [
        (True, "--block-size 2", "--block-size does not apply to --objective pairs"),
        (True, "--seq-length 1", "fits a row of 1 positions: raise --seq-length"),
        (False, "--objective pairs", "is running text, and the pairs objective needs pairs"),
        (False, "--epochs 2", "choose one of --train-iters and --epochs"),
    ],
)
def test_what_does_not_fit_the_data_is_refused(tmp_path, corpus, pairs, on_pairs, flags, message):
    assert message in refusal(tmp_path, flags, corpus=pairs if on_pairs else corpus)


@slow
@pytest.mark.parametrize("flags", ["TP 2", "--engine deepspeed --sharding full"])
def test_tokens_added_to_a_trained_model_start_as_the_mean(tmp_path, corpus, flags):
    model = f"{BRIEF} --untie-embeddings-and-output-weights --eval-iters 0"
    train(tmp_path / "base", model, corpus=corpus)
    tuning = f"--pretrained-checkpoint {tmp_path}/base --objective ul2 --lr 0 {flags}"
    train(tmp_path / "tuned", f"{model} {tuning}", corpus=corpus, ranks=2)
    old, new = (dict(load_model(tmp_path / name).named_parameters()) for name in ("base", "tuned"))
    size = load_tokenizer(tmp_path / "tuned").vocab_size
    assert size > 303 and all(torch.equal(old[name][:300], new[name][:300]) for name in old)
    for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        mean = old[name][:300].mean(0).expand(size - 300, -1)
        torch.testing.assert_close(new[name][300:size], mean, atol=1e-7, rtol=0)
