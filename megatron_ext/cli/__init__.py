"""Parse and run the `sagpt` command.

Each command is a module with `add_parser(subparsers)` and `run(args)`. Heavy imports belong inside
`run`, so that `sagpt --help` is instant.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from megatron_ext import __version__
from megatron_ext.cli import (
    bench,
    convert,
    demo,
    doctor,
    evaluate,
    generate,
    launch,
    plan,
    prepare,
    report,
    samples,
    status,
)
from megatron_ext.util.errors import UsageError, describe, did_you_mean, tell_torchrun

__all__ = ["main"]

COMMANDS = (
    demo,
    prepare,
    launch,
    plan,
    generate,
    evaluate,
    convert,
    bench,
    status,
    samples,
    report,
    doctor,
)


class _StoreLast(argparse.Action):
    """Stores a flag's value as argparse does, and says so when that drops an earlier one."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._given = False

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if self._given and earlier != value and os.environ.get("RANK", "0") == "0":
            print(
                f"sagpt: note: {flag} is given more than once: {_spelt(value)} is used, and "
                f"{_spelt(earlier)} is dropped",
                file=sys.stderr,
            )
        self._given = True
        setattr(namespace, self.dest, value)


class _CommandParser(argparse.ArgumentParser):
    """Makes `_StoreLast` the default action of its flags, and of its subcommands' flags."""

    def __init__(self, **options: Any) -> None:
        options["allow_abbrev"] = False
        super().__init__(**options)
        for name in (None, "store"):
            self.register("action", name, _StoreLast)


def _spelt(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A command's `run` may return one too."""
    if isinstance(sys.stdout, io.TextIOWrapper) and (
        sys.stdout.errors == "strict" or sys.stdout.encoding == "ascii"  # as in the C locale
    ):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write any character
    try:
        args = _parse(argv)
        exit_status = args.run(args)
        sys.stdout.flush()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:
        _wait_for_local_rank_zero()
        tell_torchrun(describe(error))
        print(f"sagpt: error: {describe(error)}", file=sys.stderr)
        return 2
    return exit_status or 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. A command with a default for `passed_on` gets the unknown flags."""
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown and "passed_on" not in args:
        command = _chosen(parser, sys.argv[1:] if argv is None else argv)
        hint = did_you_mean(unknown[0].partition("=")[0], command._option_string_actions)
        raise UsageError(f"`{command.prog}` does not take {unknown[0]}{hint}")
    args.passed_on = unknown
    return args


def _chosen(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.ArgumentParser:
    """Return the parser of the innermost subcommand that `argv` names."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and argv and argv[0] in action.choices:
            return _chosen(action.choices[argv[0]], argv[1:])
    return parser


def _wait_for_local_rank_zero() -> None:
    """Let local rank 0 report a shared mistake alone: torchrun then ends the other ranks."""
    if os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(5)


def _parser() -> argparse.ArgumentParser:
    parser = _CommandParser(
        prog="sagpt", description="Train and use semi-autoregressive GPTs on megatron-core."
    )
    parser.add_argument("--version", action="version", version=f"sagpt {__version__}")
    parser.set_defaults(run=lambda args: parser.print_help())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        known = set(subparsers.choices)
        command.add_parser(subparsers)
        for name in subparsers.choices.keys() - known:
            subparsers.choices[name].set_defaults(run=command.run)
    return parser
