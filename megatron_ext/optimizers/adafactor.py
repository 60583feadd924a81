"""Adafactor: second moments for each row and column of a matrix, in place of each weight's."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_ext.optimizers.adafactor_update import AdafactorOptions, ShardedAdafactor
from megatron_ext.optimizers.base import OptimizerKind

# option: (what it is, what it must do, a test of that)
NUMBERS: dict[str, tuple[str, str, Callable[[float], bool]]] = {
    "beta1": ("momentum, at 4 bytes a weight", "lie in [0, 1)", lambda x: 0 <= x < 1),
    "decay_rate": ("beta2 is 1 - step ** -X", "lie in (0, 1]", lambda x: 0 < x <= 1),
    "clip_threshold": ("the largest RMS of an update", "be above 0", lambda x: x > 0),
    # Less would vanish in fp32, and a row without a gradient would be divided by zero.
    "eps": ("added to squared gradients", "lie in [1e-30, 1]", lambda x: 1e-30 <= x <= 1),
}


class Adafactor(OptimizerKind):
    name = "adafactor"
    process_groups = ("TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP",)

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        for option, (meaning, rule, holds) in NUMBERS.items():
            default = getattr(AdafactorOptions, option)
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
    def missing_state(flags: Mapping[str, Any], stored: Mapping[str, str]) -> str | None:
        is_new = flags["adafactor_beta1"] and "adafactor_beta1" not in stored
        return "--adafactor-beta1" if is_new else None

    def replace(self, optimizer: Any) -> ShardedAdafactor:
        names = [field.name for field in dataclasses.fields(AdafactorOptions)]
        options = AdafactorOptions(*(self.flags[f"adafactor_{name}"] for name in names))
        return ShardedAdafactor(optimizer.param_groups, self.masters, options)

    def state(self) -> Iterator[ShardedTensor]:
        optimizer = self.optimizer
        yield from optimizer.whole.shards(optimizer.second_moments, "optimizer.state.exp_avg_sq")
        if optimizer.options.beta1:
            yield from self.elementwise_state("exp_avg")

    def set_update_count(self, count: int) -> None:
        """For the decay of the second moments."""
        self.optimizer.updates = count


def _number(rule: str, holds: Callable[[float], bool], word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not holds(value):
        raise argparse.ArgumentTypeError(f"must {rule}, not {word}")
    return value
