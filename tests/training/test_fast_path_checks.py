"""Each start-up check passes a sound fast path and fails a wrong one, in both 16-bit dtypes.

Compiling takes seconds for each size, so most cases put a GPU's arithmetic in its place: a fused
function computes in fp32 and rounds once, and a plain one rounds after each operator.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.bench.memory import peak_bytes
from megatron_ext.config.fast_paths import EAGER_PATHS
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.run import Run
from megatron_ext.ops import cross_entropy, fusions, linear
from megatron_ext.planner.budget import MOST_TOKENS
from megatron_ext.training.tuning import fast_paths
from megatron_ext.training.tuning.layer_inputs import DTYPES, LayerInputs

pytestmark = pytest.mark.slow
aten, in_fp32 = torch.ops.aten, fast_paths._in_fp32
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSS = (cross_entropy._statistics, cross_entropy._gradient)


def fault(path, preset, dtype, length=16, device="cpu", sums=torch.float32):
    """Run one check at a preset's widths, with a short vocabulary that ends in one padded row."""
    shape = PRESETS[preset].shape(vocab_size=255)
    name = {value: name for name, value in DTYPES.items()}[dtype]
    run = Run(shape, length, Layout(1, 2, 2), name, fp32_gradients=sums == torch.float32)
    sizes = LayerInputs(run, torch.device(device))
    return fast_paths._compare(fast_paths._CASES[path], sizes, 0)


