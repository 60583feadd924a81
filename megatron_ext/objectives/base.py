"""The objective seam: from a corpus's tokens to samples, and from a prompt to its mask."""

from __future__ import annotations

import argparse
import dataclasses
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

from megatron_ext.masks import Batch, PrefixLengths, build_batch
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import members


def option(flag: str, default: Any, **argument: Any) -> Any:
    """Declare a field that a training flag sets. `argument` goes to `add_argument`; without it
    the flag is one of Megatron's. Checkpoints store the value under the flag's name."""
    stored_as = flag.removeprefix("--").replace("-", "_")
    return dataclasses.field(default=default, metadata={"key": stored_as, "argument": argument})


@dataclasses.dataclass(frozen=True)
class Objective(ABC):
    """What a run trains on. A subclass is a frozen dataclass with a `name` and its `option`s."""

    name: ClassVar[str]
    block_size = 1  # tokens predicted in one step
    # The token that ends a document, or None where the objective treats it like any other.
    eod_id: int | None = dataclasses.field(default=None, kw_only=True, metadata={"key": "eod_id"})

    @abstractmethod
    def samples(self, rows: torch.Tensor, length: int, seed: int, indices: Sequence[int]) -> Batch:
        """Turn each of `rows`, `[b, row_length(length)]`, into a sample of `length` positions.
        Whatever is random in one must come from `sample_random(seed, index)`.
        Evaluation's last row may have any smaller `length`."""

    def row_length(self, length: int) -> int:
        """The tokens of the corpus that a sample of `length` positions takes."""
        return length + 1

    @property
    def splitting_id(self) -> int | None:
        """The token after which attention starts afresh, as a prompt's last document does."""
        return None

    @property
    def stop_ids(self) -> set[int | None]:
        """The tokens that end a continuation, besides the model's end token."""
        return {self.splitting_id}

    @property
    def predicts_after_end(self) -> bool:
        """Whether what follows an end token is scored, so that end tokens may pad a prompt."""
        return self.splitting_id is None

    def prompt_prefix(self, prompt_length: int) -> int:
        """How much of a prompt a model trained this way reads in both directions."""
        return max(prompt_length, self.block_size)

    def batch(self, rows: torch.Tensor, prefixes: PrefixLengths) -> Batch:
        """Apply the training mask to given rows and prefixes. Generation and lm-eval call it."""
        return build_batch(rows, prefixes, self.block_size, self.splitting_id)

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        """The objective that `sagpt eval` scores, given its `--prefix-length`."""
        if prefix_length is not None:
            raise UsageError(f"--prefix-length does not apply to the {self.name} objective")
        return self

    @classmethod
    def from_flags(cls, values: Mapping[str, Any], eod_id: int, length: int) -> Self:
        """Build it from the training flags' values, for samples of `length` positions."""
        return cls.from_record({**values, "eod_id": eod_id})

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        keys = {field.name: field.metadata["key"] for field in dataclasses.fields(cls)}
        return cls(**{name: record[key] for name, key in keys.items() if key in record})

    def record(self) -> dict[str, Any]:
        """Its settings as a checkpoint stores them."""
        fields = dataclasses.fields(self)
        return {field.metadata["key"]: getattr(self, field.name) for field in fields}

    def __str__(self) -> str:
        settings = (f"{key} {value}" for key, value in self.record().items() if key != "eod_id")
        return ", ".join([self.name, *settings]).replace("_", " ")


def sample_random(seed: int, index: int) -> Callable[[], float]:
    """A stream of numbers in [0, 1) for one sample, the same in every layout and process."""
    # Python promises the same stream from `random()` in every version; NumPy does not.
    return random.Random(f"{seed}/{index}").random


def find_objective(name: str) -> type[Objective]:
    known = members(Objective)
    if name not in known:
        raise UsageError(f"unknown objective {name!r}: this release has {', '.join(known)}")
    return known[name]


def add_objective_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--objective` and every objective's options."""
    known = members(Objective)
    parser.add_argument("--objective", choices=known, default="prefix", help="default: prefix")
    options = {
        f.metadata["key"]: f for each in known.values() for f in dataclasses.fields(each)[1:]
    }
    for key, field in options.items():
        if argument := field.metadata["argument"]:
            parser.add_argument(f"--{key.replace('_', '-')}", default=field.default, **argument)


def objective_flags() -> dict[str, list[str]]:
    """For each option's stored name, the objectives that take it."""
    takers: dict[str, list[str]] = {}
    for name, objective in members(Objective).items():
        for field in dataclasses.fields(objective)[1:]:  # after `eod_id`
            takers.setdefault(field.metadata["key"], []).append(name)
    return takers
