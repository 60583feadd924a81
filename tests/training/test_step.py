"""The loss and gradient of a step, against plain torch, and their scaling in fp16."""

import json
import math

import pytest
import torch
from launching import PACKED, pretrain, start, steps, train, weights

from megatron_ext.models import load_model

FP16_MAX = 65504
HUGE_STEP = """--mock-data --vocab-size 16 --num-layers 1 --hidden-size 8 --num-attention-heads 1
    --seq-length 64 --global-batch-size 32768 --micro-batch-size 256 --train-iters 1
    --eval-iters 0 --prefix-length none"""


def first_step_in_plain_torch(argv):
    """Train one step, then repeat it on the same batches as one mean over a dense mask."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    from megatron_ext.masks import Batch, visible_keys
    from megatron_ext.models import build_model
    from megatron_ext.training.step import ForwardStep

    seen, forward = [], ForwardStep.__call__

    def recording(self, batches, model):
        seen.append(next(batches))
        return forward(self, iter(seen[-1:]), model)

    ForwardStep.__call__ = recording
    assert pretrain(argv) == 0
    batch = Batch(*map(torch.cat, zip(*seen, strict=True)))
    sizes = {"num_layers": 6, "hidden_size": 32, "seq_length": 32, "vocab_size": 384}
    ours = build_model("tiny", **sizes, seed=1234, masked_softmax_fusion=False)
    stock = GPTModel(
        ours.config, get_gpt_layer_local_spec(), 384, 32, share_embeddings_and_output_weights=True
    )
    stock.to(ours.device).load_state_dict(ours.state_dict())
    batch = Batch(*(field.to(ours.device) for field in batch))
    hidden = ~visible_keys(batch.spans, 32)[:, None]
    if "none" in argv:
        hidden = torch.ones(32, 32, device=ours.device).triu(1).bool()[None, None]
        assert batch.loss_mask.all()
    losses = stock(batch.tokens, batch.position_ids, hidden, labels=batch.labels)
    loss = (losses * batch.loss_mask).sum() / batch.loss_mask.sum()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in stock.parameters()])
    print(json.dumps([loss.item(), norm.item(), batch.loss_mask.sum().item()]))


@pytest.mark.parametrize("objective", ["--prefix-length none", PACKED])
def test_a_step_equals_stock_megatrons_mean_over_all_targets(tmp_path, corpus, objective):
    flags = f"{objective} --train-iters 1 --eval-iters 0 --micro-batch-size 2 --vocab-size 384"
    job = start(tmp_path, flags, corpus=corpus, main=first_step_in_plain_torch)
    expected = json.loads(job.wait().check().output.splitlines()[-1])
    (line,) = steps(tmp_path)
    actual = [line["loss"], line["grad_norm"], line["target_tokens"]]
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "flags", ["", pytest.param("--fp16 --sharding full", marks=pytest.mark.slow)]
)
def test_steps_with_nothing_to_score_leave_the_weights_finite(tmp_path, corpus, flags):
    """No document of the corpus is longer than a block."""
    flags += " --reset-attention-mask --block-size 64 --seq-length 128 --train-iters 2"
    lines = train(tmp_path, flags, corpus=corpus)
    assert [(x["target_tokens"], x["loss"], x["grad_norm"]) for x in lines] == [(0, 0, 0)] * 2
    assert all(p.isfinite().all() for p in load_model(tmp_path).parameters())


def overflow_on_the_last_rank(argv):
    """In the second step, one rank's gradient of one parameter overflows."""
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    class Overflow(Callback):
        def on_train_start(self, context):
            finalize = context.model[0].config.finalize_model_grads_func
            is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1

            def overflowing(chunks, *args, **kwargs):
                finalize(chunks, *args, **kwargs)
                if is_last and context.train_state.iteration == 1:
                    chunks[0].scale_gradients(torch.tensor(math.inf))

            context.model[0].config.finalize_model_grads_func = overflowing

    return main(argv, callbacks=[Overflow()])


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--sharding full"),
        pytest.param(4, "TP 2 --sharding optimizer", marks=pytest.mark.slow),
        pytest.param(4, "PP 2 --sharding full", marks=pytest.mark.slow),
    ],
)
def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path, corpus, ranks, flags):
    flags += " --fp16 --hysteresis 1 --train-iters 3 --save-interval 1"
    lines = train(tmp_path, flags, corpus=corpus, ranks=ranks, main=overflow_on_the_last_rank)
    assert [line["grad_norm"] is None for line in lines] == [False, True, False]
    assert [line["loss_scale"] for line in lines] == [2**15, 2**15, 2**14]
    first, second, third = map(weights, sorted(tmp_path.glob("checkpoints/iter_*")))
    assert torch.equal(first, second) and not torch.equal(second, third)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The step of two million targets in fp32."""
    folder = tmp_path_factory.mktemp("fp32")
    (line,) = train(folder, "--sharding optimizer", base=HUGE_STEP, ranks=2)
    return line


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["optimizer --no-accumulate-allreduce-grads-in-fp32", "full"])
def test_fp16_holds_a_step_of_two_million_targets(wide, tmp_path, sharding):
    flags = f"--fp16 --initial-loss-scale 32768 --sharding {sharding}"  # which repeats no step
    (half,) = train(tmp_path, flags, base=HUGE_STEP, ranks=2)
    assert half["target_tokens"] == 2**21
    assert wide["grad_norm"] * 2**21 > 10 * FP16_MAX  # a summed loss would not have fitted
    assert half["grad_norm"] == pytest.approx(wide["grad_norm"], rel=0.02)


def test_divergence_stops_the_run_before_it_saves(tmp_path, corpus):
    result = start(tmp_path, "--lr 1e30 --save-interval 1", corpus=corpus).wait()
    assert result.statuses == [2] and "training diverged at step" in result.output
    latest = max(tmp_path.glob("checkpoints/iter_*"))
    assert all(p.isfinite().all() for p in load_model(latest).parameters())
