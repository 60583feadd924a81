"""The layer specification, and the Megatron options that it refuses."""

from __future__ import annotations

from functools import partial
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnBackend, AttnMaskType

from megatron_ext.models import layer
from megatron_ext.models.attention import SpanAttention
from megatron_ext.models.context_parallel import ContextParallelAttention
from megatron_ext.ops.kernels import check_kernel_name
from megatron_ext.patches import cpu_device, final_norm, sequence_parallel_norm
from megatron_ext.util.errors import UsageError

_OWN_MASK = "it brings an attention mask of its own"
_NOT_IN_KERNELS = "the span kernels do not implement it"

# option: (the only value that works, why another does not)
MASK_BREAKING_OPTIONS: dict[str, tuple[Any, str]] = {
    "dynamic_context_parallel": (False, "it splits the keys under a causal mask"),
    "window_size": (None, _OWN_MASK),
    "experimental_attention_variant": (None, _OWN_MASK),
    "multi_latent_attention": (False, "it replaces the attention module"),
    "flash_decode": (False, _OWN_MASK),
    "sequence_packing_scheduler": (None, _OWN_MASK),
    "attention_backend": (AttnBackend.auto, "the attention kernel is chosen by its own option"),
    "use_kitchen": (False, "it replaces the attention module"),
    "mtp_num_layers": (None, "its extra heads would see their labels"),
    "softmax_type": ("vanilla", _NOT_IN_KERNELS),
    "attn_logit_softcapping": (None, _NOT_IN_KERNELS),
    "qk_clip": (False, _NOT_IN_KERNELS),
    "log_max_attention_logit": (False, _NOT_IN_KERNELS),
    "cuda_graph_impl": ("none", "a captured graph would replay one batch's mask"),
    "enable_cuda_graph": (False, "a captured graph would replay one batch's mask"),
    "external_cuda_graph": (False, "a captured graph would replay one batch's mask"),
    "moe_expert_capacity_factor": (None, "dropping tokens lets later ones affect earlier ones"),
    "fp8": (None, "it needs Transformer Engine's layers"),
    "fp4": (None, "it needs Transformer Engine's layers"),
}


def refuse_mask_breaking_options(options: dict[str, Any]) -> None:
    for name, (allowed, reason) in MASK_BREAKING_OPTIONS.items():
        if (value := options.get(name, allowed)) != allowed:
            raise UsageError(
                f"{name}={value} (--{name.replace('_', '-')}) cannot be used with the "
                f"semi-autoregressive mask: {reason}"
            )


def refuse_context_parallelism(options: dict[str, Any]) -> None:
    """Refuse it outside the trainer, where rows would come whole or in Megatron's zigzag."""
    if (size := options.get("context_parallel_size", 1)) != 1:
        raise UsageError(
            f"context_parallel_size={size} needs the trainer, which shards each row: "
            "give --context-parallel-size to megatron_ext.pretrain, and drop it here"
        )


def layer_spec(config: TransformerConfig, attention_kernel: str = "auto") -> ModuleSpec:
    """Return Megatron's own transformer layer, with attention that reads spans as its mask."""
    refuse_context_parallelism(vars(config))
    return _layer_spec(config, attention_kernel)


def _layer_spec(config: TransformerConfig, attention_kernel: str) -> ModuleSpec:
    refuse_mask_breaking_options(vars(config))
    check_kernel_name(attention_kernel)
    cpu_device.apply()
    final_norm.apply()
    sequence_parallel_norm.apply()
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts,
        qk_layernorm=config.qk_layernorm,
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
    )
    self_attention = spec.submodules.self_attention
    # In place of Apex's, so that a model also runs on the CPU of a machine that has it.
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = WrappedTorchNorm
    if config.qk_layernorm and not config.qk_l2_norm:
        norms = self_attention.submodules
        norms.q_layernorm = norms.k_layernorm = WrappedTorchNorm
    self_attention.params["attn_mask_type"] = AttnMaskType.arbitrary
    core = ContextParallelAttention if config.context_parallel_size > 1 else SpanAttention
    self_attention.submodules.core_attention = partial(core, kernel=attention_kernel)
    if layer.is_common(config):
        parts = spec.submodules
        attention, mlp = self_attention.submodules, parts.mlp.keywords["submodules"]
        parts.mlp = partial(layer.ShortMLP.as_mlp_submodule, **parts.mlp.keywords)
        attention.linear_qkv = mlp.linear_fc1 = layer.ColumnLinear
        attention.linear_proj = mlp.linear_fc2 = layer.RowLinear
    return spec


def short_layer_spec(config: TransformerConfig, attention_kernel: str) -> ModuleSpec:
    """Return `layer_spec` with the short forward pass, which ignores slots that a user fills."""
    spec = _layer_spec(config, attention_kernel)
    if layer.is_common(config):
        parts = spec.submodules
        spec.module, parts.self_attention.module = layer.ShortLayer, layer.ShortSelfAttention
        parts.input_layernorm = parts.pre_mlp_layernorm = layer.residual_norm
    return spec
