"""This module knows each optimizer's flags, its memory and where it runs, without torch.

The optimizers themselves are in `megatron_ext.optimizers`. One that is added there declares these
facts in its own class, and needs no entry here.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from megatron_ext.config.layout import SHARDINGS
from megatron_ext.util.registry import find_member


class OptimizerFacts:
    """A subclass declares the facts of one value of `--optimizer`."""

    name: ClassVar[str]
    shardings: ClassVar[Sequence[str]] = SHARDINGS
    engines: ClassVar[Sequence[str]] = ("megatron",)
    # Whether an update without the `optimizer` fast path takes a copy of the weights on a GPU.
    needs_scratch: ClassVar[bool] = True
    # Read or written for each parameter by unscaling, clipping and the update. This is Adam's.
    update_bytes: ClassVar[int] = 60

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        """Declare the flags that Megatron lacks, each as `--NAME-...`."""

    @staticmethod
    def state_bytes(options: Mapping[str, Any]) -> int | None:
        """Return the bytes of state for each parameter, beside its fp32 master weight.

        `options` holds the values of its flags. Without an answer no memory can be predicted.
        """
        return None

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Return the defaults of its own flags, by the names that they are stored under."""
        parser = argparse.ArgumentParser()
        cls.add_flags(parser)
        return vars(parser.parse_args([]))


class AdamFacts(OptimizerFacts):
    """Adam keeps two fp32 moments for each parameter, and runs under both engines."""

    name = "adam"
    engines = ("megatron", "deepspeed")

    @staticmethod
    def state_bytes(options: Mapping[str, Any]) -> int:
        return 8


class SgdFacts(OptimizerFacts):
    """SGD keeps one fp32 momentum for each parameter."""

    name = "sgd"
    shardings = ("none",)  # Megatron shards Adam alone

    @staticmethod
    def state_bytes(options: Mapping[str, Any]) -> int:
        return 4


# Each of Adafactor's numbers with its default, its meaning, its rule and a test of that rule.
ADAFACTOR_NUMBERS: dict[str, tuple[float, str, str, Callable[[float], bool]]] = {
    "beta1": (0.0, "momentum, at 4 bytes a weight", "lie in [0, 1)", lambda x: 0 <= x < 1),
    "decay_rate": (0.8, "beta2 is 1 - step ** -X", "lie in (0, 1]", lambda x: 0 < x <= 1),
    "clip_threshold": (1.0, "the largest RMS of an update", "be above 0", lambda x: x > 0),
    # Less would vanish in fp32, and a row without a gradient would be divided by zero.
    "eps": (1e-30, "added to squared gradients", "lie in [1e-30, 1]", lambda x: 1e-30 <= x <= 1),
}


class AdafactorFacts(OptimizerFacts):
    """Adafactor keeps nothing for each parameter, unless momentum is asked for."""

    name = "adafactor"
    needs_scratch = False
    update_bytes = 100

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        for option, (default, meaning, rule, holds) in ADAFACTOR_NUMBERS.items():
            parser.add_argument(
                f"--adafactor-{option.replace('_', '-')}",
                type=partial(_number, rule, holds),
                default=default,
                metavar="X",
                help=f"{meaning} (default: {default:g})",
            )
        scaling = "multiply the learning rate by each parameter's RMS"
        parser.add_argument("--adafactor-scale-parameter", action="store_true", help=scaling)

    @staticmethod
    def state_bytes(options: Mapping[str, Any]) -> int:
        """Count the momentum alone. The second moments of rows and columns are too few to count."""
        return 4 if options.get("adafactor_beta1") else 0


BUILT_IN_OPTIMIZERS = {facts.name: facts for facts in (AdamFacts, SgdFacts, AdafactorFacts)}


def find_optimizer(name: str) -> type[OptimizerFacts]:
    """Return an optimizer's facts. Only one that is not built in makes this import torch."""
    seam = "megatron_ext.optimizers.base:optimizer_kinds"
    return find_member("optimizer", name, BUILT_IN_OPTIMIZERS, seam)


def _number(rule: str, holds: Callable[[float], bool], word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not holds(value):
        raise argparse.ArgumentTypeError(f"must {rule}, not {word}")
    return value
