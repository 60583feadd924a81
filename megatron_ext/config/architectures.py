"""What is known of each architecture without torch: its fields, its stacks and what it refuses.

The models themselves are in `megatron_ext.models`. One that is added there declares these facts in
its own class, and needs no entry here.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, ClassVar, NamedTuple

from megatron_ext.config.kernels import find_kernel
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import find_member

type Shape = Any  # a `config.shape.Shape`, whose module imports this one


class Stack(NamedTuple):
    """Transformer layers of one kind, which end in a norm. The stacks run one after the other."""

    name: str
    layers: int
    has_cross_attention: bool = False  # to the output of the stack before it
    # What each layer has beyond a standard one. Tensor parallelism is taken to shard both.
    extra_weights: int = 0  # of matmuls, so they count as parameters and as operations
    extra_activations: int = 0  # elements that it keeps of each position for the backward pass


class Share(NamedTuple):
    """The share of a micro-batch's positions that one stack has."""

    tokens: float = 1
    padded: float = 1  # with each row padded to the longest, as most kernels take them


class Work(NamedTuple):
    """A stack's mean work in one layer, as a multiple of a lone decoder's."""

    tokens: float = 1
    pairs: float = 1  # of queries and keys, with those of its cross-attention


class ArchitectureFacts:
    """The facts of one value of `--architecture`. The defaults are those of the decoder."""

    name: ClassVar[str]
    # A frozen dataclass that extends `Shape` by the architecture's own fields. Each has a default,
    # and is a number, a string or a bool. Its `metadata` holds options for its flag, like `help`.
    shape_class: ClassVar[Any] = None
    optional_fields: ClassVar[Sequence[str]] = ()  # those of `shape.OPTIONAL_FIELDS` that it reads
    # Each field that goes back to its default when the named size changes.
    depends_on: ClassVar[Mapping[str, str]] = {}
    has_relative_bias: ClassVar[bool] = False  # whether it can add one to its attention scores
    has_context_parallelism: ClassVar[bool] = True
    divides_rows: ClassVar[bool] = False  # whether each stack takes only a part of each row

    @classmethod
    def own_fields(cls) -> dict[str, Field[Any]]:
        """Return the fields that its `shape_class` adds to `Shape`, by name."""
        if cls.shape_class is None:
            return {}
        own = cls.shape_class.own_names()
        return {each.name: each for each in fields(cls.shape_class) if each.name in own}

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        """Add `--FIELD-NAME` for each own field. A bool also gets `--no-FIELD-NAME`."""
        for name, field in cls.own_fields().items():
            flag = f"--{name.replace('_', '-')}"
            if flag in parser._option_string_actions:  # architectures may share a field
                continue
            options: dict[str, Any] = {"help": f"of {cls.name} (default: {field.default})"}
            if isinstance(field.default, bool):
                options["action"] = argparse.BooleanOptionalAction
            elif field.default is not None:
                options["type"] = type(field.default)
            parser.add_argument(flag, default=field.default, **{**options, **field.metadata})

    @staticmethod
    def fields_from_options(options: dict[str, Any], usual_layers: int) -> dict[str, Any]:
        """Turn what a user asked for into fields of its shape. `usual_layers` is the preset's."""
        return options

    @staticmethod
    def derived_fields(shape: Shape) -> dict[str, Any]:
        """Return the values of fields that were left open. Raise `UsageError` for a bad shape."""
        return {}

    @staticmethod
    def layer_stacks(shape: Shape) -> tuple[Stack, ...]:
        """Return its stacks, which have `num_layers` layers in all. The last feeds the head."""
        return (Stack("decoder", shape.num_layers),)

    @staticmethod
    def extra_parameters(shape: Shape) -> int:
        """Count its own parameters outside the layers. Each rank of the last stage holds them."""
        return 0

    @staticmethod
    def extreme_shares(shape: Shape, rows: int) -> list[tuple[Share, ...]]:
        """List the divisions of a micro-batch among the stacks that may take the most memory."""
        return [(Share(),) * len(shape.stacks)]

    @staticmethod
    def mean_work(shape: Shape, rows: int, skips_padding: bool) -> tuple[Work, ...]:
        """Return each stack's work on `rows` rows, for a kernel that skips padding or not."""
        return (Work(),) * len(shape.stacks)

    @classmethod
    def refusals(cls, shape: Shape, cp: int, kernel: str) -> Iterator[str]:
        """Yield a message if it cannot run at this context-parallel size or with this kernel."""
        if cp > 1 and not cls.has_context_parallelism:
            yield f"--architecture {cls.name} has no --context-parallel-size: drop one of them"
        if shape.has_relative_bias and kernel != "auto" and not find_kernel(kernel).keeps_scores:
            yield f"--attention-kernel {kernel} adds no relative position bias: use auto"


class DecoderFacts(ArchitectureFacts):
    name = "decoder"
    optional_fields = ("draft_tokens", "draft_adapter_rank")


