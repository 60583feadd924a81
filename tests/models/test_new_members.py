"""A new architecture and a new optimizer are one file each, with flags and fields of their own."""

import contextlib
import importlib
import io
import json
from pathlib import Path

import pytest
import torch
from launching import Job, numbers, pretrain, refusal, train

from megatron_ext.models import load_model
from megatron_ext.util.errors import UsageError

ARCHITECTURE = '''
from dataclasses import dataclass, field

import torch

from megatron_ext.checkpoint.shards import locate_parameters
from megatron_ext.config.shape import Shape
from megatron_ext.models.decoder import SemiAutoregressiveGPT


@dataclass(frozen=True)
class ToyShape(Shape):
    adapter_rank: int = field(default=2, metadata={"help": "the width of the adapter"})


class Toy(SemiAutoregressiveGPT):
    """A decoder with a low-rank adapter after its last norm."""

    name = "toy"
    shape_class = ToyShape

    def __init__(self, config, shape, *args, **options):
        super().__init__(config, shape, *args, **options)
        self.down = torch.nn.Linear(shape.hidden_size, shape.adapter_rank, bias=False)
        self.up = torch.nn.Linear(shape.adapter_rank, shape.hidden_size, bias=False)
        self.decoder.register_forward_hook(lambda _, __, x: x + self.up(self.down(x)))
        self.placements = locate_parameters(self)

    @staticmethod
    def extra_parameters(shape):
        return 2 * shape.adapter_rank * shape.hidden_size

    @classmethod
    def refusals(cls, shape, cp, kernel):
        if kernel == "reference":
            yield "the toy has no reference kernel"
        yield from super().refusals(shape, cp, kernel)


class Renamed(SemiAutoregressiveGPT):
    """An architecture that declares nothing but its name."""

    name = "renamed"
'''
OPTIMIZER = '''
import torch

from megatron_ext.optimizers.base import OptimizerKind


class Signum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - self.defaults["decay"])
                weight.sub_(average.sign(), alpha=group["lr"])


class Toy(OptimizerKind):
    """Steps by the sign of the gradients' moving average."""

    name = "toy"
    shardings = ("none",)

    @staticmethod
    def add_flags(parser):
        parser.add_argument("--toy-decay", type=float, default=0.9)

    @staticmethod
    def state_bytes(options):
        return 4 if options["toy_decay"] else 0

    def replace(self, optimizer):
        return Signum(optimizer.param_groups, {"decay": self.flags["toy_decay"]})

    def state(self):
        return self.elementwise_state("average")

    def set_update_count(self, count):
        pass
'''
SIZES = "--vocab-size 128 --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 16"
RUN = f"--mock-data {SIZES} --global-batch-size 2 --train-iters 4 --eval-iters 0 --lr 3e-3"
TOY_MODEL, TOY_OPTIMIZER = "--architecture toy --adapter-rank 3", "--optimizer toy --toy-decay 0.5"


def add_files(folder):
    """Make the files in `folder` modules of the package, in this process alone."""
    from megatron_ext import models, optimizers
    from megatron_ext.training.flags import checks, parser
    from megatron_ext.util.registry import members

    models.__path__.append(str(folder / "models"))
    optimizers.__path__.append(str(folder / "optimizers"))
    members.cache_clear()  # ranks are forked from a process that has listed the members
    parser.full_parser.cache_clear()
    importlib.reload(checks)


def pretrain_with_added_files(argv):
    add_files(Path(argv[argv.index("--run-dir") + 1]).parent)
    return pretrain(argv)


def plan(flags):
    from megatron_ext.cli import main

    common = f"--cluster h100-80gb-x8 --nodes 1 --preset tiny {SIZES} --sharding none --json"
    layout = (f"--{kind}-parallel-size=1" for kind in ("tensor-model", "pipeline-model", "context"))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert not main(["plan", "search", *common.split(), *layout, *flags.split()])
    return json.loads(output.getvalue())["plans"][0]


def load_and_plan(folder):
    from megatron_ext.models import build_model

    add_files(folder)
    whole, parts = load_model(folder / "whole"), load_model(folder / "parts")
    assert whole.shape.adapter_rank == 3 and whole.up.weight.shape == (16, 3)
    assert all(map(torch.equal, whole.parameters(), parts.parameters()))
    count = sum(weight.numel() for weight in whole.parameters())

    assert build_model("tiny", architecture="toy", adapter_rank=5).down.weight.shape == (5, 128)
    with pytest.raises(UsageError, match="adapter-rank 5 needs --architecture toy"):
        build_model("tiny", adapter_rank=5)
    renamed = build_model("tiny", architecture="renamed")
    assert renamed.shape.parameter_count() == sum(each.numel() for each in renamed.parameters())

    found = plan(f"{TOY_MODEL} {TOY_OPTIMIZER}")
    assert found["parameters"] == count and found["shape"] == whole.shape.as_fields()
    assert TOY_MODEL in " ".join(found["flags"]) and TOY_OPTIMIZER in " ".join(found["flags"])
    stateless = plan(f"{TOY_MODEL} --optimizer toy --toy-decay 0")
    state = found["memory_gib"]["optimizer"] - stateless["memory_gib"]["optimizer"]
    assert state * 2**30 == pytest.approx(4 * count, rel=0.01)  # it leaves out the last norm


def test_a_new_architecture_and_optimizer_plan_train_save_and_resume(tmp_path):
    for package, source in (("models", ARCHITECTURE), ("optimizers", OPTIMIZER)):
        (tmp_path / package).mkdir()
        (tmp_path / package / "toy.py").write_text(source)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    how = {"base": f"{RUN} {TOY_OPTIMIZER}", "main": pretrain_with_added_files}

    train(whole, TOY_MODEL, **how)
    assert len(train(parts, f"{TOY_MODEL} --exit-interval 2", **how)) == 2
    assert "adapter-rank is 3 there and 4 here" in refusal(parts, "--adapter-rank 4", **how)
    assert "has no reference kernel" in refusal(parts, "--attention-kernel reference", **how)
    assert len(train(parts, **how)) == 4  # the shape comes from the checkpoint
    assert numbers(parts) == numbers(whole)

    with pytest.raises(UsageError, match="unknown architecture 'toy': add the file"):
        load_model(whole)
    Job(load_and_plan, tmp_path).wait().check()
