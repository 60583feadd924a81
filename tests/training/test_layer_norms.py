"""Each layer's norms are those of a plain process in every layout, and change nothing."""

import json
import math
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from launching import numbers, pretrain, refusal, start, steps, train, weights
from planting import with_bad_batches

from megatron_ext.masks import Batch
from megatron_ext.models import load_model
from megatron_ext.models.streams import divide, scored_documents
from megatron_ext.util import layer_log
from megatron_ext.util.metrics import read_metrics

slow = pytest.mark.slow
# The second step is compared. Its gradient is clipped, and its weights are the first checkpoint's.
TWO_STEPS = """--num-layers 4 --train-iters 2 --save-interval 1 --eval-iters 0 --clip-grad 0.1
    --log-layers-interval 1"""
MODELS = {
    "gpt": "",
    "t5": """--architecture encoder-decoder --swiglu --untie-embeddings-and-output-weights
        --position-embedding-type relative""",
}
RECOMPUTED = "--recompute-granularity full --micro-batch-size 2"


def logged(run_dir, name=layer_log.FILE):
    return read_metrics(run_dir / name)


def keeping_the_last_batch(argv):
    from megatron_ext.training.step import ForwardStep

    forward, path = ForwardStep.__call__, Path(argv[argv.index("--run-dir") + 1], "batch.pt")

    def keep(self, batches, model):
        batch = next(batches)
        torch.save(list(batch), path)
        return forward(self, iter([batch]), model)

    ForwardStep.__call__ = keep
    return pretrain(argv)


def plain_norms(model, batch):
    """Compute the norms from whole tensors, by their parameters' names."""
    model.requires_grad_().cpu()
    lengths, rms = {}, {}
    if hasattr(model, "encoder"):
        parts = divide(scored_documents(batch.spans, batch.loss_mask))
        lengths = {"encoder": int(parts.in_encoder.sum()), "decoder": int(parts.in_decoder.sum())}
    for stack in lengths or ["decoder"]:
        for number, layer in enumerate(getattr(model, stack).layers):

            def note(_layer, _inputs, output, stack=stack, number=number):
                hidden = output[0].detach()[: lengths.get(stack)]
                rms[f"{stack}.{number}"] = float(hidden.square().mean().sqrt())

            layer.register_forward_hook(note)
    scored = {"labels": batch.labels, "loss_mask": batch.loss_mask}
    losses = model(batch.tokens, batch.position_ids, batch.spans, **scored)
    ((losses * batch.loss_mask).sum() / batch.loss_mask.sum()).backward()
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        words = [word for word in name.split(".") if word != "layers"]
        groups[".".join(words[: 2 if words[0] in ("encoder", "decoder") else 1])].append(parameter)

    def norms(of):
        return {name: math.hypot(*(of(p).norm() for p in each)) for name, each in groups.items()}

    found = norms(lambda p: p.grad), norms(torch.detach), rms
    return dict(zip(layer_log.NORMS, found, strict=True))


@pytest.fixture(scope="module")
def plain(tmp_path_factory, corpus):
    known = {}

    def of(model):
        if model not in known:
            run = tmp_path_factory.mktemp(model)
            flags = f"{TWO_STEPS} {MODELS[model]} --micro-batch-size 12"
            train(run, flags, corpus=corpus, main=keeping_the_last_batch)
            loaded = load_model(run / "checkpoints/iter_0000001", device="cpu")
            known[model] = plain_norms(loaded, Batch(*torch.load(run / "batch.pt")))
            assert_same_norms(run, known[model], 1e-4)
        return known[model]

    return of


def assert_same_norms(run, expected, tolerance):
    line, step = logged(run)[-1], steps(run)[-1]
    assert line["step"] == 2 and step["grad_norm"] > 0.2
    assert math.hypot(*line["grad_norm"].values()) == pytest.approx(
        step["grad_norm"], rel=tolerance / 10
    )
    for name in layer_log.NORMS:
        assert line[name] == pytest.approx(expected[name], rel=tolerance), name


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ("gpt", 4, f"TP 2 PP 2 CHUNKS 2 --sequence-parallel {RECOMPUTED}"),
        ("t5", 2, f"TP 2 --sequence-parallel {RECOMPUTED}"),
        pytest.param("gpt", 4, "CP 2 --sharding optimizer", marks=slow),
        pytest.param("gpt", 4, "TP 2 --sharding full", marks=slow),
        pytest.param("gpt", 2, "--sharding none --fp16 --initial-loss-scale 1024", marks=slow),
        pytest.param("t5", 2, "PP 2 CHUNKS 2 --micro-batch-size 3", marks=slow),
        pytest.param("gpt", 2, "--engine deepspeed --sharding full", marks=slow),
        pytest.param("gpt", 2, "--engine deepspeed --sharding optimizer --fp16", marks=slow),
        pytest.param("gpt", 2, "--engine deepspeed --sharding none --bf16", marks=slow),
        pytest.param("t5", 2, "--engine deepspeed --sharding none", marks=slow),
    ],
)
def test_every_layout_logs_what_a_plain_process_computes(
    tmp_path, corpus, plain, model, ranks, layout
):
    train(tmp_path, f"{TWO_STEPS} {MODELS[model]} {layout}", corpus=corpus, ranks=ranks)
    tolerance = 5e-2 if "--bf16" in layout else 1e-2 if "--fp16" in layout else 1e-4
    assert_same_norms(tmp_path, plain(model), tolerance)


