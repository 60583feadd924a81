"""The mistakes and the warnings that a command line gives by itself."""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

from megatron_ext.config.describe import choose_sharding
from megatron_ext.config.flags import Flags
from megatron_ext.config.optimizers import MUON_COEFFICIENTS
from megatron_ext.data.splits import RANDOM
from megatron_ext.objectives.base import objective_flags
from megatron_ext.optimizers.base import optimizer_kinds
from megatron_ext.training.flags.parser import own_parser
from megatron_ext.training.flags.support import classify, matches


def _is_split(text: str) -> bool:
    """Tell whether Megatron reads these shares as they are meant. It skips all else in them."""
    if re.search(r"[^\W\d]|(^|[^\d])-", text.removeprefix(RANDOM)):  # a letter, or a minus sign
        return False
    try:
        return parse_and_normalize_split(text)[0] > 0
    except (AssertionError, ValueError, ZeroDivisionError):
        return False


# What a value must be, a test of that, and the flags, as patterns.
RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "be at least 1",
        lambda value: value >= 1,
        """(tensor|pipeline)_model_parallel_size (eval_)?(micro|global)_batch_size seq_length seed
        context_parallel_size spike_patience draft_anchors straggler_minmax_count
        num_layers(_per_virtual_pipeline_stage)? num_virtual_stages_per_pipeline_rank hidden_size
        num_attention_heads ffn_hidden_size kv_channels num_query_groups max_position_embeddings
        (log|tensorboard_log|save|save_retain)_interval keep_checkpoints train_(iters|samples)
        vocab_size distributed_timeout_.* make_vocab_size_divisible_by lr_decay_(iters|samples)
        recompute_num_layers loss_scale_window hysteresis rotary_base num_dataset_builder_threads
        ddp_(num_buckets|bucket_size) (en|de)coder_num_layers max_steps lr_wsd_decay_(iters|samples)
        muon_num_ns_steps lora_rank""",
    ),
    (
        "be finite and at least 0",
        lambda value: 0 <= value < math.inf,
        """(decoupled_)?(min_)?lr lr_warmup_(iters|samples|init) (start_|end_)?weight_decay
        rmsnorm_weight_decay_mult adam_eps sgd_momentum loss_scale eval_(iters|interval) num_workers
        exit_(interval|duration_in_mins) ckpt_step start_eval_at_iter null_tokenizer_eod_id
        (manual_gc|log_layers)_interval""",
    ),
    ("be at least 0", lambda value: value >= 0, "clip_grad"),
    (
        "be finite and above 0",
        lambda value: 0 < value < math.inf,
        """(embedding_)?init_method_std layernorm_epsilon (initial|min)_loss_scale
        rope_scaling_factor rotary_seq_len_interpolation_factor epochs muon_extra_scale_factor
        lora_alpha""",
    ),
    (
        "lie in [0, 1)",
        lambda value: 0 <= value < 1,
        "adam_beta[12] (hidden|attention)_dropout lr_warmup_fraction muon_momentum",
    ),
    ("lie in (0, 1]", lambda value: 0 < value <= 1, "rotary_percent"),
    ("lie in [0, 1]", lambda value: 0 <= value <= 1, "prefix_from"),
    ("name steps from 1 up", lambda steps: min(steps, default=1) >= 1, "iterations_to_skip"),
    (
        "be up to three numbers from 0 up, the first above 0, such as 98,2,0",
        _is_split,
        "split",
    ),
    (
        f"be {' or '.join(MUON_COEFFICIENTS)}",
        MUON_COEFFICIENTS.__contains__,
        "muon_coefficient_type",
    ),
    ("be local", lambda value: value == "local", "transformer_impl"),
    ("be delayed", lambda value: value == "delayed", "fp8_recipe"),
    ("be single", lambda value: value == "single", "dataloader_type"),
    ("be torch_dist", lambda value: value == "torch_dist", "ckpt_format"),
    (f"be {' or '.join(optimizer_kinds())}", optimizer_kinds().__contains__, "optimizer"),
]
# At most one flag of each group may be given.
EXCLUSIVE = [
    ("fp16", "bf16", "fp32"),
    ("valid_corpus", "valid_data_path", "split"),
    ("train_iters", "train_samples", "epochs"),
    ("step_batch_size_schedule", "global_batch_size"),
    ("step_batch_size_schedule", "rampup_batch_size"),
    ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples"),
    ("lr_decay_iters", "lr_decay_samples"),
    ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    ("ddp_num_buckets", "ddp_bucket_size"),
    ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"),
]


