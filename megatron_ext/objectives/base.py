"""An objective turns a corpus's tokens into samples, and gives a prompt its mask."""

from __future__ import annotations

import argparse
import dataclasses
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self, cast

import torch

from megatron_ext.masks import Batch, PrefixLengths, build_batch
from megatron_ext.util.errors import UsageError
from megatron_ext.util.registry import members


def option(flag: str, default: Any, **argument: Any) -> Any:
    """Declare a field that a training flag sets.

    `argument` goes to `add_argument`. Without it, the flag is one of Megatron's. Checkpoints store
    the value under the flag's name.
    """
    stored_as = flag.removeprefix("--").replace("-", "_")
    return dataclasses.field(default=default, metadata={"key": stored_as, "argument": argument})


def stored(key: str, default: Any) -> Any:
    """Declare a field that checkpoints store and no flag sets. `default` may be a factory."""
    factory = default if callable(default) else lambda: default
    return dataclasses.field(default_factory=factory, kw_only=True, metadata={"key": key})


@dataclasses.dataclass(frozen=True)
class Objective(ABC):
    """An objective decides what a run trains on.

    A subclass is a frozen dataclass with a `name`, and an `option` for each of its flags.
    """

    name: ClassVar[str]
    reads_pairs: ClassVar[bool] = False  # then each row is a `documents.Documents`
    continues_text: ClassVar[bool] = False  # its prompts are the beginnings of plain texts
    is_selectable: ClassVar[bool] = True  # by `--objective`
    min_length: ClassVar[int] = 1  # of a sample
    trial_samples: ClassVar[int] = 1  # made and checked before a run starts
    # A subclass may make fields of these.
    block_size = 1  # tokens predicted in one step
    chat = False  # whether prompts went through the tokenizer's chat template
    special_ids = cast(Mapping[str, int], MappingProxyType({}))  # of its `special_tokens`
    # The token that ends a document, or None where the objective treats it like any other.
    eod_id: int | None = dataclasses.field(default=None, kw_only=True, metadata={"key": "eod_id"})

    @abstractmethod
    def samples(self, rows: Any, length: int, seed: int, indices: Sequence[int]) -> Batch:
        """Turn each of `rows`, `[b, row_length(length)]`, into a sample of `length` positions.

        Whatever is random in a sample must come from `sample_random(seed, index)`. Evaluation's
        last row may have any smaller `length`, down to `min_length`. The loss is the mean of the
        tokens' losses, weighted by `loss_mask`. Where a label does not lie `block_size` positions
        further on, `Batch.with_label_places` tells the leak check where it does.
        """

    def special_tokens(self, length: int) -> list[str]:
        """List the tokens that samples of `length` need. Any that the tokenizer lacks are added."""
        return []

    @property
    def loss_groups(self) -> Sequence[str]:
        """Name the kinds of sample whose losses are also logged separately."""
        return ()

    def group_rows(self, batch: Batch) -> torch.Tensor:
        """Tell which of the `loss_groups` each row belongs to, as booleans `[b, groups]`."""
        return torch.zeros(len(batch.tokens), 0, dtype=torch.bool)

    def group_positions(self, batch: Batch) -> torch.Tensor:
        """Tell the same of each position, as `[b, s, groups]`. By default it is its row's."""
        return self.group_rows(batch)[:, None].expand(-1, batch.tokens.shape[1], -1)

    def label_sources(self, batch: Batch) -> torch.Tensor | None:
        """Return, for each position that learns the model's first choice at another, that one.

        The result is int64 `[b, s]` with -1 elsewhere, or None if all positions learn their labels.
        """
        return None

    def positions(self, length: int) -> int:
        """Count the positions of a sample at a `--seq-length` of `length`, with any drafts."""
        return length

    def row_length(self, length: int) -> int:
        """Count the tokens of the corpus that a sample of `length` positions takes."""
        return length + 1

    @property
    def splitting_id(self) -> int | None:
        """Return the token after which attention starts afresh, in a prompt as in training."""
        return None

    @property
    def stop_ids(self) -> set[int | None]:
        """Return the tokens that end a continuation, besides the model's end token."""
        return {self.splitting_id}

    @property
    def predicts_after_end(self) -> bool:
        """Tell whether what follows an end token is scored. If so, end tokens may pad a prompt."""
        return self.splitting_id is None

    def prompt(self, ids: list[int]) -> list[int]:
        """Frame a user's prompt as the prefixes of training were."""
        return ids

    @property
    def answer_start(self) -> list[int]:
        """Return the tokens that a model trained this way writes before an answer."""
        return []

    def prompt_prefix(self, prompt_length: int) -> int:
        """Count the tokens of a prompt that a model trained this way reads in both directions."""
        return max(prompt_length, self.block_size)

    def batch(self, rows: torch.Tensor, prefixes: PrefixLengths) -> Batch:
        """Apply the mask to given rows and prefixes, in training, generation and lm-eval."""
        return build_batch(rows, prefixes, self.block_size, self.splitting_id)

    def causal(self) -> Objective | None:
        """Return the objective without its prefixes, or None if `--prefix-from` cannot apply."""
        return None

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        """Return the objective that `sagpt eval` scores, given its `--prefix-length`."""
        if prefix_length is not None:
            raise UsageError(f"--prefix-length does not apply to the {self.name} objective")
        return self

    @classmethod
    def from_flags(cls, values: Mapping[str, Any], eod_id: int, length: int) -> Self:
        """Build it from the training flags' values, for samples of `length` positions."""
        if length < cls.min_length:
            raise UsageError(f"--objective {cls.name} needs --seq-length {cls.min_length} or more")
        return cls.from_record({**values, "eod_id": eod_id})

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Build it from the settings that a checkpoint stores."""
        keys = {field.name: field.metadata["key"] for field in _fields(cls, "key")}
        return cls(**{name: record[key] for name, key in keys.items() if key in record})

    def record(self) -> dict[str, Any]:
        """Return its settings as a checkpoint stores them."""
        return {field.metadata["key"]: getattr(self, field.name) for field in _fields(self, "key")}

    def __str__(self) -> str:
        settings = (f"{key} {value}" for key, value in self.record().items() if key != "eod_id")
        return ", ".join([self.name, *settings]).replace("_", " ")


def sample_random(seed: int, index: int) -> Callable[[], float]:
    """Return a source of numbers in [0, 1) for one sample, the same in every layout and process."""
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
    parser.add_argument(
        "--objective",
        choices=[name for name, each in known.items() if each.is_selectable],
        default="prefix",
        help="default: prefix, or pairs on a corpus of pairs",
    )
    fields = (field for each in known.values() for field in _fields(each, "argument"))
    options = {field.metadata["key"]: field for field in fields if field.metadata["argument"]}
    for key, field in options.items():
        flag = f"--{key.replace('_', '-')}"
        parser.add_argument(flag, default=field.default, **field.metadata["argument"])


def objective_flags() -> dict[str, list[str]]:
    """Map each option's stored name to the objectives that take it."""
    takers: dict[str, list[str]] = {}
    for name, objective in members(Objective).items():
        for field in _fields(objective, "argument"):
            takers.setdefault(field.metadata["key"], []).append(name)
    return takers


def _fields(objective: Any, having: str) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(objective) if having in field.metadata]
