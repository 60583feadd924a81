"""Programs written against a release keep working: lines may join surface.txt, and never leave."""

import argparse
import importlib
import inspect
from pathlib import Path

import megatron_ext
from megatron_ext import cli
from megatron_ext.training.flags import parser as flags

RECORDED = Path(__file__).parent / "fixtures" / "surface.txt"


def public_modules():
    root = Path(megatron_ext.__file__).parent
    for path in sorted(root.rglob("*.py")):
        if "\n__all__ = " in path.read_text():
            parts = path.relative_to(root.parent).with_suffix("").parts
            yield importlib.import_module(".".join(parts).removesuffix(".__init__"))


def parameters(name, value):
    yield name
    if callable(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            position = "keyword" if each.kind >= each.KEYWORD_ONLY else place
            yield f"{name} {position}: {each.replace(annotation=each.empty)}"


def arguments(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, child in action.choices.items():
                yield from arguments(f"{name} {command}", child)
        elif action.dest != "help":
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"{name} {flag}"
                yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def surface():
    for module in public_modules():
        for name in module.__all__:
            yield from parameters(f"{module.__name__}.{name}", getattr(module, name))
    yield from arguments("sagpt", cli._parser())
    yield from arguments("pretrain", flags.own_parser())


def test_the_public_names_and_flags_are_the_recorded_ones():
    recorded, found = set(RECORDED.read_text().splitlines()), set(surface())
    assert sorted(recorded - found) == [], "released names, arguments or flags have changed"
    assert sorted(found - recorded) == [], f"new and public for good: add them to {RECORDED.name}"