def _uses(optimizer: str, flags: Flags) -> bool:
    """Tell whether the run's optimizer is this one, or builds on it as Muon does on Adam."""
    return issubclass(optimizer_kinds()[flags.optimizer], optimizer_kinds()[optimizer])


def _has_gpu(_: Flags) -> bool:
    return torch.cuda.is_available()


def _has(module: str, _: Flags) -> bool:
    return importlib.util.find_spec(module) is not None


# Flags that would end a run without something: what they need, a test of that, and their patterns.
NEEDS: list[tuple[str, Callable[[Flags], bool], str]] = [
    (
        "a GPU",
        _has_gpu,
        """record_memory_history log_device_memory_used log_memory_to_tensorboard
        gpu_sniff_test_interval""",
    ),
    (
        "a GPU, or --use-pytorch-profiler",
        lambda x: _has_gpu(x) or x.use_pytorch_profiler,
        "profile",
    ),
    ("the nvidia-ml-py package", partial(_has, "pynvml"), "log_device_memory_used"),
    (
        "the nvidia-resiliency-ext package",
        partial(_has, "nvidia_resiliency_ext"),
        "fault_injector_(num_)?ranks",
    ),
    ("the wandb package: pip install wandb", partial(_has, "wandb"), "wandb_project"),
    ("--wandb-exp-name", lambda flags: flags.wandb_exp_name, "wandb_project"),
]
# Flags that act only beside another: what they need, a test of that, and their patterns.
DEPENDENT: list[tuple[str, Callable[[Flags], bool], str]] = [
    ("--fp16", lambda flags: flags.fp16, "(initial|min)_loss_scale loss_scale_window hysteresis"),
    *((f"--optimizer {name}", partial(_uses, name), f"{name}_.*") for name in optimizer_kinds()),
    ("--lr-decay-style WSD", lambda flags: flags.lr_decay_style == "WSD", "lr_wsd_.*"),
    ("--lora-rank", lambda flags: flags.lora_rank, "lora_alpha"),
    ("--decoupled-lr", lambda flags: flags.decoupled_lr is not None, "decoupled_min_lr"),
    ("--wandb-project", lambda flags: flags.wandb_project, "wandb_(?!project).*"),
    ("tensor parallelism", lambda flags: flags.tensor_model_parallel_size > 1, "sequence_parallel"),
    (
        "--position-embedding-type rope",
        lambda flags: flags.position_embedding_type == "rope",
        "rotary_(base|percent|interleaved|seq_len_.*) use_rope_scaling rope_scaling_factor",
    ),
    (
        "--recompute-granularity full",
        lambda flags: flags.recompute_granularity == "full",
        "recompute_(method|num_layers)",
    ),
    (
        "--position-embedding-type relative",
        lambda flags: flags.position_embedding_type == "relative",
        "relative_attention_.*",
    ),
    ("a GPU and nvidia-ml-py", lambda x: _has_gpu(x) and _has("pynvml", x), "log_energy"),
    ("the nemo-lens package", partial(_has, "nemo"), "otel_.*"),
    ("its package", partial(_has, "workload_inspector"), "run_workload_inspector_server"),
    ("--profile", lambda flags: flags.profile, "profile_.* use_pytorch_profiler"),
    ("--log-straggler", lambda flags: flags.log_straggler, "straggler_minmax_count"),
    ("--use-rope-scaling", lambda flags: flags.use_rope_scaling, "rope_scaling_factor"),
    ("--qk-layernorm", lambda flags: flags.qk_layernorm, "apply_wd_to_qk_layernorm"),
    (
        "--normalization RMSNorm",
        lambda flags: flags.normalization == "RMSNorm",
        "rmsnorm_weight_decay_mult",
    ),
]


def changed(flags: Flags) -> dict[str, str]:
    """Return the given flags whose value is not their default, by their stored names."""
    values, defaults = flags.values, flags.defaults
    return {name: flag for name, flag in flags.given.items() if values[name] != defaults.get(name)}


def out_of_range(flags: Flags) -> dict[str, str]:
    """Return a message for each given value that cannot be right, by the flag's stored name."""
    return {
        name: f"{flag} must {rule}, not {flags.values[name]}"
        for name, flag in flags.given.items()
        for rule, holds, patterns in RANGES
        if matches(patterns, name) and not holds(flags.values[name])
    }


