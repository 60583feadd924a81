"""A model's shape, and its parameter and operation counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NoReturn, Self

from megatron_ext.config.architectures import (
    BUILT_IN_ARCHITECTURES,
    ArchitectureFacts,
    Stack,
    find_architecture,
)
from megatron_ext.util.errors import UsageError, did_you_mean

GPT2_VOCAB_SIZE = 50257
DEFAULT_ARCHITECTURE = "decoder"
DRAFT_FIELDS = ("draft_tokens", "draft_adapter_rank")
POSITIONS_PER_ANCHOR = 8  # of a row, by default


def anchor_count(asked: int | None, seq_length: int) -> int:
    """Return `--draft-anchors`, or its default for rows of this length."""
    return asked or max(1, seq_length // POSITIONS_PER_ANCHOR)


@dataclass(frozen=True)
class Shape:
    """Everything that decides which function a set of weights computes.

    The names are those of Megatron's flags. A size of 0 is derived as Megatron derives it. An
    architecture with fields of its own extends this class, and `from_fields` builds either kind.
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
    architecture: str = DEFAULT_ARCHITECTURE
    # The rest keep their defaults, unless the architecture lists them in its `optional_fields`.
    encoder_num_layers: int = 0  # of `num_layers`, which counts both stacks; by default half
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    relu: bool = False
    geglu: bool = False  # gated GELU, which `openai_gelu` makes the tanh form
    scale_attention: bool = True  # the scores, by kv_channels ** -0.5
    scale_output: bool = False  # the output layer's input, by hidden_size ** -0.5
    decoder_start_token_id: int | None = None  # None starts from the prefix's last token
    draft_tokens: int = 0  # that it can propose beyond the next one
    draft_adapter_rank: int = 0  # above 0, the drafter has adapters and all else is frozen

    @staticmethod
    def from_fields(values: Mapping[str, Any]) -> Shape:
        """Build the shape of any architecture from its fields, as `as_fields` gives them."""
        facts = find_architecture(values.get("architecture", DEFAULT_ARCHITECTURE))
        kind = facts.shape_class or Shape
        known = kind.__dataclass_fields__
        for name in values:
            if name not in known and values[name] is not None:
                _refuse_foreign_field(name, values[name], facts)
        return kind(**{name: value for name, value in values.items() if name in known})

    @classmethod
    def own_names(cls) -> tuple[str, ...]:
        """Name the fields that this class adds to those of `Shape`."""
        return tuple(each.name for each in fields(cls) if each.name not in SHAPE_FIELDS)

    def as_fields(self) -> dict[str, Any]:
        """Return every field by name, with the architecture's own."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def fields_in_use(self) -> dict[str, Any]:
        """Return the fields, without the optional ones that this architecture does not read."""
        unread = set(OPTIONAL_FIELDS).difference(self.facts.optional_fields)
        return {name: value for name, value in self.as_fields().items() if name not in unread}

    def resized(self, **sizes: Any) -> Self:
        """Return a copy with other sizes, in which the fields that depend on them start anew."""
        stale = [name for name, size in self.facts.depends_on.items() if size in sizes]
        return replace(self, **{name: getattr(type(self), name) for name in stale} | sizes)

    def without_drafter(self) -> Self:
        return replace(self, draft_tokens=0, draft_adapter_rank=0)

    @cached_property
    def facts(self) -> type[ArchitectureFacts]:
        return find_architecture(self.architecture)

    @cached_property
    def stacks(self) -> tuple[Stack, ...]:
        return self.facts.layer_stacks(self)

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
        for name in DRAFT_FIELDS:
            if getattr(self, name):
                self._require_positive(name)
        if self.draft_adapter_rank and not self.draft_tokens:
            raise UsageError("--draft-adapter-rank needs --draft-tokens")
        self._settle_architecture()

    def _settle_architecture(self) -> None:
        """Refuse the fields that the architecture does not read, and let it derive its own."""
        facts = self.facts
        if type(self) is not (facts.shape_class or Shape):
            raise TypeError(f"build the shape of {facts.name} with Shape.from_fields")
        for name in OPTIONAL_FIELDS:
            if name not in facts.optional_fields and getattr(self, name) != getattr(Shape, name):
                _refuse_foreign_field(name, getattr(self, name), facts)
        if self.has_relative_bias and not facts.has_relative_bias:
            able = [name for name, each in BUILT_IN_ARCHITECTURES.items() if each.has_relative_bias]
            raise UsageError(
                f"position-embedding-type relative needs --architecture {' or '.join(able)}"
            )
        for name, value in facts.derived_fields(self).items():
            object.__setattr__(self, name, value)
        for name in self.own_names():  # anything else would come back from a manifest changed
            if not isinstance(value := getattr(self, name), int | float | str | None):
                raise UsageError(f"{name} must be a number, a string or a bool, not {value!r}")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{name} must be a positive integer, not {value!r}")

    @property
    def decoder_num_layers(self) -> int:
        return self.stacks[-1].layers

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
        """Count the weights of a standard layer's four matmuls."""
        attention = self._qkv_width + self.num_attention_heads * self.kv_channels
        return self.hidden_size * (attention + self._fc1_width + self.ffn_hidden_size)

    @property
    def layer_parameters(self) -> int:
        """Count a standard layer's parameters."""
        biases = self._qkv_width if self.add_qkv_bias else 0
        if self.add_bias_linear:
            biases += self._fc1_width + 2 * self.hidden_size
        norms = 2 * self._norm(self.hidden_size + self._qk_norm_width)
        return self.layer_matrix_parameters + biases + norms

    def added_parameters(self, stack: Stack) -> int:
        """Count what a layer of this stack has beyond `layer_parameters`."""
        if not stack.has_cross_attention:
            return stack.extra_weights
        biases = self._qkv_width if self.add_qkv_bias else 0
        if self.add_bias_linear:
            biases += self.hidden_size
        norms = self._norm(self.hidden_size + 2 * self._qk_norm_width)
        return stack.extra_weights + self._query_weights + self._key_weights + biases + norms

    @property
    def drafter_parameters(self) -> int:
        """Count the mask token's embeddings, and the drafter's adapters."""
        adapters = self.adapter_parameters(self.draft_adapter_rank)
        return self.draft_tokens * self.hidden_size + adapters

    def adapter_parameters(self, rank: int) -> int:
        """Count the weights of low-rank adapters on all matmuls of the layers."""
        attention = self._qkv_width + self.num_attention_heads * self.kv_channels
        sides = 4 * self.hidden_size + attention + self._fc1_width + self.ffn_hidden_size
        crossing = sum(stack.layers for stack in self.stacks if stack.has_cross_attention)
        return rank * (self.num_layers * sides + crossing * (3 * self.hidden_size + attention))

    def embedding_parameters(self, vocab_rows: int | None = None) -> int:
        """Count the embeddings and the output layer. `vocab_rows` counts a padded vocabulary."""
        rows = vocab_rows or self.vocab_size
        if self.untie_embeddings_and_output_weights:
            rows *= 2
        if self.position_embedding_type == "learned_absolute":
            rows += self.max_position_embeddings
        return rows * self.hidden_size

    def parameter_count(self, vocab_rows: int | None = None) -> int:
        """Count the weights, tied embeddings once. `vocab_rows` counts a padded vocabulary."""
        count = self.embedding_parameters(vocab_rows) + self.facts.extra_parameters(self)
        count += self.drafter_parameters
        for stack in self.stacks:
            count += stack.layers * (self.layer_parameters + self.added_parameters(stack))
            count += self._norm(self.hidden_size)
            if self.has_relative_bias:
                count += self.relative_attention_num_buckets * self.num_attention_heads
        return count

    def training_flops(
        self,
        tokens: int,
        targets: int,
        visible_pairs: int,
        context_tokens: int | None = None,
        context_pairs: int | None = None,
    ) -> int:
        """Count the FLOPs of forward plus backward, on visible pairs and scored positions only.

        `tokens` and `visible_pairs` are the last stack's, with the pairs of its cross-attention.
        The stacks before it have as many, unless `context_tokens` and `context_pairs` are given.
        """
        context_tokens = tokens if context_tokens is None else context_tokens
        context_pairs = visible_pairs if context_pairs is None else context_pairs
        work = [(context_tokens, context_pairs)] * (len(self.stacks) - 1)
        work.append((tokens, visible_pairs))
        total = targets * self.vocab_size * self.hidden_size
        for stack, (positions, pairs) in zip(self.stacks, work, strict=True):
            layer = positions * (self.layer_matrix_parameters + stack.extra_weights)
            layer += pairs * 2 * self.num_attention_heads * self.kv_channels
            if stack.has_cross_attention:
                layer += positions * self._query_weights + context_tokens * self._key_weights
            total += stack.layers * layer
        return 6 * total

    @property
    def _query_weights(self) -> int:
        """Count the weights of an attention's query and output matmuls."""
        return 2 * self.num_attention_heads * self.kv_channels * self.hidden_size

    @property
    def _key_weights(self) -> int:
        """Count the weights of an attention's key and value matmuls."""
        return 2 * self.num_query_groups * self.kv_channels * self.hidden_size

    @property
    def _qk_norm_width(self) -> int:
        return self.kv_channels if self.qk_layernorm else 0

    @property
    def _qkv_width(self) -> int:
        return (self.num_attention_heads + 2 * self.num_query_groups) * self.kv_channels

    @property
    def _fc1_width(self) -> int:
        return self.ffn_hidden_size * (2 if self.is_gated else 1)

    def _norm(self, width: int) -> int:
        return width * (2 if self.normalization == "LayerNorm" else 1)


