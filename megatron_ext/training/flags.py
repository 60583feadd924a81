"""The command line: Megatron's flags, ours, and those that are refused."""

from __future__ import annotations

import argparse
import copy
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from megatron.training.arguments import add_megatron_arguments

from megatron_ext.config.layout import SHARDINGS
from megatron_ext.config.presets import PRESETS
from megatron_ext.models.architecture import architectures
from megatron_ext.models.spec import refuse_mask_breaking_options
from megatron_ext.objectives.base import add_objective_flags
from megatron_ext.ops.kernels import KERNEL_NAMES
from megatron_ext.optimizers.base import optimizer_kinds
from megatron_ext.training.fast_paths import FAST_PATHS
from megatron_ext.util.errors import UsageError, did_you_mean

DESCRIPTION = """Train a semi-autoregressive GPT. Megatron's own flags, such as --train-iters, --lr,
--fp16 and --tensor-model-parallel-size, keep their meaning and win over a preset."""

# Why a flag is refused: patterns for the names that Megatron stores its flags under.
UNSUPPORTED = {
    "it changes the model in a way that checkpoints do not record": """
        num_experts moe_.* expert_.* use_mup mup_.* layernorm_zero_centered_gamma quick_geglu
        no_rope_freq qk_l2_norm attention_output_gate glu_linear_offset activation_func_.*
        enable_mhc_connections wide_residual.* hybrid_.* is_hybrid_model heterogeneous_.* spec
        fp32_residual_connection apply_query_key_layer_scaling yaml_cfg encoder_.*
        decoder_(num_layers|seq_length) vision_.* pad(ded)?_vocab_size vocab_extra_ids""",
    "the initial weights depend on --seed and --init-method-std alone": """
        init_method_xavier_uniform data_parallel_random_init perform_initialization
        use_cpu_initialization init_model_with_meta_device lazy_mpu_init""",
    "it needs Transformer Engine's layers or its attention": """
        use_flash_attn tp_comm_overlap.* te_.* kitchen_.* cpu_offloading.* delay_wgrad_compute
        fine_grained_.* use_precision_aware_optimizer .*_num_(weight|sequence)_shards
        use_transformer_engine_op_fuser use_te_activation_func""",
    "the loss is computed in fp32 on scored positions alone": """
        fp16_lm_cross_entropy logit_dtype cross_entropy_.* defer_embedding_wgrad_compute
        logits_.*""",
    "it would change the samples or their order behind the mask's back": """
        sft.* fim_.* use_varlen_dataset dataloader_inter_document_masking train_full_dataset
        phase_transition_iterations full_validation multiple_validation_sets
        decrease_batch_size_if_needed dataloader_defer_npy_index_mmap dataloader_fast_cache_load
        per_dataset_sequences_path max_seq_length_per_sample""",
    "checkpoints have one format, written by all ranks at once": """
        async_save non_persistent_.* ckpt_convert_.* override_ckpt_iteration verify_integrity
        use_checkpoint_opt_param_scheduler optimizer_cpu_offload freeze_.*
        megatron_fsdp_main_params_dtype""",
    "use --sharding none, optimizer or full": """
        use_torch_fsdp2 megatron_fsdp_version data_parallel_sharding_strategy
        num_distributed_optimizer_instances outer_dp_sharding_strategy enable_full_sharding_in_hsdp
        ddp_average_in_collective""",
    "a step is never run twice, and a restart is a new process": """
        rerun_mode check_for_spiky_loss inprocess_.* fake_process_group""",
}
POSITIVE = """tensor_model_parallel_size pipeline_model_parallel_size micro_batch_size
    global_batch_size num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    seq_length seed log_interval keep_checkpoints train_iters train_samples vocab_size
    eval_global_batch_size eval_micro_batch_size distributed_timeout_minutes"""
CHOICES = {
    "transformer_impl": ("local",),
    "dataloader_type": ("single",),
    "optimizer": tuple(optimizer_kinds()),
    "ckpt_format": ("torch_dist",),
}


