"""A model's shape, and its parameter and operation counts."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from megatron_ext.util.errors import UsageError

GPT2_VOCAB_SIZE = 50257
ENCODER_DECODER = "encoder-decoder"


@dataclass(frozen=True)
class Shape:
    """Everything that decides which function a set of weights computes.

    The names are those of Megatron's flags. A size of 0 is derived as Megatron derives it.
    """

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    vocab_size: int = GPT2_VOCAB_SIZE  # without padding
    max_position_embeddings: int = 1024
    ffn_hidden_size: int = 0
    kv_channels: int = 0
    num_query_groups: int = 0
    position_embedding_type: str = "learned_absolute"
    rotary_base: int = 10000
    rotary_percent: float = 1.0
    rotary_interleaved: bool = False
    rotary_seq_len_interpolation_factor: float | None = None
    use_rope_scaling: bool = False
    rope_scaling_factor: float = 8.0
    normalization: str = "LayerNorm"
    layernorm_epsilon: float = 1e-5
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    apply_residual_connection_post_layernorm: bool = False
    untie_embeddings_and_output_weights: bool = False
    swiglu: bool = False
    squared_relu: bool = False
    openai_gelu: bool = False
    architecture: str = "decoder"
    # From here on, only an encoder-decoder's. All but the first are there for T5.
    encoder_num_layers: int = 0  # of `num_layers`, which counts both stacks; by default half
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    relu: bool = False
    geglu: bool = False  # gated GELU, which `openai_gelu` makes the tanh form
    scale_attention: bool = True  # the scores, by kv_channels ** -0.5
    scale_output: bool = False  # the output layer's input, by hidden_size ** -0.5
    decoder_start_token_id: int | None = None  # None starts from the prefix's last token

    def __post_init__(self) -> None:
        self._require_positive("num_layers", "hidden_size", "num_attention_heads", "vocab_size")
        hidden, heads = self.hidden_size, self.num_attention_heads
        if not self.kv_channels and hidden % heads:
            raise UsageError(f"num_attention_heads ({heads}) must divide hidden_size ({hidden})")
        derived = {
            "ffn_hidden_size": max(64, hidden * 8 // 3 // 64 * 64) if self.is_gated else 4 * hidden,
            "kv_channels": hidden // heads,
            "num_query_groups": heads,
            "add_qkv_bias": self.add_bias_linear,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, getattr(self, name) or value)
        self._require_positive(
            "max_position_embeddings", "ffn_hidden_size", "kv_channels", "num_query_groups"
        )
        if heads % self.num_query_groups:
            raise UsageError(
                f"num_query_groups ({self.num_query_groups}) must divide "
                f"num_attention_heads ({heads})"
            )
        if self.swiglu + self.squared_relu + self.openai_gelu > 1:
            raise UsageError("choose one of swiglu, squared_relu and openai_gelu")
        if self.position_embedding_type not in ("learned_absolute", "rope", "relative", "none"):
            raise UsageError(
                f"position_embedding_type {self.position_embedding_type!r} is not supported: "
                "use learned_absolute, rope or none, or in an encoder-decoder relative"
            )
        if self.architecture == ENCODER_DECODER:
            self._settle_stacks()
        else:
            self._refuse_encoder_decoder_fields()

    def _settle_stacks(self) -> None:
        layers = self.encoder_num_layers or self.num_layers // 2
        object.__setattr__(self, "encoder_num_layers", layers)
        if not 1 <= layers < self.num_layers:
            raise UsageError(
                f"--num-layers {self.num_layers} counts both stacks, and leaves {layers} to the "
                f"encoder and {self.decoder_num_layers} to the decoder: give each at least 1"
            )
        if self.swiglu + self.squared_relu + self.relu + (self.geglu or self.openai_gelu) > 1:
            raise UsageError("choose one of swiglu, squared_relu, relu and a form of GELU")
        buckets, far = self.relative_attention_num_buckets, self.relative_attention_max_distance
        if buckets < 4 or far <= buckets // 2:
            raise UsageError(
                f"--relative-attention-num-buckets {buckets} must be at least 4, and under twice "
                f"--relative-attention-max-distance {far}"
            )
        if not 0 <= (self.decoder_start_token_id or 0) < self.vocab_size:
            raise UsageError(f"decoder_start_token_id must lie in [0, {self.vocab_size})")

    def _refuse_encoder_decoder_fields(self) -> None:
        names = [n for n in ENCODER_DECODER_FIELDS if getattr(self, n) != getattr(Shape, n)]
        names += ["position_embedding_type"] * self.has_relative_bias
        if names:
            raise UsageError(
                f"{names[0].replace('_', '-')} {getattr(self, names[0])} needs "
                f"--architecture {ENCODER_DECODER}"
            )

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{name} must be a positive integer, not {value!r}")

    @property
    def decoder_num_layers(self) -> int:
        return self.num_layers - self.encoder_num_layers

    @property
    def is_gated(self) -> bool:
        return self.swiglu or self.geglu

    @property
    def has_relative_bias(self) -> bool:
        return self.position_embedding_type == "relative"

    def padded_vocab_size(self, tensor_parallel: int = 1, divisible_by: int = 128) -> int:
        multiple = divisible_by * tensor_parallel
        return -(-self.vocab_size // multiple) * multiple

    @property
    def layer_matrix_parameters(self) -> int:
        """The weights of one layer's four matmuls."""
        attention = self._qkv_width + self.num_attention_heads * self.kv_channels
        return self.hidden_size * (attention + self._fc1_width + self.ffn_hidden_size)

    @property
    def layer_parameters(self) -> int:
        biases = self.add_qkv_bias * self._qkv_width
        biases += self.add_bias_linear * (self._fc1_width + 2 * self.hidden_size)
        norms = 2 * self._norm(self.hidden_size + self.qk_layernorm * self.kv_channels)
        return self.layer_matrix_parameters + biases + norms

    @property
    def cross_query_parameters(self) -> int:
        """The weights of a cross-attention's query and output matmuls, on decoder positions."""
        width = self.num_attention_heads * self.kv_channels
        return 2 * width * self.hidden_size if self.encoder_num_layers else 0

    @property
    def cross_key_parameters(self) -> int:
        """The weights of its key and value matmul, which runs on the encoder's positions."""
        width = self.num_query_groups * self.kv_channels
        return 2 * width * self.hidden_size if self.encoder_num_layers else 0

    @property
    def cross_attention_parameters(self) -> int:
        """What a decoder layer has beyond `layer_parameters`: 0 where there is no encoder."""
        if not self.encoder_num_layers:
            return 0
        biases = self.add_qkv_bias * self._qkv_width + self.add_bias_linear * self.hidden_size
        norms = self._norm(self.hidden_size + 2 * self.qk_layernorm * self.kv_channels)
        return self.cross_query_parameters + self.cross_key_parameters + biases + norms

    def parameter_count(self, vocab_rows: int | None = None) -> int:
        """Count the weights, tied embeddings once. `vocab_rows` counts a padded vocabulary."""
        rows = (vocab_rows or self.vocab_size) * (1 + self.untie_embeddings_and_output_weights)
        if self.position_embedding_type == "learned_absolute":
            rows += self.max_position_embeddings
        layers = self.num_layers * self.layer_parameters
        layers += self.decoder_num_layers * self.cross_attention_parameters
        buckets = self.has_relative_bias * self.relative_attention_num_buckets
        per_stack = self._norm(self.hidden_size) + buckets * self.num_attention_heads
        return rows * self.hidden_size + layers + (2 if self.encoder_num_layers else 1) * per_stack

    def training_flops(
        self,
        tokens: int,
        targets: int,
        visible_pairs: int,
        encoder_tokens: int = 0,
        encoder_pairs: int = 0,
    ) -> int:
        """FLOPs of forward plus backward, on visible query-key pairs and scored positions only.

        `tokens` and `visible_pairs` are the decoder's, with the pairs of its cross-attention. A
        document with a prefix of p among n positions gives the encoder p and the decoder n - p + 1.
        """
        per_pair, matrices = (
            2 * self.num_attention_heads * self.kv_channels,
            self.layer_matrix_parameters,
        )
        encoder = encoder_tokens * matrices + encoder_pairs * per_pair
        decoder = tokens * (matrices + self.cross_query_parameters) + visible_pairs * per_pair
        decoder += encoder_tokens * self.cross_key_parameters
        layers = self.encoder_num_layers * encoder + self.decoder_num_layers * decoder
        return 6 * (layers + targets * self.vocab_size * self.hidden_size)

    @property
    def _qkv_width(self) -> int:
        return (self.num_attention_heads + 2 * self.num_query_groups) * self.kv_channels

    @property
    def _fc1_width(self) -> int:
        return self.ffn_hidden_size * (1 + self.is_gated)

    def _norm(self, width: int) -> int:
        return width * (2 if self.normalization == "LayerNorm" else 1)


