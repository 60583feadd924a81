"""Building a model outside the trainer, in a plain process or under torchrun."""

from __future__ import annotations

import atexit
import dataclasses
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from megatron_ext.checkpoint.shards import model_shards
from megatron_ext.config.presets import find_preset
from megatron_ext.config.shape import SHAPE_FIELDS, Shape, shape_options
from megatron_ext.models.architecture import architectures, model_class
from megatron_ext.models.initialize import initialize
from megatron_ext.models.spec import refuse_context_parallelism, refuse_mask_breaking_options
from megatron_ext.patches import cpu_device, cpu_training
from megatron_ext.util.errors import UsageError, did_you_mean
from megatron_ext.util.streams import without_gloo_banners

CONFIG_FIELDS = frozenset(field.name for field in dataclasses.fields(TransformerConfig))
MODEL_OPTIONS = ("attention_kernel", "make_vocab_size_divisible_by", "parallel_output")
# GPTModel's names for what Megatron's flags, and so `Shape`, call otherwise.
SHAPE_ALIASES = {
    "max_sequence_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}

Device = torch.device | str | None


def build_model(preset: str, *, device: Device = None, **overrides: Any) -> Any:
    """Build a new model, which is called as `model(tokens, position_ids, spans)`.

    Overrides are fields of Megatron's `TransformerConfig` and `GPTModel`, plus `vocab_size`,
    `seq_length`, `attention_kernel`, `seed`, `architecture` and that architecture's own fields,
    such as `encoder_num_layers` and `decoder_num_layers`. The seed decides the weights, and is by
    default the last one given to `torch.manual_seed`.

    Logits are padded with `-inf` to a multiple of 128 x TP columns. For label smoothing or a KL
    term, call the model with `unpadded=True`.
    """
    seed = overrides.pop("seed", None)
    overrides = {SHAPE_ALIASES.get(name, name): value for name, value in overrides.items()}
    if "seq_length" in overrides:
        overrides.setdefault("max_position_embeddings", overrides.pop("seq_length"))
    if "share_embeddings_and_output_weights" in overrides:
        tied = overrides.pop("share_embeddings_and_output_weights")
        overrides["untie_embeddings_and_output_weights"] = not tied
    sizes = {name: overrides.pop(name) for name in known_shape_options() if name in overrides}
    shape = find_preset(preset).shape(**{k: v for k, v in sizes.items() if v is not None})
    model = empty_model(shape, device, **overrides)
    if model.device.type != "meta":
        seed = _common_seed(model) if seed is None else seed
        initialize(model_shards(model), model.config, seed)
    return model


def known_shape_options() -> tuple[str, ...]:
    """Name the options that decide a shape, with the own fields of every architecture."""
    architectures()  # loads them
    return shape_options()


def empty_model(shape: Shape, device: Device, **options: Any) -> Any:
    """Build this rank's part of a model, with all weights zero."""
    _refuse_unknown(options)
    refuse_mask_breaking_options(options)
    refuse_context_parallelism(options)
    model_options = {"attention_kernel": "auto", "parallel_output": False}
    model_options |= {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
    config = _transformer_config(shape, options)
    _start_megatron(config)
    device = default_device() if device is None else torch.device(device)
    config.use_cpu_initialization = device.type != "cuda"
    # The modules that torch itself provides draw weights, which must not move the user's stream.
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("meta" if device.type == "meta" else "cpu"),
    ):
        model = model_class(shape)(
            config,
            shape,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            **model_options,
        )
    model.to(device, config.params_dtype)
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def activation_fields(shape: Shape) -> dict[str, Any]:
    """Return the activation's fields of `TransformerConfig`, from the shape alone.

    Megatron's fused GELU is the tanh form and its unfused one is exact. Left to a fusion switch,
    the same weights would compute different functions on different machines.
    """
    activation: Any = F.gelu
    if shape.swiglu:
        activation = F.silu
    elif shape.squared_relu:
        activation = _squared_relu
    elif shape.relu:
        activation = F.relu
    elif shape.openai_gelu:
        activation = _tanh_gelu
    return {"activation_func": activation, "gated_linear_unit": shape.is_gated}


def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def _squared_relu(x: torch.Tensor) -> torch.Tensor:
    return F.relu(x).square()


def _transformer_config(shape: Shape, options: dict[str, Any]) -> TransformerConfig:
    if options.get("num_moe_experts") or options.get("virtual_pipeline_model_parallel_size"):
        raise UsageError(
            "num_moe_experts and virtual_pipeline_model_parallel_size need a model of your own: "
            "build it around layer_spec"
        )
    dtype = options.get("params_dtype", torch.float32)
    dtype = torch.bfloat16 if options.get("bf16") else torch.half if options.get("fp16") else dtype
    fields = {name: getattr(shape, name) for name in SHAPE_FIELDS if name in CONFIG_FIELDS}
    fields |= activation_fields(shape)
    fields |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "transformer_impl": "local"}
    fields["cuda_graph_modules"] = []  # Megatron warns that its own default is deprecated
    fields |= options
    fields |= {"params_dtype": dtype, "pipeline_dtype": dtype, "perform_initialization": False}
    fields |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.half}
    if parallel_state.model_parallel_is_initialized():
        fields.setdefault(
            "tensor_model_parallel_size", parallel_state.get_tensor_model_parallel_world_size()
        )
        fields.setdefault(
            "pipeline_model_parallel_size", parallel_state.get_pipeline_model_parallel_world_size()
        )
    return TransformerConfig(**fields)


def _refuse_unknown(options: dict[str, Any]) -> None:
    known = {*CONFIG_FIELDS, *MODEL_OPTIONS, *known_shape_options(), "seq_length", "seed"}
    for name in options.keys() - known:
        raise UsageError(f"unknown model option {name!r}{did_you_mean(name, known)}")


def _start_megatron(config: TransformerConfig) -> None:
    """Set up the process groups and random streams that Megatron's layers take for granted."""
    cpu_device.apply()
    wanted = (config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
    if wanted[0] > 1:  # Megatron's advice for tensor parallelism; CUDA reads it when it starts
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if not dist.is_initialized():
        with without_gloo_banners():
            _join_or_create_group()
    _check_layout(wanted)
    if wanted != (1, 1):
        cpu_training.apply()
    if not parallel_state.model_parallel_is_initialized():
        with without_gloo_banners():
            parallel_state.initialize_model_parallel(*wanted, order="tp-cp-ep-pp-dp")
    if not tensor_parallel.get_cuda_rng_tracker().is_initialized():
        seed = torch.initial_seed() % 2**31
        devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        with torch.random.fork_rng(devices=devices):
            tensor_parallel.model_parallel_cuda_manual_seed(seed)


def _check_layout(wanted: tuple[int, int]) -> None:
    tp, pp = wanted
    if dist.get_world_size() % (tp * pp):
        raise UsageError(f"TP {tp} x PP {pp} needs a multiple of that many processes: use torchrun")
    if parallel_state.model_parallel_is_initialized():
        running = (
            parallel_state.get_tensor_model_parallel_world_size(),
            parallel_state.get_pipeline_model_parallel_world_size(),
        )
        if running != wanted:
            raise UsageError(f"this process already runs with (TP, PP) = {running}, not {wanted}")


def _join_or_create_group() -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _common_seed(model: Any) -> int:
    """Return the first rank's seed, since ranks that hold parts of one model must draw from one."""
    seed = [torch.initial_seed()]
    if model.pg_collection.mp.size() > 1:
        dist.broadcast_object_list(seed, group=model.pg_collection.mp, group_src=0)
    return seed[0]
