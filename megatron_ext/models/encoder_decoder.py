"""An encoder that reads the prefixes and a decoder that predicts the targets.

Megatron places `num_layers` layers on the pipeline's stages, and here the first of them are the
encoder's. All that a later stage needs travels as one tensor: both streams, and the tables of a
relative bias. So every weight has one stage, and its gradient comes back through the pipeline.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig, transformer_block
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from megatron_ext.checkpoint.shards import locate_parameters
from megatron_ext.config.architectures import EncoderDecoderFacts
from megatron_ext.config.shape import Shape
from megatron_ext.masks import causal_spans
from megatron_ext.models import layer
from megatron_ext.models.architecture import Architecture
from megatron_ext.models.decoder import gpt_arguments
from megatron_ext.models.head import Head, check_token_ids
from megatron_ext.models.relative_bias import BiasTable
from megatron_ext.models.stream_head import stream_logits, stream_losses
from megatron_ext.models.stream_layer import stream_layer_spec
from megatron_ext.models.streams import DividedBatch, Stream, divide, scored_documents
from megatron_ext.objectives.base import Objective
from megatron_ext.ops.plan import on_host, send
from megatron_ext.ops.spans import check_span_layout
from megatron_ext.util.errors import UsageError


class EncoderDecoder(GPTModel, EncoderDecoderFacts, Architecture):
    """Two stacks, called like the decoder and on the same batches. `streams.py` divides those."""

    name = EncoderDecoderFacts.name
    any_length = True
    embedding: Any
    decoder: Any
    output_layer: Head
    shared_embedding_or_output_weight: Callable[[], Tensor]
    _steps: list[DividedBatch] | None = (
        None  # while it generates: the latest step, if there was one
    )

    def __init__(
        self,
        config: TransformerConfig,
        shape: Shape,
        attention_kernel: str,
        make_vocab_size_divisible_by: int = 128,
        **options: Any,
    ) -> None:
        self.check_config(config)
        config.variable_seq_lengths = True  # Megatron's pipeline then sends each tensor's shape
        owned = _own_layers(config, shape, options.get("vp_stage"))
        encoder, decoder = (
            transformer_block.TransformerBlockSubmodules(
                [stream_layer_spec(config, shape, attention_kernel, stack == "encoder")] * len(own),
                transformer_block.LayerNormImpl,
            )
            for stack, own in owned.items()
        )
        arguments = gpt_arguments(config, shape, make_vocab_size_divisible_by)
        if shape.has_relative_bias:
            arguments["position_embedding_type"] = "none"
        super().__init__(config, decoder, **arguments, **options)
        self.shape = shape
        self._add_encoder(encoder, ends_here=shape.encoder_num_layers - 1 in owned["encoder"])
        if self.post_process:
            Head.adopt(self.output_layer, shape.vocab_size)
        layer.allow_any_length(self)
        self.placements = {
            name: [self._in_its_stack(place, owned) for place in places]
            for name, places in locate_parameters(self).items()
        }

    def _add_encoder(self, layers: Any, ends_here: bool) -> None:
        if self.pre_process and self.shape.has_relative_bias:
            sizes = (self.shape.relative_attention_num_buckets, self.shape.num_attention_heads)
            options = {"init_method": self.config.init_method, "tp_group": self.pg_collection.tp}
            self.encoder_bias = BiasTable(*sizes, config=self.config, bias=False, **options)
            self.decoder_bias = BiasTable(*sizes, config=self.config, bias=False, **options)
        stage = {"pg_collection": self.pg_collection, "vp_stage": self.vp_stage}
        self.encoder = transformer_block.TransformerBlock(
            self.config, layers, post_process=ends_here, **stage
        )
        self.decoder.pre_process = True  # it takes its input as an argument on every stage
        # Data parallelism overlaps its collectives in the order in which modules are listed.
        for name in ("decoder", "output_layer") if self.post_process else ("decoder",):
            self._modules[name] = self._modules.pop(name)

    def _in_its_stack(self, place: Any, owned: dict[str, range]) -> Any:
        """Count a layer within its stack. Megatron counts a block's from the chunk's first."""
        if not place.prepend_axis_num:
            return place
        stack = place.key.partition(".")[0]
        first = getattr(self, stack).layers[0].layer_number - 1
        count = getattr(self.shape, f"{stack}_num_layers")
        return replace(
            place,
            global_shape=(count, *place.global_shape[1:]),
            global_offset=(owned[stack][place.global_offset[0] - first], *place.global_offset[1:]),
            axis_fragmentations=(count, *place.axis_fragmentations[1:]),
        )

    @staticmethod
    def training_flops(shape: Shape, spans: Tensor, loss_mask: Tensor) -> int:
        in_encoder, in_decoder, start, prefix_end, end = divide(scored_documents(spans, loss_mask))
        targets = int(loss_mask.count_nonzero())
        # A decoder position sees what it would in one stack, and its document's start besides.
        decoder = (int(in_decoder.sum()), targets, int(((end - start + 1) * in_decoder).sum()))
        encoder_pairs = int(((prefix_end - start) * in_encoder).sum())
        return shape.training_flops(*decoder, int(in_encoder.sum()), encoder_pairs)

    @staticmethod
    def attention_spans(spans: Tensor) -> list[Tensor]:
        streams = DividedBatch.from_spans(spans, 1, spans.device)
        assert streams.encoder and streams.decoder.cross
        masks = (streams.decoder.cross, streams.decoder.own, streams.encoder.own)
        by_row = [mask.by_row for mask in masks]
        return [F.pad(each, (0, 0, spans.shape[1] - each.shape[1], 0)) for each in by_row]

    @staticmethod
    def check_objective(objective: Objective) -> None:
        if objective.block_size > 1:
            raise UsageError(
                f"--block-size {objective.block_size} is not supported with --architecture "
                f"{EncoderDecoder.name}, which predicts one token a step: drop one of them"
            )

    @staticmethod
    def check_config(config: TransformerConfig) -> None:
        names = layer.uncommon_options(config)
        if config.context_parallel_size > 1:
            names.append("context_parallel_size")
        if names:
            raise UsageError(
                f"--{names[0].replace('_', '-')} {getattr(config, names[0])} is not supported with "
                f"--architecture {EncoderDecoder.name}: drop one of them"
            )

    def set_input_tensor(self, input_tensor: Any) -> None:
        self._received = input_tensor[0] if isinstance(input_tensor, list) else input_tensor

    @contextmanager
    def decoding(self, capacity: int) -> Iterator[None]:
        """Keep keys and values. The first call runs both stacks, and later ones the decoder."""
        self.check_objective(self.objective)
        self._steps = []
        try:
            with super().decoding(capacity):
                yield
        finally:
            self._steps = None

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Return logits `[b, s, padded vocabulary]`, or with `labels` the losses `[b, s]`.

        Before a prefix's last position nothing is predicted, and both are 0. `last_positions` and
        `unpadded` are as in the decoder.
        """
        scored = None if labels is None else loss_mask
        streams = self._streams(attention_mask, scored, *position_ids.shape)
        parts = self._embed(input_ids, position_ids, streams) if self.pre_process else None
        *context, hidden, tables = parts or self._unpack(self._received, streams)
        positions = self._positions(position_ids, streams, tables)
        if streams.encoder and self.encoder.layers:
            inputs = {"rotary_pos_emb": positions[0], "packed_seq_params": streams.encoder}
            context = [self.encoder(context[0], None, **inputs)]
        if self.decoder.layers or self.post_process:
            inputs = {"rotary_pos_emb": positions[-1], "packed_seq_params": streams.decoder}
            hidden = self.decoder(hidden, None, *context, **inputs)
        if not self.post_process:
            return torch.cat([*context, hidden, tables])
        hidden = hidden * self.shape.hidden_size**-0.5 if self.shape.scale_output else hidden
        is_tied = self.share_embeddings_and_output_weights
        head = (self.output_layer, self.shared_embedding_or_output_weight() if is_tied else None)
        if labels is not None:
            return stream_losses(*head, hidden, streams.each[-1], labels, loss_mask, **options)
        return stream_logits(*head, hidden, streams.each[-1], position_ids.shape[1], **options)

    @property
    def _shards(self) -> int:
        return self.pg_collection.tp.size() if self.config.sequence_parallel else 1

    def _streams(
        self, spans: Tensor | None, scored: Tensor | None, rows: int, length: int
    ) -> DividedBatch:
        if self._steps:
            streams = self._steps.pop().following()
        else:
            spans = causal_spans(rows, length) if spans is None else spans
            check_span_layout(spans, rows, length)
            spans = on_host(spans) if scored is None else scored_documents(on_host(spans), scored)
            streams = DividedBatch.from_spans(spans, self._shards, self.device)
        if self._steps is not None:
            self._steps.append(streams)
        return streams

    def _embed(self, tokens: Tensor, position_ids: Tensor, streams: DividedBatch) -> list[Tensor]:
        """Embed both streams in one call, and add the tables as rows of the same width."""
        check_token_ids(tokens, self.shape.vocab_size, "tokens")
        if self.position_embedding_type == "learned_absolute":
            check_token_ids(position_ids, self.max_sequence_length, "position_ids")
        inputs = [tokens] * len(streams.each)
        if (start_id := self.shape.decoder_start_token_id) is not None:
            inputs[-1] = tokens.masked_fill(send(streams.is_first, tokens.device), start_id)

        def joined(values: list[Tensor]) -> Tensor:  # so that each rank gets a shard of each stream
            taken = map(Stream.take, streams.each, values)
            ids = torch.cat([each.view(self._shards, -1) for each in taken], dim=1)
            return send(ids.view(1, -1), self.device)

        hidden = self.embedding(joined(inputs), joined([position_ids] * len(inputs)))
        hidden = hidden.squeeze(1).unsqueeze(1)  # an odd stride there would compile the norm again
        tables = hidden.new_empty(0)
        if self.shape.has_relative_bias:
            tables = torch.cat([self.encoder_bias(), self.decoder_bias()]).flatten()
        tables = F.pad(tables, (0, -len(tables) % self.shape.hidden_size))
        return [*hidden.split(self._sizes(streams)), tables.view(-1, *hidden.shape[1:])]

    def _sizes(self, streams: DividedBatch) -> list[int]:
        return [stream.size // self._shards for stream in streams.each]

    def _unpack(self, received: Tensor, streams: DividedBatch) -> list[Tensor]:
        sizes = self._sizes(streams)
        return list(received.split([*sizes, len(received) - sum(sizes)]))

    def _positions(self, position_ids: Tensor, streams: DividedBatch, tables: Tensor) -> list[Any]:
        """Return the layers' `rotary_pos_emb`: first the encoder's, last the decoder's."""
        if self.shape.has_relative_bias:
            heads = self.shape.num_attention_heads // self.pg_collection.tp.size()
            size = 2 * heads * self.shape.relative_attention_num_buckets
            return list(tables.flatten()[:size].view(2, heads, -1))
        if self.position_embedding_type != "rope":
            return [None]
        angles = self.rotary_pos_emb(max(self.max_sequence_length, int(position_ids.max()) + 1))
        angles = angles.to(self.device)
        return [angles[send(stream.take(position_ids), self.device)] for stream in streams.each]


def _own_layers(config: TransformerConfig, shape: Shape, chunk: int | None) -> dict[str, range]:
    """Return this chunk's layers, counted within each stack."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    first = get_transformer_layer_offset(config, chunk, stage)
    stop = first + transformer_block.get_num_layers_to_build(config, chunk, stage)
    boundary = shape.encoder_num_layers
    return {
        "encoder": range(first, min(stop, boundary)),
        "decoder": range(max(0, first - boundary), stop - boundary),
    }
