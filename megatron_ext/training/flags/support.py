"""What each of Megatron's flags does here: it is honoured, harmless or refused.

Flags go by the names that Megatron stores them under, as patterns. A test fails on a flag that no
pattern matches, so a new release of Megatron cannot bring one that is silently ignored.
"""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple

from megatron_ext.config.engines import ENGINES
from megatron_ext.config.layout import SHARDINGS
from megatron_ext.models.spec import MASK_BREAKING_OPTIONS

# Under every engine and sharding. Some need a GPU or a package: see `NEEDS` in checks.py.
HONOURED = """
    tensor_model_parallel_size fp16 bf16 deterministic_mode barrier_with_L1_time num_layers
    hidden_size num_attention_heads num_query_groups ffn_hidden_size kv_channels hidden_dropout
    attention_dropout layernorm_epsilon add_bias_linear add_qkv_bias normalization qk_layernorm
    test_mode (embedding_)?init_method_std recompute_.* distribute_saved_activations
    clone_scatter_output_in_embedding config_logger_dir mlp_chunks_for_training transformer_impl
    group_query_attention max_position_embeddings (add_)?position_embedding(_type)?
    use_rotary_position_embeddings rotary_(base|percent|interleaved|seq_len_interpolation_factor)
    use_rope_scaling rope_scaling_factor make_vocab_size_divisible_by openai_gelu squared_relu
    swiglu (en|de)coder_num_layers relative_attention_.*
    untie_embeddings_and_output_weights (start_|end_)?weight_decay(_incr_style)?
    apply_wd_to_qk_layernorm rmsnorm_weight_decay_mult clip_grad adam_.* sgd_momentum optimizer
    (pytorch_)?profile.* use_pytorch_profiler record_(memory_history|shapes) memory_snapshot_path
    nvtx_ranges (eval_)?(micro|global)_batch_size gpu_sniff_test_interval train_sync_interval
    train_(iters|samples) exit_.* manual_gc.* iterations_to_skip check_for_nan_in_loss_and_grad
    bias_(gelu|swiglu|dropout)_fusion apply_rope_fusion seed max_steps (min_)?lr lr_.*
    step_lr_rescale_.* decoupled_(min_)?lr save save_(retain_)?interval load finetune async_save
    pretrained_checkpoint ckpt_step ckpt_format no_(save|load)_optim (initial_|min_)?loss_scale
    loss_scale_window hysteresis distributed_(backend|timeout_.*) nccl_communicator_config_path
    use_gloo_process_groups use_sharp sharp_enabled_group high_priority_stream_groups
    flight_recorder_.* use_distributed_optimizer eval_(iters|interval|empty_cuda_cache)
    start_eval_at_iter skip_train dataloader_type num_workers pin_memory persistent_workers
    (train_|valid_|test_)?data_path (per_split_)?data_args_path split data_cache_path mmap_bin_files
    mock_data seq_length reset_(position_ids|attention_mask) eod_mask_loss
    num_dataset_builder_threads mid_level_dataset_surplus vocab_(size|file) merge_file
    tokenizer_(type|model) metadata_path special_tokens tiktoken_.* null_tokenizer_eod_id
    log_(interval|throughput|progress|memory_interval|device_memory_used|energy|straggler)
    log_.*_to_tensorboard timing_log_.* tensorboard_.* wandb_.* logging_level
    straggler_minmax_count otel_.* run_workload_inspector_server fault_injector_.*
    rampup_batch_size step_batch_size_schedule checkpoint_activations batch_size model_parallel_size
    warmup override_opt_param_scheduler muon_(momentum|nesterov|scale_mode|extra_scale_factor)
    muon_(split_qkv(_per_head)?|coefficient_type|num_ns_steps|fp32_matmul_prec)"""

# What they ask for always happens here, or makes no difference.
HARMLESS = """
    calculate_per_token_loss attention_softmax_in_fp32 masked_softmax_fusion no_persist_layer_norm
    create_attention_mask_in_dataloader use_tp_pp_dp_mapping
    use_checkpoint_args use_tokenizer_model_from_checkpoint_args load_main_params_from_ckpt
    auto_detect_ckpt_format no_(save|load)_rng local_rank deprecated_use_mcore_models
    (use_dist_ckpt|dist_ckpt_format|ckpt_fully_parallel_save|disable_msc)_deprecated onnx_safe
    enable_experimental allow_ambiguous_pad_tokens null_tokenizer_pad_id bert_binary_head
    enable_one_logger"""

