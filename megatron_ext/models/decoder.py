"""Megatron's `GPTModel`, with spans for a mask."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from megatron_ext.checkpoint.shards import locate_parameters
from megatron_ext.config.architectures import DecoderFacts
from megatron_ext.config.shape import Shape
from megatron_ext.models.architecture import Architecture
from megatron_ext.models.drafter import add_drafter, mark_drafts
from megatron_ext.models.head import Head, check_token_ids
from megatron_ext.models.spec import short_layer_spec
from megatron_ext.ops.plan import freeze, send


class SemiAutoregressiveGPT(GPTModel, DecoderFacts, Architecture):
    """The decoder: one stack of layers, which reads the prefix and predicts the rest."""

    name = DecoderFacts.name

    def __init__(
        self,
        config: TransformerConfig,
        shape: Shape,
        attention_kernel: str,
        make_vocab_size_divisible_by: int = 128,
        **options: Any,
    ) -> None:
        super().__init__(
            config,
            short_layer_spec(config, attention_kernel),
            **gpt_arguments(config, shape, make_vocab_size_divisible_by),
            **options,
        )
        self.shape = shape
        if self.post_process:
            Head.adopt(self.output_layer, shape.vocab_size)
        # Taken now, because full sharding later swaps the parameters for flat shards.
        self.placements = locate_parameters(self)
        if shape.draft_tokens:
            add_drafter(self)

    @staticmethod
    def training_flops(shape: Shape, spans: torch.Tensor, loss_mask: torch.Tensor) -> int:
        targets = int(loss_mask.count_nonzero())
        return shape.training_flops(spans[..., 0].numel(), targets, int(spans.diff().sum()))

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *args: Any,
        last_positions: int | None = None,
        unpadded: bool = False,
        label_sources: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Return logits `[b, s, padded vocabulary]`, or with `labels` the losses `[b, s]`.

        The padding's logits are `-inf`, which makes label smoothing infinite and a KL term NaN.
        With `unpadded=True` they are left out, and `shape.vocab_size` columns remain.

        Inputs may stay on the host, which saves waiting for the device to hand them back.
        With `last_positions`, only that many positions at the end of each row get logits.

        In a model with drafts, the id `-k` is the mask token of a draft at depth `k`.
        `Objective.label_sources` explains `label_sources`.
        """
        for name in ("inference_context", "inference_params"):
            if kwargs.get(name) is not None:
                raise ValueError(
                    f"{name} assumes a causal mask: use megatron_ext.inference.generate"
                )
        if isinstance(attention_mask, torch.Tensor) and attention_mask.dtype == torch.int32:
            attention_mask = self.frozen_spans(input_ids, attention_mask)
        if input_ids is not None and self.pre_process:
            check_token_ids(input_ids, self.shape.vocab_size, "tokens", -self.shape.draft_tokens)
            if self.position_embedding_type == "learned_absolute":
                check_token_ids(position_ids, self.max_sequence_length, "position_ids")
            input_ids = send(input_ids, self.device)
        process = partial(_logits_or_losses, last_positions, unpadded, label_sources)
        kwargs.setdefault("output_processor", process)
        return super().forward(input_ids, position_ids, attention_mask, *args, **kwargs)

    def frozen_spans(self, input_ids: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        """Return spans that are planned once for all layers, and are safe from the caller."""
        spans = freeze(spans)
        if self.shape.draft_adapter_rank:
            mark_drafts(self, input_ids, spans)
        return spans

    def rotary_angles(self, position_ids: torch.Tensor) -> torch.Tensor | None:
        """Return `[s, b, 1, rotary_dim]`. Stock Megatron counts from 0 and ignores the ids."""
        if self.position_embedding_type != "rope":
            return None
        length = self.max_sequence_length
        if not (position_ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            length = max(length, int(position_ids.max()) + 1)
        table = self.rotary_pos_emb(length, packed_seq=True)  # not cut for context parallelism
        return table.to(self.device)[:, 0][send(position_ids.T.contiguous(), self.device)]

    def _preprocess(self, input_ids: Any, position_ids: Any, **kwargs: Any) -> tuple[Any, ...]:
        is_embedded = self.pre_process and self.position_embedding_type == "learned_absolute"
        sent = send(position_ids, self.device) if is_embedded else position_ids
        hidden, rotary, *rest = super()._preprocess(input_ids, sent, **kwargs)
        if rotary is not None and position_ids is not None:
            rotary = self.rotary_angles(position_ids)
        return hidden, rotary, *rest


def gpt_arguments(config: TransformerConfig, shape: Shape, divisible_by: int) -> dict[str, Any]:
    """Return the arguments of `GPTModel` that a shape decides."""
    return {
        "vocab_size": shape.padded_vocab_size(config.tensor_model_parallel_size, divisible_by),
        "max_sequence_length": shape.max_position_embeddings,
        "share_embeddings_and_output_weights": not shape.untie_embeddings_and_output_weights,
        "position_embedding_type": shape.position_embedding_type,
        "rotary_percent": shape.rotary_percent,
        "rotary_base": shape.rotary_base,
        "rope_scaling": shape.use_rope_scaling,
        "rope_scaling_factor": shape.rope_scaling_factor,
        "seq_len_interpolation_factor": shape.rotary_seq_len_interpolation_factor,
    }


def _logits_or_losses(
    last_positions: int | None,
    unpadded: bool,
    label_sources: torch.Tensor | None,
    *,
    hidden_states: torch.Tensor,
    output_layer: Head,
    output_weight: torch.Tensor | None,
    labels: torch.Tensor | None,
    loss_mask: torch.Tensor | None,
    runtime_gather_output: bool | None,
    scale_logits: Any,
    **_: Any,
) -> torch.Tensor:
    if last_positions is not None:
        if labels is not None or output_layer.sequence_parallel:
            raise ValueError("last_positions cannot be combined with labels or sequence_parallel")
        hidden_states = hidden_states[-last_positions:]
    result, _bias = output_layer(
        scale_logits(hidden_states),
        output_weight,
        labels,
        loss_mask,
        label_sources,
        runtime_gather_output=runtime_gather_output,
    )
    if labels is not None:
        return result
    if unpadded:
        result = output_layer.without_padding(result)
    return result.transpose(0, 1).contiguous()
