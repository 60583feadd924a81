"""Handing our model to DeepSpeed."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import _get_param_groups
from megatron.training import training

from megatron_ext.patches import deepspeed_cpu, deepspeed_stage_0
from megatron_ext.patches.fsdp_meta_device import materialize_with_marks
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

# Megatron's module has further groups under names to which DeepSpeed gives other meanings.
GROUPS = SimpleNamespace(
    get_data_parallel_group=parallel_state.get_data_parallel_group,
    get_data_parallel_rank=parallel_state.get_data_parallel_rank,
    get_data_parallel_world_size=parallel_state.get_data_parallel_world_size,
    get_model_parallel_group=parallel_state.get_tensor_model_parallel_group,
    get_model_parallel_rank=parallel_state.get_tensor_model_parallel_rank,
    get_model_parallel_world_size=parallel_state.get_tensor_model_parallel_world_size,
)


@functools.cache
def import_deepspeed() -> Any:
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed = require("deepspeed", "deepspeed")
    deepspeed_cpu.apply()
    return deepspeed


def parameter_groups(model: Any, config: Any) -> list[dict[str, Any]]:
    """Return Megatron's parameter groups for its `OptimizerConfig`, with parameters by name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = _get_param_groups([model], config, training.get_standard_config_overrides(config))
    return [group | {"params": [names[each] for each in group["params"]]} for group in groups]


def start_engine(
    model: Any, config: dict[str, Any], device: torch.device, groups: list[Any], **adam: Any
) -> Any:
    """Wrap a model on the meta device, as zeros. Under ZeRO-3, one module is whole at a time."""
    deepspeed = import_deepspeed()
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    try:
        deepspeed.DeepSpeedConfig(config, GROUPS)
    except (ValueError, TypeError, AssertionError) as error:
        raise UsageError(f"DeepSpeed refuses its configuration: {error}") from None
    is_partitioned = config["zero_optimization"]["stage"] == 3
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        for each in module.modules():  # DeepSpeed also takes the drafter that hangs on it
            materialize_with_marks(each, device)
        if is_partitioned:
            deepspeed.zero.Init(
                module,
                data_parallel_group=GROUPS.get_data_parallel_group(),
                config_dict_or_path=config,
                dtype=model.config.params_dtype,
                mpu=GROUPS,
            )
    if is_partitioned and model.share_embeddings_and_output_weights:
        embedding = model.embedding.word_embeddings.weight
        deepspeed.zero.register_external_parameter(model.output_layer, embedding)
    parameters = dict(model.named_parameters())
    groups = [
        group | {"params": [parameters[name] for name in group["params"]]} for group in groups
    ]
    optimizer = torch.optim.AdamW(groups, **adam)
    try:
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config, mpu=GROUPS
        )
    except NotImplementedError as error:
        raise UsageError(f"DeepSpeed refuses its configuration: {error}") from None
    if masters := stage_0_masters(engine):
        deepspeed_stage_0.apply(engine, masters, _clip)
    return engine


def stage_0_masters(engine: Any) -> dict[torch.Tensor, torch.Tensor]:
    """Return each parameter's fp32 copy. Only a 16-bit run without ZeRO has such copies."""
    optimizer = engine.optimizer
    if engine.zero_optimization() or optimizer is engine.basic_optimizer:
        return {}
    return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))


def _clip(parameters: Any, max_norm: float) -> Any:
    return import_deepspeed().runtime.utils.clip_grad_norm_(parameters, max_norm, mpu=GROUPS)


def take_step(engine: Any) -> float | None:
    """Update the weights, and return the gradient's norm, or None after an overflow."""
    if engine.optimizer is engine.basic_optimizer:  # fp32 without ZeRO, which keeps no norm
        norm = _clip(engine.module.parameters(), torch.inf)
        engine.step()
        return float(norm)
    engine.step()
    return float(engine.get_global_grad_norm()) if engine.was_step_applied() else None


def loss_scaler(engine: Any) -> Any:
    if stage_0_masters(engine):
        return engine.optimizer.loss_scale_config
    return getattr(engine.optimizer, "loss_scaler", SimpleNamespace(cur_scale=1.0))


def micro_step(
    model: Any, rows: int
) -> Callable[[Callable[[Any], torch.Tensor]], list[torch.Tensor]]:
    """Return a ZeRO-3 forward and backward pass that never ends a step, for `sagpt bench`."""
    dtype = model.config.params_dtype
    config = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": 10**9,
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.half, "loss_scale": 1},
    }
    engine = start_engine(model, config, model.device, [{"params": dict(model.named_parameters())}])

    def step(loss_of: Callable[[Any], torch.Tensor]) -> list[torch.Tensor]:
        loss = loss_of(engine)
        engine.backward(loss, scale_wrt_gas=False)
        gradient = import_deepspeed().utils.safe_get_local_grad(next(model.parameters()))
        engine.step()
        return [loss.detach(), gradient.norm()]

    return step