# Harmless too, but one might expect an effect, so each gets a warning with the reason.
IGNORED = {
    "it belongs to a feature that is not supported": """
        gtp_(expert_)?remat_(nccl_ub|opt_in_modules|reduce_scatter_.*)
        tp_comm_(bulk|split|bootstrap)_.* overlap_(moe|dispatch)_.* ep_overlap_.*
        wgrad_deferral_limit (keep_)?mtp_(?!num_layers).* flash_attention_version
        qk_clip_.* dsa_.* csa_.* gd[np]_.* linear_.* .*mamba_.* mhc_.* use_fused_mhc
        use_fused_weighted_squared_relu fused_residual_rmsnorm rmsnorm_impl
        fp4_(?!param_gather).*
        first_last_layers_bf16 num_layers_at_.*_in_bf16 use_kitchen_attention high_priority_a2a_.*
        use_grouped_gemm_.* cuda_graph_(?!impl).* residual_stream_.*
        batch_invariant_(?!mode).* symmetric_ar_type mrope_section offload_modules
        min_offloaded_tensor_size del(ay|ta)_offload_.* activation_offload_fraction
        window_attn_skip_freq yarn_.* rope_type triton_autotune_.* muon_split_mla_qkv
        lion_.* optimizer_offload_fraction use_torch_optimizer_for_cpu_offload
        overlap_cpu_optimizer_d2h_h2d pin_cpu_.* (lang)?rl_.* grpo_.* refit_.* replication.*
        save_tokens_per_expert_interval reuse_grad_buf_for_mxfp8_param_ag
        overlap_outer_communication
        layer_wise_param_layout hfsdp_.* keep_fp8_transpose_cache torch_fsdp2_.*
        max_seqlen_per_dp_cp_rank min_dynamic_context_.* pad_packed_seq_alignment
        validation_set_names data_sharding sample_rate mask_(prob|type|factor) short_seq_prob
        chat_template use_gigatoken num_(classes|channels) img_[hw] patch_dim
        data_per_class_fraction
        classes_fraction head_lr_mult swin_.* iter_per_epoch dino_.* (q|kv)_lora_rank
        attention_latent_norm_epsilon (qk|qk_pos_emb|v)_head_dim rotary_scaling_factor
        original_max_position_embeddings mscale.* output_projection_.* (cache_)?mla_.*
        (main_grads|main_params|exp_avg|exp_avg_sq)_dtype adlr_autoresume_interval
        error_injection_.* result_rejected_tracker_filename varlen_.* stream_ckpt_dequant
        calc_ft_timeouts ft_num_warmup_iters""",
    "FP8 has one recipe here, which repeats a step that does not fit": """
        fp8_(?!param_gather|recipe$).*""",
    "--on-divergence judges every step's loss and gradient norm": """
        spiky_loss_factor check_for_large_grads""",
    "slow ranks are always looked for, with no switch at run time": """
        straggler_ctrlr_port disable_straggler_on_startup""",
    "NVIDIA's internal one_logger is never started": "one_logger_.* app_tag_.*",
    "it is for Megatron's inference server": """
        inference_.* nccl_all_reduce_for_prefill mlp_chunks_for_prefill max_tokens_to_oom
        output_bert_embeddings bert_embedder_type use_legacy_static_engine decode_only_cuda_graphs
        kv_cache_management_mode static_kv_memory_pointers enable_chunked_prefill
        num_speculative_tokens offset_sampling_seed_by_dp_rank (coordinator_)?host disagg_.*""",
    "checkpoints have one format, which any layout resumes": """
        dist_ckpt_(?!workers).* distrib_optim_fully_.* use_mp_args_from_checkpoint_args""",
    "it tunes Megatron's own saving and loading, which this trainer does not use": """
        ckpt_(fully|assume|pg|load|drop)_.* dist_ckpt_workers strict_fsdp_dtensor_load""",
    "--async-save needs no worker process, since it writes in a thread": """
        async_(?!save).* use_persistent_ckpt_worker""",
    "a checkpoint always holds its run's tokenizer": "save_tokenizer_assets",
    "context parallelism always sends contiguous shards in an all-to-all": """
        cp_comm_type attention_cp_layout hierarchical_context_parallel_sizes""",
    "a rank takes the GPU of its LOCAL_RANK": "external_gpu_device_mapping",
    "training reads token ids, so no text is encoded": "tokenizer_(hf|sentencepiece)_.*",
    "no code that comes with a tokenizer is run": "trust_remote_code",
    "use --fast-paths": "disable_jit_fuser",
    "Muon batches its work by itself": "muon_(ns_batch_size|use_syrk|concurrent_groups)",
    "full sharding always accumulates in fp32": "megatron_fsdp_main_grads_dtype",
    "nothing in Megatron reads it": "disable_bf16_reduced_precision_matmul",
    # Refused for a new model, in resolve.py.
    "no layer reads it, so the model is an ordinary one": """
        apply_residual_connection_post_layernorm""",
}

