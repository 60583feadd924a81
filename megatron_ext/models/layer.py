"""Megatron's transformer layer with a short forward pass, and the fast paths inside it.

The modules, their parameters and their checkpoints are Megatron's. Its own forward pass serves
every option that it has, and spends most of the host's time on checking for them. These do the
common case alone, and `is_common` says when that is enough.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from megatron_ext.ops import fusions
from megatron_ext.ops.attention_op import split_heads
from megatron_ext.ops.fusions import fused
from megatron_ext.ops.linear import PLAIN, Options, linear

# The linears of a layer, and the axis along which tensor parallelism shards each weight.
LINEARS = {
    "self_attention.linear_qkv": 0,
    "self_attention.linear_proj": 1,
    "mlp.linear_fc1": 0,
    "mlp.linear_fc2": 1,
}

# Megatron's layers read these fields, and the short forward pass takes their defaults for granted.
UNCOMMON_FIELDS = (
    "num_moe_experts", "attention_output_gate", "no_rope_freq", "fused_single_qkv_rope",
    "test_mode", "fp32_residual_connection", "wide_residual", "enable_mhc_connections",
    "cpu_offloading", "fine_grained_activation_offloading", "mlp_chunks_for_training",
    "inference_fuse_tp_communication", "use_te_activation_func", "bias_activation_fusion",
    "activation_func_clamp_value", "glu_linear_offset", "activation_func_tanh_clamp_scale",
    "apply_rope_fusion", "batch_invariant_mode",
)  # fmt: skip
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TransformerConfig)}


def is_common(config: TransformerConfig) -> bool:
    """Tell whether the short forward pass computes what Megatron's own does under `config`."""
    return not uncommon_options(config)


def uncommon_options(config: TransformerConfig) -> list[str]:
    """Name the settings of `config` that only Megatron's own forward pass serves."""
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
    names = [name for name in UNCOMMON_FIELDS if getattr(config, name) != _DEFAULTS[name]]
    if not set(recomputed) <= {"core_attn"}:
        names.append("recompute_modules")
    if config.num_query_groups < config.tensor_model_parallel_size:
        names.append("num_query_groups")
    return names


class HasFastPaths:
    """A module that `use_fast_paths` switches."""

    fast_paths: frozenset[str] = frozenset()
    any_length = False  # then the length of its input is not compiled in

    def fuse[F: Callable[..., Any]](self, function: F, path: str) -> F:
        return fused(function, path in self.fast_paths, self.any_length)


def allow_any_length(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, HasFastPaths):
            module.any_length = True


def use_fast_paths(model: torch.nn.Module, names: frozenset[str]) -> None:
    """Turn these fast paths on, and all others off."""
    for module in model.modules():
        if isinstance(module, HasFastPaths):
            module.fast_paths = names


def has_foreign_hook(module: Any) -> bool:
    """Tell whether a user has hooked the module. A CUDA graph would pass over such a hook."""
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    hooks = (getattr(hook, "func", hook) for kind in kinds for hook in kind.values())
    owners = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return any(not owner.startswith(("megatron.", "megatron_ext.")) for owner in owners)


class _Linear(HasFastPaths):
    matmuls = PLAIN  # while it trains

    def options(self: Any, *collectives: Any, activation: Any = None) -> Options:
        in_place = "weight-gradients" in self.fast_paths
        matmuls = self.matmuls if self.training else PLAIN
        return Options(in_place, *collectives, activation=activation, matmuls=matmuls)  # type: ignore[misc]


class ColumnLinear(_Linear, layers.ColumnParallelLinear):
    tensor_model_parallel, partition_dim = True, 0  # full sharding knows Megatron's by class name

    def forward(self, x: Tensor, add_bias: bool = False) -> tuple[Tensor, Tensor | None]:
        group = self.tp_group if self.allreduce_dgrad or self.sequence_parallel else None
        options = self.options(group, self.sequence_parallel)
        if self.skip_bias_add and not add_bias:
            return linear(x, self.weight, None, options), self.bias
        return linear(x, self.weight, self.bias, options), None


