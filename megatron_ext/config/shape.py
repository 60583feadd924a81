"""A model's shape, and the decoder's parameter and operation counts."""

from __future__ import annotations

from dataclasses import dataclass, fields

from megatron_ext.util.errors import UsageError

GPT2_VOCAB_SIZE = 50257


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

    def __post_init__(self) -> None:
        self._require_positive("num_layers", "hidden_size", "num_attention_heads", "vocab_size")
        hidden, heads = self.hidden_size, self.num_attention_heads
        if not self.kv_channels and hidden % heads:
            raise UsageError(f"num_attention_heads ({heads}) must divide hidden_size ({hidden})")
        derived = {
            "ffn_hidden_size": max(64, hidden * 8 // 3 // 64 * 64) if self.swiglu else 4 * hidden,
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
        if self.position_embedding_type not in ("learned_absolute", "rope", "none"):
            raise UsageError(
                f"position_embedding_type {self.position_embedding_type!r} is not supported: "
                "use learned_absolute, rope or none"
            )

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{name} must be a positive integer, not {value!r}")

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

    def parameter_count(self, vocab_rows: int | None = None) -> int:
        """Count the weights, tied embeddings once. `vocab_rows` counts a padded vocabulary."""
        rows = (vocab_rows or self.vocab_size) * (1 + self.untie_embeddings_and_output_weights)
        if self.position_embedding_type == "learned_absolute":
            rows += self.max_position_embeddings
        layers = self.num_layers * self.layer_parameters
        return rows * self.hidden_size + layers + self._norm(self.hidden_size)

    def training_flops(self, tokens: int, targets: int, visible_pairs: int) -> int:
        """FLOPs of forward plus backward, on visible query-key pairs and scored positions only."""
        attention = 2 * visible_pairs * self.num_attention_heads * self.kv_channels
        layers = self.num_layers * (tokens * self.layer_matrix_parameters + attention)
        return 6 * (layers + targets * self.vocab_size * self.hidden_size)

    @property
    def _qkv_width(self) -> int:
        return (self.num_attention_heads + 2 * self.num_query_groups) * self.kv_channels

    @property
    def _fc1_width(self) -> int:
        return self.ffn_hidden_size * (1 + self.swiglu)

    def _norm(self, width: int) -> int:
        return width * (2 if self.normalization == "LayerNorm" else 1)


SHAPE_FIELDS = tuple(field.name for field in fields(Shape))
