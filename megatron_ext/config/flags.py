"""A parsed command line: the value of every flag, and which ones the user gave."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NoReturn

from megatron_ext.config.old_flags import translate
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class Flags:
    """The value of every flag, as an attribute under Megatron's name, and which ones were given."""

    values: Mapping[str, Any]
    given: Mapping[str, str]  # from the stored name to the flag as typed
    defaults: Mapping[str, Any]  # the parser's
    repeated: tuple[str, ...] = ()  # given twice, with different values
    notes: tuple[str, ...] = ()  # on old flags that were translated
    own_objective: Any = None  # the `Custom` objective that was passed to `main`

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["values"][name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def precision(self) -> str:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    def chosen(self, *names: str) -> dict[str, Any]:
        """Return the values of those of `names` that the user gave."""
        return {name: self.values[name] for name in names if name in self.given}

    def typed(self) -> dict[str, str]:
        """Return each given flag as it was spelt, with its value as text."""
        values = {flag: self.values[name] for name, flag in self.given.items()}
        words = {flag: each if isinstance(each, list) else [each] for flag, each in values.items()}
        return {flag: " ".join(map(str, each)) for flag, each in words.items()}

    def filled(self, defaults: Mapping[str, Any], decided: Mapping[str, Any]) -> Flags:
        """Return a copy in which `defaults` yield to the given flags, and `decided` do not."""
        values = {**self.values, **defaults, **self.chosen(*defaults), **decided}
        return replace(self, values=MappingProxyType(values))

    def without(self, *names: str) -> Flags:
        """Return a copy in which these flags were not given."""
        defaults = {name: self.defaults.get(name) for name in names}
        given = {name: flag for name, flag in self.given.items() if name not in names}
        return replace(self.filled({}, defaults), given=given)

    def namespace(self) -> argparse.Namespace:
        """Return a copy for Megatron's functions, which change the one that they get."""
        return argparse.Namespace(**copy.deepcopy(dict(self.values)))


class FlagParser(argparse.ArgumentParser):
    """A parser that collects what is wrong with the values, where argparse stops at the first."""

    def read(self, argv: Sequence[str]) -> tuple[Flags, list[str], list[str]]:
        """Return the flags that could be read, the mistakes, and the unknown words."""
        argv, notes, self._mistakes = translate(argv)
        self._seen: dict[str, list[Any]] = {}
        parsed, unknown = self.parse_known_args(argv)
        actions, seen = self._option_string_actions, self._seen
        typed = [flag for word in argv if (flag := word.partition("=")[0]) in actions]
        given = {actions[flag].dest: flag for flag in typed if actions[flag].dest in seen}
        flags = Flags(
            values=MappingProxyType(vars(parsed)),
            given=MappingProxyType(given),
            defaults={name: self.get_default(name) for name in vars(parsed)},
            repeated=tuple(name for name in given if seen[name][0] != seen[name][-1]),
            notes=tuple(notes),
        )
        return flags, self._mistakes, unknown

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
        try:
            value = super()._get_values(action, words)
        except argparse.ArgumentError as error:
            self._mistakes.append(str(error))
            return argparse.SUPPRESS
        self._seen.setdefault(action.dest, []).append(value)
        return value
