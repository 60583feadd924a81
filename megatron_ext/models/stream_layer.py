"""An encoder's and a decoder's layer, on the streams of `streams.py`.

Megatron's block hands a layer its masks as `packed_seq_params`, and as `rotary_pos_emb` whatever
tells positions apart: rotary angles, or the table of a relative bias. Under recomputation that is
the one slot for them that gets a gradient.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import Attention, CrossAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from megatron_ext.config.kernels import find_kernel
from megatron_ext.config.shape import Shape
from megatron_ext.models import layer, relative_bias
from megatron_ext.models.attention import SpanAttention
from megatron_ext.models.spec import short_layer_spec
from megatron_ext.models.streams import AttentionSpans, LayerMasks
from megatron_ext.ops.kernels import Workload, rank_kernels


class StreamAttention(SpanAttention):
    """Attention from one stream to another, or to itself."""

    def __init__(self, config: Any, *, shape: Shape, both_ways: bool, **options: Any) -> None:
        super().__init__(config, **options)
        self.shape, self.both_ways = shape, both_ways
        self.scale = self.scale if shape.scale_attention else 1.0

    def forward(  # type: ignore[override]
        self, mask: AttentionSpans, q: Tensor, k: Any, v: Any, table: Tensor | None
    ) -> Tensor:
        """Attend on `[size, 1, heads, head_dim]`. Without `k` and `v`, the cache has them all."""
        if self._takes_streams(q, table is not None):
            assert mask.packed is not None
            return self.attend(q, k, v, mask.packed)
        if k is not None:
            k, v = mask.keys.to_rows(k), mask.keys.to_rows(v)
        if self.cache is not None:
            k, v = self.cache.held() if k is None else self.cache.extend(k, v)
        q, bias = mask.queries.to_rows(q), None
        if table is not None:
            bias = relative_bias.expand(table, len(q), len(k), self.shape, self.both_ways)
        return mask.queries.from_rows(self.attend(q, k, v, mask.by_row, bias))

    def _takes_streams(self, q: Tensor, bias: bool) -> bool:
        """Tell whether the kernel reads streams, and so skips other rows' keys at no cost."""
        dropout = self.training and self.config.attention_dropout > 0
        work = Workload(q.device, q.dtype, q.shape[-1], dropout, bias=bias, any_length=True)
        kernel, _reason = rank_kernels(self.kernel, work)[0]
        return find_kernel(kernel).reads_streams and self.cache is None


def _attend(
    module: Any, mask: AttentionSpans, *tensors: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    core = partial(module.core_attention, mask)
    if module.checkpoint_core_attention and module.training:
        return module.linear_proj(tensor_parallel.checkpoint(core, False, *tensors))
    return module.linear_proj(core(*tensors))


class StreamSelfAttention(layer.ShortSelfAttention):
    def forward(self, x: Tensor, mask: AttentionSpans, positions: Tensor | None) -> Any:  # type: ignore[override]
        is_bias = self.core_attention.shape.has_relative_bias
        rotary, table = (None, positions) if is_bias else (positions, None)
        return _attend(self, mask, *self.project(x, rotary), table)


class GroupedCrossAttention(Attention):
    """Megatron's `CrossAttention`, with the grouped queries and QK norms that it lacks."""

    def __init__(self, config: TransformerConfig, submodules: Any, **options: Any) -> None:
        super().__init__(config, submodules, attention_type="cross", **options)
        shared = {"config": config, "init_method": config.init_method, "tp_group": self.tp_group}
        linear = {"bias": config.add_bias_linear or config.add_qkv_bias, **shared}
        hidden = config.hidden_size
        self.linear_q = submodules.linear_q(hidden, self.query_projection_size, **linear)
        self.linear_kv = submodules.linear_kv(hidden, 2 * self.kv_projection_size, **linear)
        norm = partial(WrappedTorchNorm, config, config.kv_channels, config.layernorm_epsilon)
        self.q_layernorm = norm() if config.qk_layernorm else None
        self.k_layernorm = norm() if config.qk_layernorm else None

    def get_query_key_value_tensors(self, x: Tensor, context: Tensor | None) -> tuple[Any, ...]:
        width = self.hidden_size_per_attention_head
        q = self.linear_q(x)[0].unflatten(2, (-1, width))
        q = q if self.q_layernorm is None else self.q_layernorm(q)
        if context is None:
            return q, None, None
        k, v = self.linear_kv(context)[0].unflatten(2, (-1, 2, width)).unbind(3)
        return q, k if self.k_layernorm is None else self.k_layernorm(k), v

    def forward(self, x: Tensor, mask: AttentionSpans, context: Tensor | None) -> Any:
        return _attend(self, mask, *self.get_query_key_value_tensors(x, context), None)


class StreamLayer(layer.ShortLayer):
    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        *,
        packed_seq_params: LayerMasks,
        context: Tensor | None = None,
        rotary_pos_emb: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        masks, residual = packed_seq_params, hidden_states
        branch = self.self_attention(self.input_layernorm(residual), masks.own, rotary_pos_emb)
        if masks.cross:
            residual, normed = self.pre_cross_attn_layernorm(residual, *self._dropped(*branch))
            branch = self.cross_attention(normed, masks.cross, context)
        return self.finish(residual, branch), context


def stream_layer_spec(
    config: TransformerConfig, shape: Shape, kernel: str, is_encoder: bool
) -> ModuleSpec:
    spec = short_layer_spec(config, kernel)
    parts = spec.submodules
    core = partial(StreamAttention, kernel=kernel, shape=shape, both_ways=is_encoder)
    spec.module, parts.self_attention.module = StreamLayer, StreamSelfAttention
    parts.self_attention.submodules.core_attention = core
    if not is_encoder:
        parts.pre_cross_attn_layernorm = layer.residual_norm
        parts.cross_attention = ModuleSpec(
            GroupedCrossAttention,
            {"attn_mask_type": AttnMaskType.arbitrary},
            CrossAttentionSubmodules(
                linear_q=layer.ColumnLinear,
                linear_kv=layer.ColumnLinear,
                core_attention=core,
                linear_proj=layer.RowLinear,
            ),
        )
    return spec