SHAPE_FIELDS = tuple(field.name for field in fields(Shape))
OPTIONAL_FIELDS = SHAPE_FIELDS[SHAPE_FIELDS.index("architecture") + 1 :]
SHAPE_OPTIONS = (*SHAPE_FIELDS, "decoder_num_layers")  # what a user may ask of any architecture


def shape_options() -> tuple[str, ...]:
    """Name all that a user may ask for, with the own fields of each architecture that is loaded.

    So a flag of one architecture reaches the shape of another, which refuses it by name.
    """
    own = [name for facts in _loaded(ArchitectureFacts) for name in facts.own_fields()]
    return tuple(dict.fromkeys([*SHAPE_OPTIONS, *own]))


def _loaded(base: type[ArchitectureFacts]) -> list[type[ArchitectureFacts]]:
    """List the subclasses of `base`, at any depth."""
    return [each for child in base.__subclasses__() for each in (child, *_loaded(child))]


def _refuse_foreign_field(name: str, value: Any, facts: type[ArchitectureFacts]) -> NoReturn:
    """Say which architecture reads a field that the one with these `facts` does not."""
    spelt, field = f"{name.replace('_', '-')} {value}", name
    if name == "decoder_num_layers":
        spelt, field = "--decoder-num-layers", "encoder_num_layers"
    owners = dict.fromkeys(
        each.name
        for each in _loaded(ArchitectureFacts)
        if "name" in vars(each) and field in (*each.optional_fields, *each.own_fields())
    )
    if owners:
        raise UsageError(f"{spelt} needs --architecture {' or '.join(owners)}")
    hint = did_you_mean(name, [*SHAPE_FIELDS, *facts.own_fields()])
    raise UsageError(f"--architecture {facts.name} has no field {name!r}{hint}")
