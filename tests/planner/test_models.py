"""Whatever describes a model, the plan's flags make the trainer build that model."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_ext.config.flag_table import SHAPE_FLAGS
from megatron_ext.config.layout import Layout
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.shape import Shape
from megatron_ext.models import build_model
from megatron_ext.ops import cross_entropy, kernels
from megatron_ext.planner import activations, load_cluster, shape_flags
from megatron_ext.planner import kernels as planned
from megatron_ext.planner.hardware import find_gpu
from megatron_ext.planner.job import KEPT_LOGITS_ON_A_CPU, KEPT_LOGITS_SHARE, Job
from megatron_ext.training.flags.checks import find_mistakes
from megatron_ext.training.flags.parser import parse_flags
from megatron_ext.training.resolving import resolve
from megatron_ext.training.tuning import fast_paths
from megatron_ext.util.errors import UsageError

RUN = Path(__file__).parents[1] / "fixtures/v1/run"
H100 = "search --top 1 --nodes 2 --cluster h100-80gb-x8"
# As transformers 4 wrote them: what is left out takes the family's default.
LLAMA = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 8192, "rms_norm_eps": 1e-05, "rope_theta": 500000.0,
}  # fmt: skip
QWEN = LLAMA | {"model_type": "qwen2", "max_position_embeddings": 32768, "sliding_window": 4096}
SWITCHES = [
    options.get("dest", flag[2:].replace("-", "_"))
    for flag, options in SHAPE_FLAGS.items()
    if "action" in options
]
NUMBERS = ("rotary_percent", "rope_scaling_factor", "layernorm_epsilon")


def trainers_shape(words, ranks=1):
    flags, mistakes = parse_flags(words)
    assert not [*mistakes, *find_mistakes(flags), *resolve.mistakes_of_a_new_run(flags, ranks)]
    flags = flags.filled({"vocab_size": PRESETS[flags.preset].vocab_size}, {})
    return resolve._fill(flags, None, None, ranks)[1]


def assert_trainable(found):
    assert asdict(trainers_shape(found["flags"], found["gpus"])) == found["shape"]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.sampled_from(["tiny", "llama3-8b"]),
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(SWITCHES, st.booleans()),
            **dict.fromkeys(NUMBERS, st.sampled_from([1e-6, 0.5])),
            **dict.fromkeys(("hidden_size", "ffn_hidden_size", "vocab_size"), st.just(256)),
            **dict.fromkeys(("num_query_groups", "kv_channels", "num_layers"), st.just(2)),
            "rotary_seq_len_interpolation_factor": st.just(2.0),
            "max_position_embeddings": st.just(512),
            "position_embedding_type": st.sampled_from(["rope", "none", "learned_absolute"]),
            "normalization": st.sampled_from(["LayerNorm", "RMSNorm"]),
        },
    ),
)
def test_a_shapes_flags_give_it_back_unless_a_field_is_said_to_have_none(preset, fields):
    try:
        shape = PRESETS[preset].shape(**fields)
    except UsageError:
        assume(False)
    words = ["--preset", preset, "--seq-length", "64", *shape_flags.shape_flags(shape, preset, 64)]
    if shape_flags.flagless_fields(shape, preset, 64):
        assert preset == "llama3-8b"  # whose switches no flag turns off
    else:
        assert trainers_shape(words) == shape


def test_the_trainers_own_shape_flags(plan):
    words = """--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 14336
        --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --bf16
        --position-embedding-type rope --rotary-base 500000 --disable-bias-linear --seq-length 8192
        --untie-embeddings-and-output-weights --vocab-size 128256 --norm-epsilon 1e-5"""
    (found,) = plan(f"{H100} {words}")["plans"]
    assert Shape(**found["shape"]) == PRESETS["llama3-8b"].shape()
    assert_trainable(found)
    # Given a shape and no preset, the batch and the learning rate are those of the nearest one.
    assert found["preset"] == "gpt3-6.7b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_transformers_configuration_or_its_folder(plan, tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding)
    (tmp_path / "qwen.json").write_text(json.dumps(QWEN), encoding)
    (llama,), (qwen,) = (
        plan(H100, "--model", p)["plans"] for p in (tmp_path, tmp_path / "qwen.json")
    )
    assert Shape(**llama["shape"]) == PRESETS["llama3-8b"].shape()
    longer = replace(Shape(**llama["shape"]), max_position_embeddings=32768, add_qkv_bias=True)
    assert Shape(**qwen["shape"]) == longer and qwen["seq_length"] == 8192
    assert_trainable(llama)
    assert_trainable(qwen)


def test_flan_t5_has_its_own_head_and_settings_that_no_flag_gives(plan, tmp_path):
    config = {"model_type": "t5", "d_model": 512, "d_ff": 1024, "num_heads": 6, "num_layers": 8}
    config |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    answer = plan(H100, "--model", tmp_path)
    assert answer["plans"][0]["parameters"] == 76_961_152
    assert any(line.startswith("No flag sets geglu") for line in answer["assumptions"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "model_type None"),
        (json.dumps(LLAMA | {"model_type": "mixtral"}), "'mixtral', not one of"),
        (json.dumps(LLAMA | {"hidden_act": "relu"}), "hidden_act=relu"),
        (json.dumps(LLAMA | {"hidden_size": "wide"}), "cannot plan"),
    ],
)
def test_a_configuration_that_the_trainer_cannot_run_is_named(refusal, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    assert message in refusal(H100, "--model", tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "--preset llama3-8b --num-layers 6",
        "--preset gpt3-125m --architecture encoder-decoder --decoder-num-layers 4",
        "--preset llama3-8b --num-layers 6 --architecture encoder-decoder --qk-layernorm",
        "--preset gpt3-125m --architecture encoder-decoder --position-embedding-type relative",
    ],
)
def test_the_counts_of_the_model_and_of_its_stages_are_the_real_models(plan, words):
    (found,) = plan(f"{H100} {words}")["plans"]
    assert_trainable(found)
    model = build_model(found["preset"], device="meta", **found["shape"])
    shape, real = model.shape, sum(parameter.numel() for parameter in model.parameters())
    padding = shape.parameter_count(shape.padded_vocab_size()) - shape.parameter_count()
    assert found["parameters"] + padding == real
    tied = shape.padded_vocab_size() * shape.hidden_size
    tied *= not shape.untie_embeddings_and_output_weights  # the last stage has a copy
    for chunks in (1, 2):
        layout = Layout(3, 1, 3, pp=3, chunks=chunks)
        job = Job(shape, 1024, layout, "bf16", cluster=load_cluster("h100-80gb-x8"))
        assert sum(map(job.parameters, job.stages)) - tied == pytest.approx(real, rel=1e-4)
    assert (found["attention_kernel"] == "softmax") == shape.has_relative_bias


def test_a_run_folder_gives_its_shape_and_batch_and_a_flag_wins(plan):
    (found,) = plan("search --top 1 --model", RUN)["plans"]
    assert (found["parameters"], found["seq_length"], found["global_batch_size"]) == (4288, 16, 12)
    assert_trainable(found)
    (longer,) = plan("search --top 1 --num-layers 4 --seq-length 48 --model", RUN)["plans"]
    assert (longer["shape"]["num_layers"], longer["global_batch_size"]) == (4, 4)
    assert_trainable(longer)


@pytest.mark.parametrize("card", ["CPU", "V100", "H200"])
def test_the_planner_takes_the_kernels_and_fast_paths_that_the_trainer_does(card):
    gpu, device = find_gpu(card), torch.device("cpu" if card == "CPU" else "cuda")
    for name, dtype in {"fp32": torch.float32, "fp16": torch.float16}.items():
        for length in (511, 512, 4095, 4096):
            order = kernels._preferences(kernels.Workload(device, dtype, 64, queries=length))
            first = next(kernel for kernel in order if (card, kernel) != ("V100", "triton"))
            assert planned.choose_kernel("auto", gpu, name, length) == first
    capability = (7, 0) if card == "V100" else (9, 0)
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
        cluster = replace(load_cluster("h100-80gb-x8"), gpu=gpu)
        job = Job(Shape(2, 64, 1), 64, Layout(1, 1, 1), cluster=cluster)
        assert job.paths == set(fast_paths.offered_paths(device))


def test_the_planners_constants_are_the_kernels():
    assert {
        "cpu": activations.LOSS_CHUNK_ON_A_CPU,
        "cuda": activations.LOSS_CHUNK_ON_A_GPU,
    } == cross_entropy.CHUNK
    assert activations.LOSS_CHUNK_TOKENS == cross_entropy.CHUNK_TOKENS
    assert KEPT_LOGITS_SHARE == cross_entropy.KEPT_SHARE
    assert KEPT_LOGITS_ON_A_CPU == cross_entropy.KEPT_ON_A_CPU