def find_mistakes(flags: Flags) -> Iterator[str]:
    """Yield the flags that are refused or contradict each other. Their values are in range."""
    sharding, asked = choose_sharding(flags), changed(flags)
    for name, flag in asked.items():
        verdict = classify(name, flags.engine, sharding)
        if verdict and verdict.kind == "refused":
            yield f"{flag} is not supported: {verdict.reason}"
        for needed, is_met, patterns in NEEDS:
            if flags.values[name] and matches(patterns, name) and not is_met(flags):
                yield f"{flag} needs {needed}"
    yield from objective_mistakes(flags)
    for names in EXCLUSIVE:
        if len(both := [asked[name] for name in names if name in asked]) > 1:
            yield f"choose one of {' and '.join(both)}"
    if (flags.use_megatron_fsdp and sharding != "full") or (
        flags.use_distributed_optimizer and sharding == "none"
    ):
        yield f"--sharding {sharding} contradicts Megatron's sharding flag"
    if sharding not in (possible := optimizer_kinds()[flags.optimizer].shardings):
        yield f"--optimizer {flags.optimizer} needs --sharding {' or '.join(possible)}"
    declines_fp32_sums = False in flags.chosen("accumulate_allreduce_grads_in_fp32").values()
    if declines_fp32_sums and (not flags.fp16 or sharding == "full"):
        flag = flags.given["accumulate_allreduce_grads_in_fp32"]
        yield f"{flag} needs --fp16, and --sharding none or optimizer"
    if flags.on_divergence == "rollback" and flags.no_save_optim:
        yield "--on-divergence rollback needs the optimizer's state: drop --no-save-optim"
    if flags.profile and flags.profile_step_end <= flags.profile_step_start:
        end, start = (_spelt(flags, f"profile_step_{name}") for name in ("end", "start"))
        yield f"{end} must be above {start}"


def objective_mistakes(flags: Flags) -> Iterator[str]:
    """Yield the flags that the objective does not take. The data may yet choose another one."""
    if flags.own_objective and "objective" in flags.given:
        yield f"this program brings its own objective, {flags.own_objective}: drop --objective"
    for name, flag in changed(flags).items():
        if flags.objective not in objective_flags().get(name, [flags.objective]):
            yield f"{flag} does not apply to --objective {flags.objective}"


def schedule_mistakes(flags: Flags) -> Iterator[str]:
    """Yield what Megatron's scheduler and loss scaler would assert. Defaults are filled in."""
    for unit in ("iters", "samples"):
        decay = f"lr_decay_{unit}" if flags.values[f"lr_decay_{unit}"] else f"train_{unit}"
        warm_up = flags.values[f"lr_warmup_{unit}"]
        if warm_up >= (flags.values[decay] or math.inf) and not flags.max_steps:
            yield f"--lr-warmup-{unit} {warm_up} must be below {_spelt(flags, decay)}"
    ordered = [
        ("min_lr", "lr"),
        ("lr_warmup_init", "lr"),
        ("decoupled_min_lr", "decoupled_lr"),
        ("start_weight_decay", "end_weight_decay"),
        ("seq_length", "max_position_embeddings"),
    ]
    if flags.fp16:
        ordered.append(("min_loss_scale", "initial_loss_scale"))
    for low, high in ordered:
        values = (flags.values[low], flags.values[high])
        if None not in values and values[0] > values[1]:
            yield f"{_spelt(flags, low)} must not exceed {_spelt(flags, high)}"
    ends = [flags.start_weight_decay, flags.end_weight_decay].count(None)
    if ends != (2 if flags.weight_decay_incr_style == "constant" else 0):
        yield "--weight-decay-incr-style, --start-weight-decay and --end-weight-decay go together"
    if flags.save_retain_interval and flags.save_retain_interval % flags.save_interval:
        interval = _spelt(flags, "save_interval")
        yield f"{_spelt(flags, 'save_retain_interval')} must be a multiple of {interval}"


def find_warnings(flags: Flags) -> Iterator[str]:
    """Warn of the flags that were translated, have no effect, or were given twice."""
    yield from flags.notes
    own = {action.dest for action in own_parser()._actions}
    for name, flag in changed(flags).items():
        verdict = None if name in own else classify(name, flags.engine, flags.sharding)
        if verdict and verdict.reason:
            yield f"{flag} has no effect: {verdict.reason}"
        for needed, is_met, patterns in DEPENDENT:
            if matches(patterns, name) and not is_met(flags):
                yield f"{flag} has no effect without {needed}"
    for name in flags.repeated:
        flag = flags.given[name]
        yield f"{flag} is given twice, and only the last counts: {flags.typed()[flag]}"


def _spelt(flags: Flags, name: str) -> str:
    return f"--{name.replace('_', '-')} {flags.values[name]}"