class RowLinear(_Linear, layers.RowParallelLinear):
    tensor_model_parallel, partition_dim = True, 1

    def forward(
        self, x: Tensor, source: Tensor | None = None, activation: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """Apply the layer. Given the `activation` that made `x` from `source`, `x` is not kept."""
        x = linear(x, self.weight, None, self.options(activation=activation), source)
        if self.input_size_per_partition < self.input_size:
            reduce = layers.reduce_from_tensor_model_parallel_region
            if self.sequence_parallel:
                reduce = layers.reduce_scatter_to_sequence_parallel_region
            ordered = layers.use_ordered_tp_reduce(self.tp_group, x.dtype)
            x = reduce(x, group=self.tp_group, ordered=ordered)
        return x, self.bias


class _ResidualNorm(HasFastPaths):
    """A norm that can first add a branch to the residual stream. That happens inside its call,
    because the call is what makes sharded data parallelism gather its weights."""

    def forward(self: Any, x: Tensor, *branch: Tensor | None) -> Any:
        function: Any = fusions.add_and_norm if branch else fusions.norm
        weights = (self.weight, self.bias, self.eps)
        return self.fuse(function, "norm")(x, *branch, *weights)


class ResidualLayerNorm(_ResidualNorm, torch.nn.LayerNorm):
    pass


class ResidualRMSNorm(_ResidualNorm, torch.nn.RMSNorm):
    bias = None


def residual_norm(config: TransformerConfig, **sizes: Any) -> torch.nn.Module:
    """Build Megatron's norm as a `_ResidualNorm`, with the marks that it sets on its weights."""
    norm = WrappedTorchNorm(config, **sizes)
    norm.__class__ = ResidualRMSNorm if config.normalization == "RMSNorm" else ResidualLayerNorm
    return norm


class ShortMLP(HasFastPaths, MLP):
    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        if (type(self.linear_fc1), type(self.linear_fc2)) != (ColumnLinear, RowLinear):
            return super().forward(hidden_states)  # a user has wrapped one, as LoRA does
        x, _bias = self.linear_fc1(hidden_states, add_bias=True)
        settings = (self.activation_func, self.config.gated_linear_unit)
        if "activation" in self.fast_paths:
            return self.linear_fc2(self.fuse(fusions.activate, "activation")(x, *settings))
        # Computing it again for the backward pass saves a quarter of a layer's activation memory.
        activation = partial(fusions.activate, activation=settings[0], gated=settings[1])
        return self.linear_fc2(activation(x), x.detach(), activation)


def split_qkv(qkv: Tensor, groups: int, width: int) -> Sequence[Tensor]:
    """Split `[s, b, channels]`, where each group has its queries, its key and its value in turn."""
    qkv = qkv.unflatten(2, (groups, -1, width))
    if qkv.shape[3] == 3:
        return split_heads(qkv)
    return [x.flatten(2, 3) for x in qkv.split([qkv.shape[3] - 2, 1, 1], dim=3)]


def _cos_and_sin(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines of rotary angles, computed once for all layers that get them."""
    is_plain = not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled()
    if not is_plain or angles.requires_grad or angles.is_inference():
        return angles.cos().to(dtype), angles.sin().to(dtype)
    made_for, table = getattr(angles, "_cos_and_sin", (None, None))
    if table is None or made_for != (dtype, angles._version):
        table = (angles.cos().to(dtype), angles.sin().to(dtype))
        angles._cos_and_sin = ((dtype, angles._version), table)  # type: ignore[attr-defined]
    return table


class ShortSelfAttention(HasFastPaths, SelfAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *others: Any,
        rotary_pos_emb: Any = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if others or isinstance(rotary_pos_emb, tuple) or _any_given(options):
            return super().forward(
                hidden_states, attention_mask, *others, rotary_pos_emb=rotary_pos_emb, **options
            )
        q, k, v = self.project(hidden_states, rotary_pos_emb)
        if self.checkpoint_core_attention and self.training:
            return self.linear_proj(self._checkpointed_attention_forward(q, k, v, attention_mask))
        return self.linear_proj(self.core_attention(q, k, v, attention_mask))

    def project(self, hidden_states: Tensor, rotary_pos_emb: Tensor | None) -> Sequence[Tensor]:
        """Return the queries, keys and values, `[s, b, heads, head_dim]`."""
        groups, width = self.num_query_groups_per_partition, self.hidden_size_per_attention_head
        q, k, v = split_qkv(self.linear_qkv(hidden_states)[0], groups, width)
        if self.q_layernorm is not None:
            q, k = self.q_layernorm(q), self.k_layernorm(k)
        if rotary_pos_emb is not None:
            table = _cos_and_sin(rotary_pos_emb, q.dtype)
            rotate = self.fuse(fusions.rotate, "rotary")
            q, k = rotate(q, k, *table, self.config.rotary_interleaved)
        return q, k, v


class ShortLayer(HasFastPaths, TransformerLayer):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *others: Any,
        rotary_pos_emb: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        is_ours = isinstance(self.pre_mlp_layernorm, _ResidualNorm)
        if others or _any_given(options) or not is_ours:
            return super().forward(
                hidden_states, attention_mask, *others, rotary_pos_emb=rotary_pos_emb, **options
            )
        normed = self.input_layernorm(hidden_states)
        branch = self.self_attention(normed, attention_mask, rotary_pos_emb=rotary_pos_emb)
        return self.finish(hidden_states, branch), None

    def finish(self, residual: Tensor, branch: tuple[Tensor, Tensor | None]) -> Tensor:
        """Add attention's output and bias to the residual stream, and then the MLP's."""
        residual, normed = self.pre_mlp_layernorm(residual, *self._dropped(*branch))
        update, bias = self._dropped(*self.mlp(normed))
        # One addition has nothing to fuse, and a compiled call costs the host ten plain ones.
        add = fusions.add if bias is None else self.fuse(fusions.add, "norm")
        out = add(residual, update, bias)
        if not torch.compiler.is_compiling():  # a pipeline frees the storage of what it has sent
            out = make_viewless_tensor(out, out.requires_grad, keep_graph=True)
        return out

    def _dropped(self, branch: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Apply dropout, never compiled, so that a seed gives one mask on every path."""
        if self.training and self.hidden_dropout:
            return F.dropout(branch if bias is None else branch + bias, self.hidden_dropout), None
        if bias is not None and "norm" in self.fast_paths:
            # Sharding's hooks hand some parameters on as tensors, and each type would be compiled.
            bias = bias.view_as(bias)
        return branch, bias


def _any_given(options: dict[str, Any]) -> bool:
    return any(value is not None for value in options.values())
