"""The Megatron engine, which turns the settings into Megatron's configuration and runs its loop."""

from __future__ import annotations

import math
import traceback
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.utils import get_model_config
from megatron.training import argument_utils, arguments, global_vars, training
from megatron.training.callbacks import CallbackContext, CallbackManager
from megatron.training.config.instantiate_utils import target_allowlist
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig

from megatron_ext import patches
from megatron_ext.checkpoint.optimizer_state import MegatronState, TrainingState
from megatron_ext.config.fast_paths import SWITCHES
from megatron_ext.config.flags import Flags
from megatron_ext.config.lora import Lora
from megatron_ext.config.shape import Shape
from megatron_ext.models.adapters import add_lora
from megatron_ext.models.architecture import model_class
from megatron_ext.models.build import activation_fields
from megatron_ext.optimizers.base import optimizer_kinds
from megatron_ext.patches import embedding_decay, skipped_steps
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.resolving.course import NO_SCHEDULE
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.step import ForwardStep
from megatron_ext.training.tuning.layer_inputs import DTYPES
from megatron_ext.util.errors import UsageError

PATCHES = ("cpu_training", "dataset_helpers", "early_validation", "warm_up")
FULL_SHARDING_PATCHES = (
    "fsdp_pipeline",
    "fsdp_meta_device",
    "fsdp_loss_scaling",
    "fsdp_adam",
    "fsdp_random_state",
    "fsdp_weight_decay",
)

# Megatron's arguments that are the same in every run.
FIXED = {
    **dict.fromkeys(SWITCHES, False),  # the fast paths take the place of its fusions
    "transformer_impl": "local",
    "fp8": None,  # Megatron's own needs Transformer Engine
    "masked_softmax_fusion": False,
    "no_persist_layer_norm": True,
    "create_attention_mask_in_dataloader": False,
    "calculate_per_token_loss": True,
    "perform_initialization": False,
    "rerun_mode": "disabled",
    "use_tp_pp_dp_mapping": True,
    "tokenizer_type": "NullTokenizer",  # it needs the vocabulary's size and end token, never text
    "check_for_nan_in_loss_and_grad": False,  # checked once a step, on all ranks alike
    "async_save": False,  # `BackgroundWriter` does that
    "log_straggler": False,  # `Stragglers` does that
    "distributed_timeout_seconds_after_init": None,  # the watchdog keeps this time
    # To Megatron all stacks are one of `num_layers`.
    **dict.fromkeys(("encoder_num_layers", "decoder_num_layers")),
    # Its own context parallelism lies in Transformer Engine's attention, and these set it up.
    "cp_comm_type": ["p2p"],
    "attention_cp_layout": "zigzag",
    "hierarchical_context_parallel_sizes": None,
    # It must not load checkpoints that it did not write.
    **dict.fromkeys(("load", "pretrained_checkpoint", "ckpt_step")),
    **dict.fromkeys(("finetune", "use_checkpoint_args", "exit_on_missing_checkpoint"), False),
}
# Otherwise Megatron saves and exits each time that the batch size rises.
GO_ON = {"suppress_microbatch_rampup_handling": True}
# No rank then ever holds its whole part of the model.
FROM_THE_META_DEVICE = {"init_model_with_meta_device": True, "use_cpu_initialization": True}


@dataclass(kw_only=True)
class ModelConfig(GPTModelConfig):
    builder: ClassVar[str] = f"{__name__}.ModelBuilder"
    shape: Shape | None = None
    lora: Lora | None = None


class ModelBuilder(GPTModelBuilder):
    def build_model(self, pg_collection: Any, **stage: Any) -> Any:
        config = self._model_config
        sizes = (config.transformer, config.shape, "auto", config.make_vocab_size_divisible_by)
        model = model_class(config.shape)(*sizes, pg_collection=pg_collection, **stage)
        if config.lora:
            add_lora(model, config.lora)
        for parameter in model.parameters():
            parameter.data.zero_()  # the vocabulary's padding is never filled
        return model