def counting_hooks(argv):
    from megatron_ext.training.step import ForwardStep

    forward = ForwardStep.__call__

    def count(self, batches, model):
        hooked = any(each._forward_hooks_with_kwargs for each in model.modules())
        os.write(1, b"\nlayers hooked: %d\n" % hooked)
        return forward(self, batches, model)

    ForwardStep.__call__ = count
    return pretrain(argv)


def test_logging_changes_no_bit_and_leaves_other_steps_alone(tmp_path, corpus):
    """The first step is repeated until its loss scale fits, and step 4 is skipped."""
    flags = """--num-layers 2 --train-iters 6 --eval-iters 0 --micro-batch-size 12 --fp16
        --hidden-dropout 0.1 --optimizer adafactor --iterations-to-skip 4 --log-layers-interval"""
    on, off = tmp_path / "on", tmp_path / "off"
    train(on, f"{flags} 2", corpus=corpus, main=counting_hooks)
    train(off, f"{flags} 0", corpus=corpus)
    assert numbers(on) == numbers(off) and torch.equal(weights(on), weights(off))
    assert not (off / layer_log.FILE).exists()
    norms = {line["step"]: math.hypot(*line["grad_norm"].values()) for line in logged(on)}
    totals = {line["step"]: line["grad_norm"] for line in steps(on)}
    assert norms == pytest.approx({step: totals[step] for step in (1, 2, 6)}, rel=1e-5)
    log = (on / "train.log").read_text()
    assert "repeated" in log and log.count("layers hooked: 0") == 2  # steps 3 and 5


@slow
def test_a_step_that_overflows_has_no_gradient_norms(tmp_path, corpus):
    flags = "--num-layers 2 --train-iters 2 --fp16 --initial-loss-scale 4294967296"
    start(tmp_path, flags, corpus=corpus).wait()
    line = logged(tmp_path)[0]
    assert line["grad_norm"] == {} and all(line["activation_rms"].values())


def test_a_rollback_and_a_resume_keep_what_they_abandon(tmp_path, corpus):
    flags = """--num-layers 2 --train-iters 60 --lr 1e-2 --lr-warmup-iters 2 --eval-iters 0
        --save-interval 5 --spike-patience 4 --on-divergence rollback"""
    train(tmp_path, f"{flags} noise:38:41", corpus=corpus, main=with_bad_batches)
    early = [1, 10, 15, 20]  # the high rate causes a spike at step 14, which recovers
    assert [line["step"] for line in logged(tmp_path)] == [*early, 30, 50, 60]
    for name in (layer_log.FILE, layer_log.ABANDONED_FILE):
        with (tmp_path / name).open("a") as file:
            file.write('{"step": 61, "grad_n')
    train(tmp_path, f"{flags} --ckpt-step 55 --log-layers-interval 0", corpus=corpus)
    assert [line["step"] for line in logged(tmp_path)] == [*early, 30, 50]
    abandoned = [(x["to_step"], x["step"]) for x in logged(tmp_path, layer_log.ABANDONED_FILE)]
    assert abandoned == [(25, 30), (25, 39), (25, 40), (25, 41), (55, 60)]


@slow
def test_a_damaged_file_is_set_aside_and_a_negative_interval_refused(tmp_path, corpus):
    (tmp_path / layer_log.FILE).write_text("words\n")
    output = start(tmp_path, "--train-iters 1", corpus=corpus).wait().check().output
    assert "and a new one begins" in output and len(logged(tmp_path)) == 1
    message = refusal(tmp_path, "--log-layers-interval -1", corpus=corpus)
    assert "--log-layers-interval" in message and "at least 0" in message


def test_values_that_are_not_finite_are_null(tmp_path):
    norms = {"decoder.10": math.nan, "decoder.9": math.inf, "embedding": 1.0}
    layer_log.append_norms(tmp_path, 3, dict.fromkeys(layer_log.NORMS, norms))
    stored = json.loads((tmp_path / layer_log.FILE).read_text())["grad_norm"]
    assert list(stored.items()) == [("embedding", 1), ("decoder.9", None), ("decoder.10", None)]
