"""Megatron's configuration for a run: the switches that the mask and the machine need."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from megatron.training import argument_utils, arguments, global_vars
from megatron.training.config.instantiate_utils import target_allowlist
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig

from megatron_ext.config.shape import Shape
from megatron_ext.models.build import activation_fields
from megatron_ext.models.decoder import SemiAutoregressiveGPT
from megatron_ext.patches import (
    cpu_device,
    cpu_training,
    dataset_helpers,
    fsdp_adam,
    fsdp_loss_scaling,
    fsdp_meta_device,
    fsdp_pipeline,
    fsdp_random_state,
    skipped_steps,
    warm_up,
)
from megatron_ext.training.fast_paths import SWITCHES
from megatron_ext.training.flags import Flags
from megatron_ext.training.settings import Run
from megatron_ext.util.errors import UsageError


@dataclass(kw_only=True)
class ModelConfig(GPTModelConfig):
    builder: ClassVar[str] = f"{__name__}.ModelBuilder"
    shape: Shape | None = None
    attention_kernel: str = "auto"


class ModelBuilder(GPTModelBuilder):
    def build_model(self, pg_collection: Any, **stage: Any) -> SemiAutoregressiveGPT:
        config = self._model_config
        model = SemiAutoregressiveGPT(
            config.transformer,
            config.shape,
            config.attention_kernel,
            config.make_vocab_size_divisible_by,
            pg_collection=pg_collection,
            **stage,
        )
        for parameter in model.parameters():
            parameter.data.zero_()  # the vocabulary's padding is never filled
        return model


def prepare_environment(flags: Flags) -> None:
    """Before CUDA starts. Tensor parallelism wants one queue, which full sharding refuses."""
    is_full = flags.sharding == "full" or flags.use_megatron_fsdp
    if is_full and flags.engine == "megatron" and not flags.skip_train:
        if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
            del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    elif flags.tensor_model_parallel_size > 1:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


def check_precision(flags: Flags, capability: tuple[int, int] | None) -> None:
    if flags.bf16 and capability is not None and capability < (8, 0):
        raise UsageError(
            "--bf16 needs an A100 or newer, and this GPU is sm_{}{}: use --fp16".format(*capability)
        )


def configure(run: Run) -> Any:
    """Megatron's run configuration, validated and installed."""
    target_allowlist.add_exact(ModelConfig.builder)
    _apply_patches(run)
    _switch_for_the_mask(run)
    _switch_for_the_machine(run)
    _switch_for_sharding(run)
    # Megatron rewrites its arguments, and must not load checkpoints that it did not write.
    args = Flags(**vars(run.flags))
    args.force(load=None, pretrained_checkpoint=None, ckpt_step=None, finetune=False)
    args.force(use_checkpoint_args=False, exit_on_missing_checkpoint=False)
    args.force(save=str(run.folder.checkpoints), rank=run.ranks.rank, world_size=run.ranks.size)
    try:
        arguments.validate_args(args)
        global_vars.set_args(args)
        transformer = argument_utils.core_transformer_config_from_args(args)
        vars(transformer).update(activation_fields(run.shape))
        transformer.deallocate_pipeline_outputs = run.layout.sharding != "full"
        model = argument_utils.gpt_config_from_args(args, transformer, ModelConfig)
        model.shape = run.shape
        data = argument_utils.gpt_data_config_from_args(args)
        config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
        config.validate()
    except (AssertionError, ValueError) as error:
        raise UsageError(f"Megatron refuses these flags: {error}") from error
    global_vars.set_run_config(config)
    return config


def _apply_patches(run: Run) -> None:
    patches = [cpu_training, dataset_helpers, skipped_steps, warm_up]
    if run.layout.sharding == "full":
        patches += [
            fsdp_pipeline,
            fsdp_meta_device,
            fsdp_loss_scaling,
            fsdp_adam,
            fsdp_random_state,
        ]
    for patch in [*patches, cpu_device]:
        patch.apply()


def _switch_for_the_mask(run: Run) -> None:
    run.flags.force(
        transformer_impl="local",
        masked_softmax_fusion=False,
        create_attention_mask_in_dataloader=False,
        calculate_per_token_loss=True,
        perform_initialization=False,
        rerun_mode="disabled",
        # Megatron needs the vocabulary's size and its end token, never text.
        tokenizer_type="NullTokenizer",
        null_tokenizer_eod_id=run.source.eod_id,
        check_for_nan_in_loss_and_grad=False,  # checked once a step, on all ranks alike
    )
    run.flags.prefer(
        tensorboard_dir=str(run.folder.path / "tensorboard"),
        data_cache_path=str(run.folder.path / "data-index" / run.source.fingerprint),
        initial_loss_scale=2.0**15,
    )


def _switch_for_the_machine(run: Run) -> None:
    on_gpu = run.device.type == "cuda"
    if run.flags.chosen("distributed_backend") not in (
        {},
        {"distributed_backend": run.ranks.backend},
    ):
        raise UsageError(
            f"this machine's backend is {run.ranks.backend}: drop --distributed-backend"
        )
    run.flags.force(distributed_backend=run.ranks.backend, no_persist_layer_norm=True)
    # The fast paths take the place of Megatron's fusions.
    run.flags.force(**dict.fromkeys(SWITCHES, False), use_tp_pp_dp_mapping=True)
    run.flags.prefer(pin_memory=on_gpu, num_workers=2 * on_gpu, enable_one_logger=False)


def _switch_for_sharding(run: Run) -> None:
    flags, layout = run.flags, run.layout
    if flags.recompute_granularity == "full":
        flags.prefer(recompute_method="uniform", recompute_num_layers=1)
    if flags.engine == "deepspeed":
        flags.force(use_distributed_optimizer=False)
        flags.force(init_model_with_meta_device=True, use_cpu_initialization=True)
        return
    flags.force(use_distributed_optimizer=layout.sharding != "none")
    flags.prefer(
        overlap_grad_reduce=layout.dp > 1,
        overlap_param_gather=layout.dp > 1 and layout.sharding != "none",
    )
    if layout.sharding == "full" and not flags.skip_train:
        flags.force(use_megatron_fsdp=True, ckpt_format="fsdp_dtensor")
        flags.force(init_model_with_meta_device=True, use_cpu_initialization=True)
        # Sums over tensor-parallel ranks are made on the optimizer's gradients, and would be lost
        # on rescaling if those were fp32 copies of a narrower buffer.
        flags.force(megatron_fsdp_main_grads_dtype=torch.float32)
        in_fp32 = flags.accumulate_allreduce_grads_in_fp32 or (
            flags.bf16 and not flags.grad_reduce_in_bf16
        )
        flags.prefer(megatron_fsdp_grad_comm_dtype=torch.float32 if in_fp32 else run.dtype)