REFUSED = {
    "it changes the model in a way that checkpoints do not record": """
        num_experts moe_.* expert_.* use_mup mup_.* layernorm_zero_centered_gamma quick_geglu
        no_rope_freq qk_l2_norm attention_output_gate glu_linear_offset activation_func_.*
        enable_mhc_connections wide_residual.* hybrid_.* is_hybrid_model heterogeneous_.* spec
        fp32_residual_connection apply_query_key_layer_scaling""",
    "settings come from flags and presets alone": "yaml_cfg",
    "a row's length is --seq-length, and its objective divides it": "(en|de)coder_seq_length",
    "--make-vocab-size-divisible-by decides the vocabulary's padding": "pad(ded)?_vocab_size",
    "an objective adds the special tokens that it needs": "vocab_extra_ids",
    "the initial weights depend on --seed and --init-method-std alone": """
        init_method_xavier_uniform data_parallel_random_init perform_initialization""",
    "the sharding decides where the model is built": """
        use_cpu_initialization init_model_with_meta_device""",
    "the trainer creates its process groups itself": "lazy_mpu_init",
    "it needs Transformer Engine's layers or its attention": """
        use_flash_attn tp_comm_overlap.* te_.* kitchen_.* cpu_offloading.* delay_wgrad_compute
        fine_grained_.* .*_num_(weight|sequence)_shards
        use_transformer_engine_op_fuser use_te_activation_func fp[48]_param_gather""",
    "the optimizer's state and main weights stay on the GPU, in fp32": """
        use_precision_aware_optimizer optimizer_cpu_offload megatron_fsdp_main_params_dtype""",
    "every parameter is trained": "freeze_.*",
    "the loss is computed in fp32 on scored positions alone": """
        fp16_lm_cross_entropy logit_dtype cross_entropy_.*""",
    "the output layer's gradient is computed with each micro-batch's loss": """
        defer_embedding_wgrad_compute""",
    "this trainer does not distil from stored logits": "logits_.*",
    "it would change the samples or their order behind the mask's back": """
        sft.* fim_.* use_varlen_dataset dataloader_inter_document_masking
        max_seq_length_per_sample""",
    "use --epochs 1": "train_full_dataset",
    "change a mixture by resuming with --reweight": "phase_transition_iterations",
    "validation reads --eval-iters batches of one set": "full_validation multiple_validation_sets",
    "a step keeps its --global-batch-size in every layout": "decrease_batch_size_if_needed",
    "the data's index is always checked at the start, and built if it is missing": """
        dataloader_defer_npy_index_mmap dataloader_fast_cache_load per_dataset_sequences_path""",
    "every checkpoint goes to the run's folder: see --keep-checkpoints": "non_persistent_.*",
    "checkpoints have one format: `sagpt convert` changes it": "ckpt_convert_.*",
    "use --ckpt-step to go back, or --finetune to count from 0": "override_ckpt_iteration",
    "checkpoints always have checksums, and loading checks them": "verify_integrity",
    "a resume keeps each flag of the schedule that it leaves out": """
        use_checkpoint_opt_param_scheduler""",
    "Muon orthogonalizes each whole matrix on one rank": "muon_tp_mode",
    "Adam takes the parameters that Muon leaves": "muon_scalar_optimizer",
    "use --sharding none, optimizer or full": """
        use_torch_fsdp2 megatron_fsdp_version data_parallel_sharding_strategy
        num_distributed_optimizer_instances outer_dp_sharding_strategy
        enable_full_sharding_in_hsdp""",
    "gradients are summed, then divided by the step's scored tokens": "ddp_average_in_collective",
    "a step is never rerun to diagnose hardware": "rerun_mode",
    "use --on-divergence, which judges every step's loss": "check_for_spiky_loss",
    "a restart is a new process, which `sagpt launch` requeues": "inprocess_.* adlr_autoresume",
    "the trainer finds a hung rank itself, and `sagpt launch` requeues": "enable_ft_package",
    "use `sagpt launch --dry-run`": "fake_process_group",
    "it is no part of this trainer": """
        perform_rl_step batch_invariant_mode optimizer_cuda_graph vision_.*""",
    "corpora and checkpoints are files on a shared file system": """
        enable_msc object_storage_cache_path""",
}


