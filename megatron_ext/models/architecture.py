"""The base class of every model. A subclass in a new file of this package is a new architecture."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch.distributed import distributed_c10d

from megatron_ext.checkpoint.origin import Origin
from megatron_ext.config.architectures import ArchitectureFacts
from megatron_ext.config.shape import Shape
from megatron_ext.models.attention import KeyValueCache, SpanAttention
from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.registry import members


class Architecture(torch.nn.Module, ArchitectureFacts, ABC):
    """One pipeline chunk of a model, or the whole of it, with its weights not filled yet.

    A subclass is also one of Megatron's models. It is built as `(config, shape, attention_kernel,
    make_vocab_size_divisible_by, **stage)` and called as `(tokens, position_ids, spans, labels=,
    loss_mask=)`, and sets `shape`, and `placements` from `locate_parameters`. It overrides those of
    the `ArchitectureFacts` in which it differs from the decoder.
    """

    any_length: ClassVar[bool] = False  # whether its layers' inputs differ in size between batches
    shape: Shape
    placements: dict[str, Any]
    objective: Objective = PrefixLM()  # what it was trained with
    end_token_id: int | None = None  # where generation stops
    origin: Origin | None = None  # if it descends from an imported model, with further end tokens

    # Megatron's model sets these.
    config: Any
    pg_collection: Any
    pre_process: bool
    post_process: bool
    vocab_size: int  # with padding
    max_sequence_length: int
    rotary_pos_emb: Any
    set_input_tensor: Callable[..., None]

    @staticmethod
    def parameter_count(shape: Shape) -> int:
        """Count the parameters for the run's summary. The planner counts from the facts alone."""
        return shape.parameter_count()

    @staticmethod
    @abstractmethod
    def training_flops(shape: Shape, spans: torch.Tensor, loss_mask: torch.Tensor) -> int:
        """Count a micro-batch's FLOPs of forward plus backward, of the work that is really done."""

    @staticmethod
    def attention_spans(spans: torch.Tensor) -> list[torch.Tensor]:
        """Return the masks, each `[b, s, 2]`, that its kernels meet. Start-up times those."""
        return [spans]

    @staticmethod
    def check_objective(objective: Objective) -> None:
        """Raise `UsageError` for an objective whose samples it cannot learn from."""

    @staticmethod
    def check_config(config: Any) -> None:
        """Raise `UsageError` for a setting of Megatron's `TransformerConfig` that it lacks."""

    @contextmanager
    def decoding(self, capacity: int) -> Iterator[None]:
        """Keep keys and values, so that each call takes only the positions after the last one's."""
        layers = [module for module in self.modules() if isinstance(module, SpanAttention)]
        try:
            for layer in layers:
                layer.cache = KeyValueCache(capacity)
            yield
        finally:
            for layer in layers:
                layer.cache = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the weights and the configuration, and share the process groups."""
        memo.update({id(group): group for group in distributed_c10d._world.pg_map})
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        # torch drops a parameter's attributes, by which Megatron knows how it is sharded.
        for source, target in zip(self.parameters(), twin.parameters(), strict=True):
            vars(target).update({k: v for k, v in vars(source).items() if isinstance(v, int)})
        return twin


def architectures() -> dict[str, Any]:
    """Return every model class of this package, by its name."""
    return members(Architecture)


def model_class(shape: Shape) -> Any:
    """Return the class that builds a model of this shape."""
    return architectures()[shape.architecture]
