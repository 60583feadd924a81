"""This module knows each optimizer's flags, its memory and where it runs, without torch.

The optimizers themselves are in `megatron_ext.optimizers`. One that is added there declares these
facts in its own class, and needs no entry here.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from megatron_ext.config.layout import SHARDINGS, Layout
from megatron_ext.config.shape import Shape
from megatron_ext.util.registry import find_member


class UpdateWork(NamedTuple):
    """What an update takes on the busiest rank, beyond its passes over the parameters."""

    matmuls: Sequence[tuple[float, int, int, int]] = ()  # how many, and their m, n and k
    sent_values: float = 0  # in all-to-alls among the ranks of a pipeline stage
    scratch_values: float = 0  # both in the run's dtype


class OptimizerFacts:
    """A subclass declares the facts of one value of `--optimizer`."""

    name: ClassVar[str]
    shardings: ClassVar[Sequence[str]] = SHARDINGS
    engines: ClassVar[Sequence[str]] = ("megatron",)
    # Whether an update without the `optimizer` fast path takes a copy of the weights on a GPU.
    needs_scratch: ClassVar[bool] = True
    # Read or written for each parameter by unscaling, clipping and the update. This is Adam's.
    update_bytes: ClassVar[int] = 60
    embedding_bytes: ClassVar[int] = 0  # of state for a parameter outside the layers, on top

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        """Declare the flags that Megatron lacks, each as `--NAME-...`."""

    @staticmethod
    def state_bytes(options: Mapping[str, Any]) -> int | None:
        """Return the bytes of state for each parameter, beside its fp32 master weight.

        `options` holds the values of its flags. Without an answer no memory can be predicted.
        """
        return None

    @staticmethod
    def recipe(flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return its defaults for those of Megatron's flags where they differ from Megatron's."""
        return {}

    @staticmethod
    def update_work(shape: Shape, layers: int, layout: Layout) -> UpdateWork:
        """Return the further work of updating a pipeline stage that has this many layers."""
        return UpdateWork()

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Return the defaults of its own flags, by the names that they are stored under."""
        parser = argparse.ArgumentParser()
        cls.add_flags(parser)
        return vars(parser.parse_args([]))


class AdamFacts(OptimizerFacts):
    """Adam keeps two fp32 moments for each parameter, and runs under both engines."""

    name = "adam"
    engines: ClassVar[Sequence[str]] = ("megatron", "deepspeed")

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


# Each Newton-Schulz step's a, b and c, under the names of NVIDIA's Emerging-Optimizers. They are
# from Jordan et al. (2024), from modded-nanogpt, and from Amsel et al. (2025).
MUON_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607), (4.0664, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853), (2.2779, -1.6198, 0.3985), (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568), (1.8750, -1.2500, 0.3750),
    ],
}  # fmt: skip
MUON_ROUND_VALUES = 2**25  # that a rank orthogonalizes at a time, unless one matrix has more
MUON_STEPS = 5


class MuonFacts(OptimizerFacts):
    """Muon keeps one fp32 momentum for the layers' matrices, and Adam's moments for the rest."""

    name = "muon"
    engines: ClassVar[Sequence[str]] = ("megatron",)
    needs_scratch = False
    update_bytes = 80
    embedding_bytes = 4

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        plain = "orthogonalize the momentum itself, without Nesterov's look ahead"
        parser.add_argument(
            "--muon-no-nesterov", action="store_false", dest="muon_nesterov", help=plain
        )

    @staticmethod
    def state_bytes(options: Mapping[str, Any]) -> int:
        return 4

    @staticmethod
    def recipe(flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return the published settings. At 0.2, a spectral update has the RMS of Adam's."""
        scale = 0.2 if flags["muon_scale_mode"] == "spectral" else 1.0
        return {"muon_coefficient_type": "simple", "muon_extra_scale_factor": scale}

    @staticmethod
    def update_work(shape: Shape, layers: int, layout: Layout) -> UpdateWork:
        """Count an even share of the stage's matrices, or the largest if that is more work."""
        queries, keys = (
            n * shape.kv_channels for n in (shape.num_attention_heads, shape.num_query_groups)
        )
        widths = [queries, keys, keys, queries, *[shape.ffn_hidden_size] * (2 + shape.is_gated)]
        sides = [sorted((shape.hidden_size, width)) for width in widths]
        works = [short * short * (2 * long + short) for short, long in sides]
        share = layers / (layout.tp * layout.dp_cp)
        # The matrices of each size go to the replicas in turn, whose GPUs share a node's link.
        counts = Counter(map(math.prod, sides))
        sent = sum(size * math.ceil(layers * n / layout.dp_cp) for size, n in counts.items())
        if share * sum(works) < max(works):
            share, sides = 1, [sides[works.index(max(works))]]
        steps = share * MUON_STEPS
        matmuls = [(n * steps, a, a, k) for a, b in sides for n, k in ((2, b), (1, a))]
        values = share * sum(map(math.prod, sides))
        at_once = max(*map(math.prod, sides), min(values, MUON_ROUND_VALUES))
        copies = layout.dp_cp if layout.sharding == "none" else 1  # that get the result
        return UpdateWork(matmuls, (1 + copies) * sent / layout.tp, (2 + copies) * at_once)


BUILT_IN_OPTIMIZERS = {
    facts.name: facts for facts in (AdamFacts, SgdFacts, AdafactorFacts, MuonFacts)
}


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