class MatmulsInFp32(TorchDispatchMode):
    """Sum in fp32 as tensor cores do. A CPU's own 16-bit matmuls would take minutes."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in (aten.mm.default, aten.addmm_.default):
            return operator(*args, **kwargs or {})
        result = operator(*(x.float() for x in args), **kwargs or {})
        return result.to(args[0].dtype) if operator is aten.mm.default else args[0].copy_(result)


@pytest.fixture
def planted(monkeypatch):
    """Emulate a GPU. The result maps a function to a wrong one that it is to be compiled into."""
    wrong, norm = {}, fusions.norm

    def compiled(function):
        chosen = wrong.get(function.__name__, function)
        return chosen if function in LOSS else partial(in_fp32, chosen)

    def eager_norm(*arguments):
        return in_fp32(norm, *arguments)[0]

    eager_norm.__name__ = "norm"
    monkeypatch.setattr(fusions, "_compile", compiled)
    monkeypatch.setattr(fusions, "norm", eager_norm)
    monkeypatch.setattr(fast_paths, "_in_fp32", lambda function, *arguments: function(*arguments))
    with MatmulsInFp32():
        yield wrong


@both_dtypes
@pytest.mark.parametrize("preset", PRESETS)
def test_sound_paths_pass_at_every_presets_widths(planted, preset, dtype):
    for path in EAGER_PATHS:
        assert fault(path, preset, dtype) is None, path
    assert fault("weight-gradients", preset, dtype, sums=dtype) is None


@both_dtypes
@pytest.mark.parametrize("path", ["norm", "loss", "weight-gradients"])
def test_sums_over_the_largest_micro_batch_pass(planted, path, dtype):
    assert fault(path, "tiny", dtype, MOST_TOKENS // 2, sums=dtype) is None


@pytest.mark.parametrize(
    ("path", "preset", "dtype", "length"),
    [
        # With this many rows, a CPU's own 16-bit LayerNorm is further off than the bound.
        ("norm", "gpt3-1.3b", torch.bfloat16, 1024),
        ("activation", "gpt3-1.3b", torch.bfloat16, 16),
        ("loss", "gpt3-1.3b", torch.float16, 16),
        ("rotary", "llama3-8b", torch.float16, 16),
    ],
    ids=str,
)
def test_what_inductor_compiles_passes(path, preset, dtype, length):
    if DEVICE == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        dtype = torch.float16
    torch.compiler.reset()  # a function compiles for only so many sizes in one process
    before = random_states()
    assert fault(path, preset, dtype, length, DEVICE) is None
    assert random_states() == before


def random_states():
    return [x.tolist() for x in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


@pytest.mark.parametrize("path", EAGER_PATHS)
def test_a_check_leaves_the_random_state_and_takes_little_memory(monkeypatch, path):
    """The functions run uncompiled, since the tracker cannot see into compiled ones."""
    monkeypatch.setattr(fusions, "_compile", lambda function: function)
    length, before = 512, random_states()
    peak = peak_bytes(partial(fault, path, "tiny", torch.float32, length), torch.device("cpu"))
    widest_activation = 2 * length * PRESETS["tiny"].shape().ffn_hidden_size * 4
    assert 0 < peak <= 8 * widest_activation
    assert random_states() == before


def norm_without_its_mean(x, gain, shift, eps):
    return F.rms_norm(x, gain.shape, gain, eps) + shift


def norm_whose_backward_forgets(statistic, x, gain, shift, eps):
    def mean(values, name):
        result = values.mean(-1, keepdim=True)
        return result.detach() if name == statistic else result

    x = x if shift is None else x - mean(x, "mean")
    return x * (mean(x * x, "variance") + eps).rsqrt() * gain + (0 if shift is None else shift)


def add_whose_bias_misses_the_last_row(residual, branch, bias):
    biases = bias.expand_as(branch)
    return residual + branch + torch.cat([biases[:-1], biases[-1:].detach()])


def gelu_with_half_a_derivative(x, activation, gated):
    return x * torch.special.ndtr(x).detach()


def swiglu_with_swapped_halves(x, activation, gated):
    return fusions.activate(x.roll(x.shape[-1] // 2, -1), activation, gated)


def rotation_in_the_other_layout(q, k, cos, sin, interleaved):
    return fusions.rotate(q, k, cos, sin, not interleaved)


def statistics_with_the_padding(logits, labels, entries):
    return cross_entropy._statistics(logits, labels, entries + 1)


def gradient_without_the_softmax(logits, labels, entries, largest, total, upstream):
    return cross_entropy._gradient(logits, labels, entries, largest, total * torch.inf, upstream)


@both_dtypes
@pytest.mark.parametrize(
    ("path", "preset", "function", "wrong"),
    [
        ("norm", "gpt3-175b", "norm", norm_without_its_mean),
        ("norm", "gpt3-175b", "norm", partial(norm_whose_backward_forgets, "mean")),
        ("norm", "gpt3-175b", "norm", partial(norm_whose_backward_forgets, "variance")),
        ("norm", "llama3-70b", "norm", partial(norm_whose_backward_forgets, "variance")),
        ("norm", "gpt3-175b", "add", add_whose_bias_misses_the_last_row),
        ("activation", "gpt3-175b", "activate", gelu_with_half_a_derivative),
        ("activation", "llama3-70b", "activate", swiglu_with_swapped_halves),
        ("rotary", "llama3-70b", "rotate", rotation_in_the_other_layout),
        ("loss", "gpt3-175b", "_statistics", statistics_with_the_padding),
        ("loss", "gpt3-175b", "_gradient", gradient_without_the_softmax),
    ],
)
def test_a_wrong_fusion_fails(planted, path, preset, function, wrong, dtype):
    planted[function] = wrong
    assert "is off by" in (fault(path, preset, dtype) or "")


@both_dtypes
@pytest.mark.parametrize(("preset", "length"), [("gpt3-175b", 16), ("tiny", MOST_TOKENS // 2)])
def test_a_weight_gradient_that_overwrites_the_sum_fails(
    planted, monkeypatch, preset, length, dtype
):
    monkeypatch.setattr(linear, "matmul_into", lambda total, a, b, accumulate: total.copy_(a @ b))
    assert "is off by" in (fault("weight-gradients", preset, dtype, length) or "")


@both_dtypes
def test_an_optimizer_that_forgets_the_weight_decay_fails(monkeypatch, dtype):
    fused_adamw = torch._fused_adamw_

    def without_decay(*tensors, **settings):
        fused_adamw(*tensors, **settings | {"weight_decay": 0.0})

    monkeypatch.setattr(torch, "_fused_adamw_", without_decay)
    assert "is off by" in (fault("optimizer", "tiny", dtype) or "")