class MegatronEngine:
    """This engine translates the settings once, into `config`, and trains under them."""

    def __init__(self, settings: Settings, forward: ForwardStep, ranks: Ranks) -> None:
        kind = optimizer_kinds()[settings.flags.optimizer]
        self._forward, self._kind = forward, partial(kind, flags=settings.flags.values)
        self._positions = settings.run.positions
        defaults, decided = _placement(settings, ranks)
        more_defaults, sharding = self._sharding(settings)
        decided |= FIXED | sharding | {"optimizer": kind.built_as}
        # There are no experts, but Megatron lays out their groups, without CP, and insists that
        # their pipelines are the model's.
        decided["expert_tensor_parallel_size"] = settings.run.layout.tp * settings.run.layout.cp
        decided |= settings.schedule.batches.megatron_flags(settings.schedule.seq_length)
        decided |= NO_SCHEDULE | {"train_iters": settings.schedule.last_step}
        decided["clip_grad"] = settings.flags.clip_grad or math.inf  # at 0 it takes no norm
        patches.apply(*PATCHES)
        if "embedding_init_method_std" in settings.flags.given:
            embedding_decay.apply(not settings.run.shape.untie_embeddings_and_output_weights)
        if decided.get("use_megatron_fsdp"):
            patches.apply(*FULL_SHARDING_PATCHES)
        patches.apply("cpu_device")  # last, to reach the modules that the others imported
        self.config = _configure(
            settings.flags.filled(defaults | more_defaults, decided), settings.run.shape
        )
        self.config.model.lora = settings.run.lora

    @staticmethod
    def with_own_settings(flags: Flags) -> Flags:
        """Add what the engine reads beside the command line, and refuse what it cannot do."""
        if flags.deepspeed_config:
            raise UsageError("--deepspeed-config needs --engine deepspeed")
        return flags

    def train(self, datasets: Any, callbacks: CallbackManager, skipped: Container[int]) -> None:
        def take_over_gradients(context: CallbackContext) -> None:
            config = get_model_config(context.model[0])
            config.finalize_model_grads_func = self._forward.finalize_gradients
            self._forward.gradient_divisor = _divide_before_reducing(context.model)
            # The stages exchange rows with their drafts. Megatron has validated the length by now.
            self.config.model.transformer.max_seq_length_per_sample = self._positions

        callbacks.register("on_data_init_start", take_over_gradients)
        self._pretrain(datasets, self._forward, callbacks, skipped)

    def state(self, context: CallbackContext) -> TrainingState:
        return MegatronState(context.model, context.optimizer, self._kind)

    def save_and_exit(self) -> None:
        """Make the loop save and exit after this step. It has no other switch for that."""
        self.config.train.exit_interval = 1

    def _pretrain(
        self, datasets: Any, forward: Any, callbacks: CallbackManager, skipped: Container[int]
    ) -> None:
        kind = ModelType.encoder_or_decoder
        skipped_steps.apply(self.config.train, skipped)
        ended: list[CallbackContext] = []
        callbacks.register("on_train_end", ended.append)
        try:
            training.pretrain(self.config, datasets, kind, forward, callbacks=callbacks, **GO_ON)
        except SystemExit as stop:  # at the end of its loop, this is how Megatron leaves early
            if stop.code:
                raise
            if not ended:
                _refuse_early_exit(stop)

    @staticmethod
    def _sharding(settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the defaults and the decided arguments for data parallelism."""
        flags, layout = settings.flags, settings.run.layout
        is_sharded = layout.sharding != "none"
        defaults: dict[str, Any] = {"overlap_grad_reduce": layout.dp_cp > 1}
        defaults["overlap_param_gather"] = layout.dp_cp > 1 and is_sharded
        decided: dict[str, Any] = {"use_distributed_optimizer": is_sharded}
        if layout.sharding == "full" and not flags.skip_train:
            defaults["megatron_fsdp_grad_comm_dtype"] = DTYPES[settings.run.gradient_dtype]
            decided |= FROM_THE_META_DEVICE | {
                "use_megatron_fsdp": True,
                "ckpt_format": "fsdp_dtensor",
            }
            # Sums over tensor-parallel ranks are made on the optimizer's gradients, and would be
            # lost on rescaling if those were fp32 copies of a narrower buffer.
            decided["megatron_fsdp_main_grads_dtype"] = torch.float32
            if layout.dp_cp == 1:
                # Nothing is sent, but Megatron would add a narrower copy back onto the buffer.
                decided["megatron_fsdp_grad_comm_dtype"] = torch.float32
        return defaults, decided


def _divide_before_reducing(chunks: list[Any]) -> int:
    """Make full sharding divide fp16 gradients before it sums them, and return the divisor.

    Otherwise their sum over the ranks would overflow long before any rank's own gradient does,
    and hold the loss scale so low that attention's gradients underflow. A power of two is exact.
    """
    divisor = 1
    for chunk in chunks:
        sharded = getattr(chunk, "param_and_grad_buffer", None)
        if sharded and sharded.mp_policy.grad_comm_dtype == torch.float16:
            ranks = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
            divisor = 2 ** (ranks.bit_length() - 1)
            sharded.ddp_config.gradient_reduce_div_fusion = False  # which gloo lacks
            for buffer in filter(None, (x.main_grad_buffer for x in sharded.parameter_groups)):
                buffer.gradient_scaling_factor = 1 / divisor
    return divisor


def _refuse_early_exit(stop: SystemExit) -> None:
    """Turn Megatron's `exit()` into a failure. A user's callback may leave as it likes."""
    places = [(f.f_globals["__name__"], line) for f, line in traceback.walk_tb(stop.__traceback__)]
    module, line = next(place for place in reversed(places) if place[0] != "_sitebuiltins")
    if module.startswith("megatron."):
        raise UsageError(
            f"Megatron left before the work was done ({module}, line {line}), as it does for a "
            "flag that it has retired: the end of train.log has its reason"
        ) from stop


def _placement(settings: Settings, ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the defaults and the decided arguments for this machine and this run folder."""
    if settings.flags.chosen("distributed_backend").get("distributed_backend") not in (
        None,
        ranks.backend,
    ):
        raise UsageError(f"this machine's backend is {ranks.backend}: drop --distributed-backend")
    folder = settings.folder
    defaults = {
        "tensorboard_dir": str(folder.path / "tensorboard"),
        "wandb_save_dir": str(folder.path),
        "pin_memory": ranks.on_gpu,
        "num_workers": 2 if ranks.on_gpu else 0,
        "enable_one_logger": False,
    }
    decided = {"distributed_backend": ranks.backend, "rank": ranks.rank, "world_size": ranks.size}
    decided |= {"save": str(folder.checkpoints), "null_tokenizer_eod_id": settings.source.eod_id}
    return defaults, decided | settings.source.dataset_flags


def _configure(flags: Flags, shape: Shape) -> Any:
    """Build, validate and install Megatron's run configuration."""
    target_allowlist.add_exact(ModelConfig.builder)
    args = flags.namespace()
    if shape.has_relative_bias:  # Megatron would ask for Transformer Engine, but we add the bias
        args.position_embedding_type = "none"
    try:
        arguments.validate_args(args)
        global_vars.set_args(args)
        transformer = argument_utils.core_transformer_config_from_args(args)
        vars(transformer).update(activation_fields(shape))
        transformer.deallocate_pipeline_outputs = flags.sharding != "full"
        # Megatron synchronizes the device after each pipeline exchange, against a race in
        # `batch_isend_irecv` that torch mended in 2022 (pytorch/pytorch#82450).
        transformer.batch_p2p_sync = False
        model = argument_utils.gpt_config_from_args(args, transformer, ModelConfig)
        model.shape = shape
        data = argument_utils.gpt_data_config_from_args(args)
        config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
        config.validate()
    except (AssertionError, ValueError, RuntimeError) as error:
        reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        raise UsageError(f"Megatron refuses these flags: {reason}") from error
    except SystemExit as stop:
        _refuse_early_exit(stop)
        raise
    model_class(shape).check_config(transformer)
    for message in shape.facts.refusals(shape, flags.context_parallel_size, flags.attention_kernel):
        raise UsageError(message)
    global_vars.set_run_config(config)
    return config


ENGINE = MegatronEngine