class Limited(NamedTuple):
    """Flags that only the Megatron engine honours, under some shardings."""

    shardings: tuple[str, ...]
    elsewhere: Literal["harmless", "refused"]
    patterns: str


LIMITED = [
    Limited(
        SHARDINGS,
        "refused",
        """pipeline_model_parallel_size sequence_parallel use_megatron_fsdp overlap_grad_reduce
        overlap_param_gather accumulate_allreduce_grads_in_fp32 log_(params_norm|num_zeros_in_grad)
        tensor_metrics save_(activations|dgrads)_interval context_parallel_size""",
    ),
    Limited(
        SHARDINGS,
        "harmless",
        """pipeline_model_parallel_(comm_backend|layout) use_ring_exchange_p2p overlap_p2p_comm.*
        microbatch_group_size_per_vp_stage account_for_.*_in_pipeline_split
        decoder_(first|last)_pipeline_num_layers num_layers_per_virtual_pipeline_stage
        num_virtual_stages_per_pipeline_rank check_optimizer_step_success
        skip_sync_grad_norm_across_mp empty_unused_memory_level dump_param_to_param_group_map
        gradient_accumulation_fusion grad_reduce_in_bf16 align_(grad_reduce|param_gather)
        create_separate_param_all_gather_groups ddp_(num_buckets|bucket_size) nccl_ub
        disable_symmetric_registration""",
    ),
    Limited(
        ("none", "optimizer"),
        "refused",
        """save_(params|wgrads)_interval check_weight_hash_across_dp_replicas_interval
        ddp_param_name_patterns_for_fp32_local_accumulation fp8 fp8_recipe""",
    ),
    Limited(
        ("optimizer",), "refused", "embedding_min_norm ddp_reduce_scatter_with_fp32_accumulation"
    ),
    Limited(
        ("optimizer",),
        "harmless",
        "ddp_pad_buckets_for_high_nccl_busbw overlap_param_gather_with_optimizer_step",
    ),
    Limited(
        ("full",),
        "harmless",
        """megatron_fsdp_(grad_comm_dtype|padded_shards|enable_fine_.*|max_pool_.*) fsdp_.*
        gradient_reduce_div_fusion suggested_communication_unit_size""",
    ),
]


class Verdict(NamedTuple):
    kind: Literal["honoured", "harmless", "refused"]
    reason: str = ""  # of a harmless flag, only if it deserves a warning


def classify(name: str, engine: str, sharding: str) -> Verdict | None:
    """Say what a value other than the flag's default does. An unlisted flag gives None."""
    if name in MASK_BREAKING_OPTIONS and name != "fp8":  # the trainer has its own
        return Verdict("refused", MASK_BREAKING_OPTIONS[name][1])
    for reason, patterns in REFUSED.items():
        if matches(patterns, name):
            return Verdict("refused", reason)
    for limit in LIMITED:
        if matches(limit.patterns, name) and not ENGINES[engine].has_megatrons_buffers:
            return Verdict(limit.elsewhere, "it needs --engine megatron")
        if matches(limit.patterns, name) and sharding not in limit.shardings:
            return Verdict(limit.elsewhere, f"it needs --sharding {' or '.join(limit.shardings)}")
    if any(
        matches(patterns, name) for patterns in (HONOURED, *(each.patterns for each in LIMITED))
    ):
        return Verdict("honoured")
    reasons = (reason for reason, each in {"": HARMLESS, **IGNORED}.items() if matches(each, name))
    return next((Verdict("harmless", reason) for reason in reasons), None)


@functools.cache
def matches(patterns: str, name: str) -> bool:
    return bool(re.fullmatch("|".join(patterns.split()), name))