SHAPE_FIELDS = tuple(field.name for field in fields(Shape))
SHAPE_OPTIONS = (*SHAPE_FIELDS, "decoder_num_layers")  # what a user may ask for
ENCODER_DECODER_FIELDS = SHAPE_FIELDS[SHAPE_FIELDS.index("encoder_num_layers") :]


def with_stack_sizes(asked: dict[str, Any], usual_layers: int) -> dict[str, Any]:
    """Turn `decoder_num_layers` among the `asked` fields into those that a `Shape` has.

    The sizes of both stacks decide `num_layers`. One alone leaves the other stack the rest of
    `num_layers`, or else of `usual_layers`.
    """
    asked = dict(asked)
    if (decoder := asked.pop("decoder_num_layers", None)) is None:
        return asked
    if asked.get("architecture") != ENCODER_DECODER:
        raise UsageError(f"--decoder-num-layers needs --architecture {ENCODER_DECODER}")
    encoder = asked.get("encoder_num_layers") or 0
    total = asked.get("num_layers", encoder + decoder if encoder else usual_layers)
    if total <= decoder or encoder not in (0, total - decoder):
        raise UsageError(
            f"--num-layers {total} counts both stacks, so it must be --decoder-num-layers "
            f"{decoder} plus the encoder's {encoder or 'one or more'}: change or drop one of them"
        )
    return asked | {"num_layers": total, "encoder_num_layers": total - decoder}
