"""Spell a shape, and the rest of a run, as the trainer's flags. The flag table has their names."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import Any

from megatron_ext.config.flag_table import MEGATRON_FLAGS, OWN_FLAGS, SHAPE_FLAGS, add_flags
from megatron_ext.config.presets import PRESETS
from megatron_ext.config.shape import Shape
from megatron_ext.util.errors import UsageError

AddFlags = Callable[[argparse.ArgumentParser], None]


def spell_flags(values: Mapping[str, Any], add_own_flags: AddFlags) -> list[str]:
    """List the flags that store `values`, among the table's and those of one seam's member."""
    words = []
    for name, value in values.items():
        spelt = _spell(name, value, add_own_flags)
        if spelt is None:
            raise UsageError(f"no flag sets {name} to {value}")
        words += spelt
    return words


def shape_flags(shape: Shape, preset: str, length: int) -> list[str]:
    """List the flags that turn a preset into `shape`, except for its `flagless_fields`."""
    words = []
    for name, value in _differences(shape, preset, length).items():
        if name == "num_query_groups":
            words.append("--group-query-attention")
        words += _spell(name, value, shape.facts.add_flags) or []
    return words


def flagless_fields(shape: Shape, preset: str, length: int) -> list[str]:
    """List the settings of `shape` that the trainer takes from a checkpoint alone."""
    return [
        f"{name}={value}"
        for name, value in _differences(shape, preset, length).items()
        if not _spell(name, value, shape.facts.add_flags)
    ]


def _spell(name: str, value: Any, add_own_flags: AddFlags) -> list[str] | None:
    """Return the words that store `value` under `name`, or None if no flag does."""
    for action in _actions(add_own_flags):
        if action.dest != name or value is None:
            continue
        flag = action.option_strings[0]
        if isinstance(action, argparse.BooleanOptionalAction):
            return [flag if value else action.option_strings[1]]
        if action.nargs == 0:
            if value == action.const:
                return [flag]
        elif action.nargs in (None, "?") and action.type is int:
            return [flag, str(int(value))] if value == int(value) else None
        elif action.nargs in (None, "?"):
            return [flag, str(value)]
        else:
            return [flag, *map(str, value)]
    return None


@functools.cache
def _actions(add_own_flags: AddFlags) -> list[argparse.Action]:
    parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
    for table in (SHAPE_FLAGS, MEGATRON_FLAGS, OWN_FLAGS):
        add_flags(parser, table)
    add_own_flags(parser)
    return parser._actions


@functools.lru_cache(maxsize=64)
def _differences(shape: Shape, preset: str, length: int) -> dict[str, Any]:
    """Return the fields of `shape` that neither the preset nor the other fields imply."""
    needed = shape.as_fields()
    for name in reversed(list(needed)):
        others = {key: value for key, value in needed.items() if key != name}
        try:
            if PRESETS[preset].shape(**{"max_position_embeddings": length} | others) == shape:
                needed = others
        except UsageError:
            continue
    return needed
