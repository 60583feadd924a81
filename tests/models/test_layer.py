"""The short layer against Megatron's own, and what it spares the host and the memory."""

import pytest
import torch

from megatron_ext.bench.memory import peak_bytes
from megatron_ext.masks import build_batch
from megatron_ext.models import build_model, layer
from megatron_ext.ops import plan
from megatron_ext.ops.attention_op import split_heads
from megatron_ext.ops.dispatch import attention

SMALL = {"num_layers": 2, "hidden_size": 64, "vocab_size": 100, "init_method_std": 0.1, "seed": 0}
TOKENS = torch.randint(100, (3, 17), generator=torch.Generator().manual_seed(0))
BATCH = build_batch(TOKENS, [3, 9, 12])
LLAMA = {"swiglu": True, "normalization": "RMSNorm", "position_embedding_type": "rope"}


def gradients(model):
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    model_parallel_cuda_manual_seed(0)
    losses = model(*BATCH[:2], BATCH.spans, labels=BATCH.labels, loss_mask=BATCH.loss_mask)
    model.zero_grad()
    losses.mean().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_dropout": 0.2, "attention_dropout": 0.2, "openai_gelu": True},
        LLAMA | {"num_query_groups": 2, "qk_layernorm": True, "add_bias_linear": False},
        LLAMA | {"rotary_interleaved": True, "rotary_percent": 0.5, "attention_kernel": "tiled"},
        {"squared_relu": True, "recompute_granularity": "selective"},
    ],
    ids="-".join,
)
def test_it_computes_what_megatrons_layer_does(options, monkeypatch):
    short = build_model("tiny", **SMALL | options)
    monkeypatch.setattr(layer, "is_common", lambda config: False)
    stock = build_model("tiny", **SMALL | options)
    kinds = [type(model.decoder.layers[0]).__name__ for model in (short, stock)]
    assert kinds == ["ShortLayer", "TransformerLayer"]
    torch.testing.assert_close(gradients(short), gradients(stock))


def test_an_option_that_it_does_not_know_gets_megatrons_layer():
    model = build_model("tiny", **SMALL, attention_output_gate=True)
    assert not isinstance(model.decoder.layers[0], layer.ShortLayer)


def test_a_wrapped_linear_layer_and_autocast_work():
    model = build_model("tiny", **SMALL)
    expected, mlp = gradients(model), model.decoder.layers[0].mlp
    mlp.linear_fc1 = torch.nn.Sequential(mlp.linear_fc1)
    torch.testing.assert_close(gradients(model), expected)
    with torch.autocast(model.device.type, torch.bfloat16):
        losses = model(*BATCH[:2], BATCH.spans, labels=BATCH.labels, loss_mask=BATCH.loss_mask)
    narrow = torch.autograd.grad(losses.mean(), list(model.parameters()))
    torch.testing.assert_close(narrow, expected, rtol=0, atol=0.01)


def test_the_activation_is_not_kept():
    mlp = build_model("tiny", **SMALL, ffn_hidden_size=4096, device="cpu").decoder.layers[0].mlp
    x, kept = torch.ones(64, 1, 64, requires_grad=True), []
    held = peak_bytes(lambda: kept.extend(mlp(x) for _ in range(8)), torch.device("cpu"))
    assert 8 < held / (64 * 4096 * 4) < 10


@pytest.mark.parametrize("name", ["softmax", "tiled", "triton", "reference"])
@pytest.mark.parametrize("options", [{}, LLAMA | {"num_query_groups": 1}], ids=["gpt", "llama"])
def test_a_layer_is_one_graph(name, options, with_triton):
    model = build_model("tiny", **SMALL | options, attention_kernel=name, num_attention_heads=2)
    one, rotary = model.decoder.layers[0], torch.rand(16, 1, 1, 32).to(model.device)
    x = torch.randn(16, 1, 64, device=model.device, requires_grad=True)

    def results(forward, spans):
        out, _ = forward(x, spans, rotary_pos_emb=rotary if options else None)
        return out, torch.autograd.grad(out.square().sum(), [x, *one.parameters()])

    torch.compiler.reset()
    compiled = torch.compile(one.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, BATCH.spans[:1]), results(one, BATCH.spans[:1]))


def test_spans_are_planned_once_a_micro_batch_and_then_forgotten(monkeypatch):
    recompute = {"recompute_method": "uniform", "recompute_num_layers": 1}
    model = build_model(
        "tiny", **SMALL, attention_kernel="tiled", recompute_granularity="full", **recompute
    )
    checks, before = [], len(plan._plans_of_frozen)
    monkeypatch.setattr(plan, "check_spans", lambda *arguments: checks.append(1))
    monkeypatch.setattr(plan, "_plan_of_content", None)
    model(*BATCH[:2], BATCH.spans, labels=BATCH.labels).sum().backward()
    assert len(checks) == 1 and len(plan._plans_of_frozen) <= before


def test_the_gradients_of_q_k_and_v_are_not_copied_together(monkeypatch):
    qkv = torch.randn(16, 3, 2, 3, 16, requires_grad=True)

    def gradient(split):
        q, k, v = (x.permute(1, 2, 0, 3) for x in split(qkv))
        return torch.autograd.grad(attention(q, k, v, BATCH.spans, kernel="tiled").sum(), qkv)

    expected = gradient(lambda x: x.unbind(3))
    monkeypatch.setattr(torch, "stack", None)
    torch.testing.assert_close(gradient(split_heads), expected)