@dataclass(frozen=True)
class Flags:
    """The value of every flag, as an attribute under Megatron's name, and which ones were given."""

    values: Mapping[str, Any]
    given: Mapping[str, str]  # from the stored name to the flag as typed

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["values"][name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def precision(self) -> str:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    def chosen(self, *names: str) -> dict[str, Any]:
        """The values of those of `names` that the user gave."""
        return {name: self.values[name] for name in names if name in self.given}

    def typed(self) -> dict[str, str]:
        return {flag: str(self.values[name]) for name, flag in self.given.items()}

    def filled(self, defaults: Mapping[str, Any], decided: Mapping[str, Any]) -> Flags:
        """A copy, where `defaults` yield to the flags that were given, and `decided` do not."""
        values = {**self.values, **defaults, **self.chosen(*defaults), **decided}
        return Flags(MappingProxyType(values), self.given)

    def namespace(self) -> argparse.Namespace:
        """A copy for Megatron's functions, which change theirs."""
        return argparse.Namespace(**copy.deepcopy(dict(self.values)))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse_flags(argv: Sequence[str]) -> Flags:
    """Parse the command line, and refuse what can be told to be wrong from it alone."""
    parser = full_parser()
    if {"-h", "--help", "--help-all"} & set(argv):
        (parser if "--help-all" in argv else _own_parser()).print_help()
        raise SystemExit(0)
    parsed, unknown = parser.parse_known_args(argv)
    actions = parser._option_string_actions
    if unknown:
        hint = did_you_mean(unknown[0].partition("=")[0], actions)
        raise UsageError(f"unknown flag {unknown[0]}{hint}")
    typed = (word.partition("=")[0] for word in argv)
    given = {actions[flag].dest: flag for flag in typed if flag in actions}
    flags = Flags(MappingProxyType(vars(parsed)), MappingProxyType(given))
    changed = {name for name in given if flags.values[name] != parser.get_default(name)}
    refuse_mask_breaking_options(flags.chosen(*changed))
    _refuse_unsupported(flags, changed)
    _check_values(flags, changed)
    return flags


@functools.cache
def full_parser() -> argparse.ArgumentParser:
    parser = add_megatron_arguments(_own_parser())
    optimizer = parser._option_string_actions["--optimizer"]
    optimizer.choices = sorted({*optimizer.choices, *optimizer_kinds()})
    return parser


def _own_parser() -> argparse.ArgumentParser:
    parser = _Parser("pretrain_sagpt.py", "%(prog)s [flags]", DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--help-all", action="store_true", help="also list Megatron's flags")
    add("--preset", choices=PRESETS, metavar="NAME", help=f"{', '.join(PRESETS)} (default: tiny)")
    add("--corpus", type=Path, metavar="DIR", help="from `sagpt prepare` (default: built in)")
    add("--run-dir", type=Path, metavar="DIR", help="resumed if used again (default: runs/PRESET)")
    add("--architecture", choices=architectures(), default="decoder", help="default: decoder")
    add_objective_flags(parser)
    add("--sharding", choices=SHARDINGS, default="optimizer", help="default: optimizer")
    add("--engine", choices=("megatron", "deepspeed"), default="megatron", help="default: megatron")
    add("--deepspeed-config", type=Path, metavar="FILE", help="the rest of DeepSpeed's settings")
    add("--attention-kernel", choices=KERNEL_NAMES, default="auto", help="default: auto")
    add(
        "--fast-paths",
        nargs="+",
        choices=("auto", "all", "none", *FAST_PATHS),
        default=["auto"],
        metavar="NAME",
        help=f"auto (all that a GPU can run), all, none, or some of: {', '.join(FAST_PATHS)}",
    )
    add(
        "--keep-checkpoints",
        type=int,
        metavar="N",
        help="delete all but the last N and the multiples of --save-retain-interval",
    )
    add("--loss-on-targets-only", action="store_true", help="always on")
    return parser


def _refuse_unsupported(flags: Flags, changed: set[str]) -> None:
    for reason, patterns in UNSUPPORTED.items():
        for name in sorted(changed):
            if re.fullmatch("|".join(patterns.split()), name):
                raise UsageError(f"{flags.given[name]} is not supported: {reason}")
    for name, value in flags.chosen(*CHOICES).items():
        if value not in CHOICES[name]:
            raise UsageError(
                f"{flags.given[name]} {value} is not supported: use {' or '.join(CHOICES[name])}"
            )


def _check_values(flags: Flags, changed: set[str]) -> None:
    for name, value in flags.chosen(*POSITIVE.split()).items():
        if value < 1:
            raise UsageError(f"{flags.given[name]} must be at least 1, not {value}")
    if flags.fp16 and flags.bf16:
        raise UsageError("choose one of --fp16 and --bf16")
    for name, objectives in add_objective_flags(_Parser()).items():
        if name in changed and flags.objective not in objectives:
            raise UsageError(f"{flags.given[name]} does not apply to --objective {flags.objective}")
