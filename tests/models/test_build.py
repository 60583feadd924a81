import copy
import subprocess
import sys

import pytest
import torch

from megatron_ext.models import build_model, layer_spec
from megatron_ext.models.spec import MASK_BREAKING_OPTIONS
from megatron_ext.util.errors import UsageError

PLAIN_PROCESS = """
import torch

def snapshot():
    owners = torch, torch.cuda, torch.Tensor, torch.nn.Module, torch.nn.functional
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}

def assert_unchanged():
    now = snapshot()
    changed = [key for key, value in before.items() if now[key] is not value]
    assert not changed, changed
    assert torch.cuda.is_available() == has_gpu
    assert torch.equal(torch.get_rng_state(), random_state)

torch.compile(lambda: None)  # torch wraps a few of its own functions on the first such call
has_gpu = torch.cuda.is_available()
if has_gpu:
    torch.cuda.init()
    torch.cuda.device_count()  # which torch caches once CUDA has started
before, random_state = snapshot(), torch.get_rng_state()

import megatron_ext.inference, megatron_ext.ops, megatron_ext.patches
from megatron_ext.masks import build_batch
from megatron_ext.models import build_model
assert_unchanged()
assert not torch.distributed.is_initialized()

model = build_model("tiny", num_layers=2, vocab_size=512, seq_length=16)
batch = build_batch(torch.arange(17)[None], [5])
model(batch.tokens, batch.position_ids, batch.spans, labels=batch.labels).sum().backward()
assert_unchanged()
if not has_gpu:
    try:
        torch.zeros(1, device="cuda")
    except (AssertionError, RuntimeError):
        pass
    else:
        raise SystemExit("torch pretends to have a GPU")
"""


def test_a_plain_process_stays_silent_and_keeps_its_torch():
    process = subprocess.run([sys.executable, "-c", PLAIN_PROCESS], capture_output=True, text=True)
    assert (process.returncode, process.stdout + process.stderr) == (0, "")


def test_the_package_itself_loads_neither_torch_nor_megatron():
    code = (
        "import sys, megatron_ext.config.presets; print(sys.modules.keys() & {'torch', 'megatron'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture(scope="module")
def config():
    return build_model("tiny", device="meta").config


@pytest.mark.parametrize("option", MASK_BREAKING_OPTIONS)
def test_an_option_that_breaks_the_mask_is_refused_by_name(option, config):
    allowed, _ = MASK_BREAKING_OPTIONS[option]
    assert getattr(config, option) == allowed  # a real field, whose default works
    value = True if allowed is False else 2
    with pytest.raises(UsageError, match=f"^{option}=.*cannot be used"):
        build_model("tiny", **{option: value})
    changed = copy.copy(config)
    setattr(changed, option, value)
    with pytest.raises(UsageError, match=f"^{option}=.*cannot be used"):
        layer_spec(changed)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_layer": 2}, "did you mean num_layers"),
        ({"attention_kernel": "flash"}, "unknown attention kernel"),
        ({"num_moe_experts": 2}, "layer_spec"),
        ({"tensor_model_parallel_size": 2}, "use torchrun"),
    ],
)
def test_a_bad_override_is_named(overrides, message):
    with pytest.raises(UsageError, match=message):
        build_model("tiny", **overrides)


def test_the_seed_decides_the_weights():
    def weights(**options):
        model = build_model("tiny", num_layers=1, vocab_size=64, **options)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    torch.manual_seed(3)
    assert torch.equal(weights(), weights(seed=3))
    assert not torch.equal(weights(seed=3), weights(seed=4))


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [({}, torch.float32), ({"bf16": True}, torch.bfloat16), ({"fp16": True}, torch.float16)],
)
def test_weights_are_fp32_unless_asked(overrides, dtype):
    model = build_model("tiny", num_layers=1, **overrides)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