class EncoderDecoderFacts(ArchitectureFacts):
    name = "encoder-decoder"
    optional_fields = (
        "encoder_num_layers",
        "relative_attention_num_buckets",
        "relative_attention_max_distance",
        "relu",
        "geglu",
        "scale_attention",
        "scale_output",
        "decoder_start_token_id",
    )
    depends_on: ClassVar[Mapping[str, str]] = {
        "encoder_num_layers": "num_layers",
        "decoder_start_token_id": "vocab_size",
    }
    has_relative_bias = True
    has_context_parallelism = False
    divides_rows = True

    @staticmethod
    def fields_from_options(options: dict[str, Any], usual_layers: int) -> dict[str, Any]:
        """Turn `decoder_num_layers` into the fields that a shape has.

        The sizes of both stacks decide `num_layers`. One alone leaves the other stack the rest of
        `num_layers`, or else of `usual_layers`.
        """
        asked = dict(options)
        if (decoder := asked.pop("decoder_num_layers", None)) is None:
            return asked
        encoder = asked.get("encoder_num_layers") or 0
        total = asked.get("num_layers", encoder + decoder if encoder else usual_layers)
        if total <= decoder or encoder not in (0, total - decoder):
            raise UsageError(
                f"--num-layers {total} counts both stacks, so it must be --decoder-num-layers "
                f"{decoder} plus the encoder's {encoder or 'one or more'}: "
                "change or drop one of them"
            )
        return asked | {"num_layers": total, "encoder_num_layers": total - decoder}

    @staticmethod
    def derived_fields(shape: Shape) -> dict[str, Any]:
        total = shape.num_layers
        encoder = shape.encoder_num_layers or total // 2
        if not 1 <= encoder < total:
            raise UsageError(
                f"--num-layers {total} counts both stacks, and leaves {encoder} to the "
                f"encoder and {total - encoder} to the decoder: give each at least 1"
            )
        if shape.swiglu + shape.squared_relu + shape.relu + (shape.geglu or shape.openai_gelu) > 1:
            raise UsageError("choose one of swiglu, squared_relu, relu and a form of GELU")
        buckets, far = shape.relative_attention_num_buckets, shape.relative_attention_max_distance
        if buckets < 4 or far <= buckets // 2:
            raise UsageError(
                f"--relative-attention-num-buckets {buckets} must be at least 4, and under twice "
                f"--relative-attention-max-distance {far}"
            )
        if not 0 <= (shape.decoder_start_token_id or 0) < shape.vocab_size:
            raise UsageError(f"decoder_start_token_id must lie in [0, {shape.vocab_size})")
        return {"encoder_num_layers": encoder}

    @staticmethod
    def layer_stacks(shape: Shape) -> tuple[Stack, ...]:
        encoder = Stack("encoder", shape.encoder_num_layers)
        rest = shape.num_layers - encoder.layers
        return encoder, Stack("decoder", rest, has_cross_attention=True)

    @staticmethod
    def extreme_shares(shape: Shape, rows: int) -> list[tuple[Share, ...]]:
        """Give either stack all rows, or all but one. A long run meets each of these cases."""
        whole, nothing = Share(1, 1), Share(0, 0)
        cases: list[tuple[Share, ...]] = [(whole, nothing), (nothing, whole)]
        if rows > 1:
            few, most = Share(1 / rows, 1), Share(1 - 1 / rows, 1)
            cases += [(few, most), (most, few)]
        return cases

    @staticmethod
    def mean_work(shape: Shape, rows: int, skips_padding: bool) -> tuple[Work, ...]:
        """Give each stack half of the positions and of the pairs, as a uniform prefix does."""
        if skips_padding:
            return Work(1 / 2, 1 / 2), Work(1 / 2, 1 / 2)
        padded = rows / (rows + 2)  # the mean square of the longest of that many uniform lengths
        return Work(1 / 2, padded), Work(1 / 2, 2 * padded)

    @classmethod
    def refusals(cls, shape: Shape, cp: int, kernel: str) -> Iterator[str]:
        if cp > 1:
            yield "an encoder-decoder has no --context-parallel-size: drop one of them"
        if kernel != "auto" and find_kernel(kernel).compiles_for_each_length:
            yield f"an encoder-decoder has no --attention-kernel {kernel}: drop one of them"
        else:
            yield from super().refusals(shape, 1, kernel)


BUILT_IN_ARCHITECTURES: dict[str, type[ArchitectureFacts]] = {
    facts.name: facts for facts in (DecoderFacts, EncoderDecoderFacts)
}


def find_architecture(name: str) -> type[ArchitectureFacts]:
    """Return an architecture's facts. Only one that is not built in makes this import torch."""
    seam = "megatron_ext.models.architecture:architectures"
    return find_member("architecture", name, BUILT_IN_ARCHITECTURES, seam)
