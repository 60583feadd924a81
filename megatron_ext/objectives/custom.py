"""A user's own objective follows a public protocol, which `Custom` adapts to the seam."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from megatron_ext.masks import Batch
from megatron_ext.objectives.base import Objective, stored
from megatron_ext.objectives.checks import SampleError, check_form, check_leaks, split_samples
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError


class Row(NamedTuple):
    """A row holds all that one sample is made from."""

    tokens: torch.Tensor  # int64 [length + 1 + extra_tokens], of running text
    length: int  # the positions that the sample must have
    random: random.Random  # seeded for this sample, and the only randomness that it may use
    eod_id: int
    special_ids: Mapping[str, int]  # of the objective's `special_tokens`


class CustomObjective(Protocol):
    """This is the protocol of the object that `main(objective=...)` takes.

    Three attributes are optional. `special_tokens` lists names to find in the tokenizer or add to
    it. `extra_tokens` says how many more tokens than `length + 1` a row should have, or how many
    fewer if it is negative. `block_size` says how far ahead a label lies, unless the sample
    declares that with `Batch.with_label_places`.

    A dataclass's fields, or else a `settings` mapping, must not change at a resume.
    """

    @property
    def name(self) -> str: ...

    def sample(self, row: Row) -> Batch:
        """Make a batch of one row. Its `loss_mask` may hold any weights from 0 up."""


@dataclass(frozen=True)
class Custom(Objective):
    """This objective runs a user's own, and checks every sample that it makes.

    A checkpoint keeps its name and settings, which is enough to generate, but not its code.
    """

    name = "custom"
    is_selectable = False
    trial_samples = 32

    title: str = stored("custom_name", "")
    settings: str = stored("custom_settings", "")
    block_size: int = stored("block_size", 1)
    extra_tokens: int = stored("extra_tokens", 0)
    special_ids: Mapping[str, int] = stored("special_ids", dict)
    own: Any = field(default=None, compare=False)

    @classmethod
    def adapt(cls, own: CustomObjective) -> Custom:
        """Wrap a user's object, and refuse one that does not follow `CustomObjective`."""
        name = getattr(own, "name", None)
        if isinstance(own, type) or not callable(getattr(own, "sample", None)):
            raise UsageError(f"objective={own!r} must be an instance with a method sample(row)")
        if not (name and isinstance(name, str)):
            raise UsageError(f"objective={own!r} needs a string as its `name`, for the checkpoint")
        block, extra = getattr(own, "block_size", 1), getattr(own, "extra_tokens", 0)
        if not (isinstance(block, int) and isinstance(extra, int) and block >= 1):
            raise UsageError(f"give {name} a whole extra_tokens, and a whole block_size from 1")
        names = getattr(own, "special_tokens", ())
        if isinstance(names, str) or not all(each and isinstance(each, str) for each in names):
            raise UsageError(f"the special_tokens of {name} must be a list of names, not {names!r}")
        settings = _describe_settings(own)
        return cls(title=name, settings=settings, block_size=block, extra_tokens=extra, own=own)

    def special_tokens(self, length: int) -> list[str]:
        return list(getattr(self.own, "special_tokens", ()))

    def row_length(self, length: int) -> int:
        if length + self.extra_tokens < 1:
            raise UsageError(f"{self.title} needs --seq-length {1 - self.extra_tokens} or more")
        return length + 1 + self.extra_tokens

    def samples(self, rows: torch.Tensor, length: int, seed: int, indices: Sequence[int]) -> Batch:
        assert self.eod_id is not None
        samples = []
        for tokens, index in zip(rows, indices, strict=True):
            generator = random.Random(f"{seed}/{index}")
            row = Row(tokens, length, generator, self.eod_id, self.special_ids)
            samples.append(self._checked(self.own.sample(row), length))
        return Batch(*map(torch.stack, zip(*samples, strict=True)))

    def _checked(self, batch: Batch, length: int) -> Batch:
        is_batch = isinstance(batch, Batch) and all(map(torch.is_tensor, batch))
        if not is_batch or any(each.shape[:1] != (1,) for each in batch):
            raise SampleError(
                f"the {self.title} objective must return a megatron_ext.masks.Batch of one row, "
                "as `build_batch(tokens[None], [prefix_length])` does"
            )
        (sample,) = split_samples(batch, self.title)
        check_form(sample, length, self.title)
        check_leaks(sample, self.block_size, self.title)
        return sample

    def for_evaluation(self, prefix_length: int | str | None) -> Objective:
        """Score running text with a prefix, since the code that made the samples is not here."""
        return PrefixLM(block_size=self.block_size).for_evaluation(prefix_length)

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.title} (custom)", self.settings]))


def _describe_settings(own: Any) -> str:
    settings = getattr(own, "settings", {})
    if dataclasses.is_dataclass(own):
        settings = {each.name: getattr(own, each.name) for each in dataclasses.fields(own)}
    if not isinstance(settings, Mapping):
        raise UsageError(f"the settings of {own.name} must be a mapping, not {settings!r}")
    # Other values print differently in each process, as a function's address or a set's order does.
    plain = {key: value for key, value in settings.items() if key != "name" and _is_plain(value)}
    return ", ".join(f"{key} {value!r}" for key, value in plain.items())


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
