"""With dropout, the gradient is that of the reported loss, whatever is recomputed.

Each layout draws other masks, so one process is no baseline here. A run is compared with itself
without recomputation, and with the change in its own loss along its gradient.
"""

import json

import pytest
import torch
from covering import covering_rows
from gradients import assert_same_gradients
from launching import start, steps
from megatron.core import tensor_parallel
from megatron.training.callbacks import Callback

from megatron_ext.masks import build_batch

slow = pytest.mark.slow
STEP_SIZE = 2e-3
# Two plain gradient steps, which Adam takes without momentum and with a huge epsilon. Every engine
# has Adam. The weights are large, so that the loss depends on what attention drops.
DESCENT = f"""--mock-data --vocab-size 64 --num-layers 4 --hidden-size 32 --num-attention-heads 4
    --seq-length 32 --global-batch-size 4 --micro-batch-size 1 --init-method-std 0.2
    --hidden-dropout 0.2 --attention-dropout 0.3 --train-iters 2 --eval-iters 0
    --adam-beta1 0 --adam-eps 1e6 --lr {1e6 * STEP_SIZE} --lr-decay-style constant
    --lr-warmup-iters 0 --weight-decay 0 --clip-grad 1e6"""
SEQUENCE_PARALLEL = "TP 2 --sequence-parallel"

COLUMNS = {
    "architecture": {"decoder": "", "encoder-decoder": "--architecture encoder-decoder"},
    "engine": {"megatron": "", "deepspeed": "--engine deepspeed"},
    "sharding": {name: f"--sharding {name}" for name in ("optimizer", "full")},
    "tensor": {"tp": "TP 2", "sp": SEQUENCE_PARALLEL},
    "other": {"alone": "", "dp": "", "cp": "CP 2", "pp": "PP 2"},  # a further pair of ranks
    "recompute": {name: f"--recompute-granularity {name}" for name in ("selective", "full")},
}
RISKY = [("architecture", "tensor", "recompute")]  # who forks the RNG tracker, and who restores it


def is_valid(row):
    needs_megatron = row["tensor"] == "sp" or row["other"] in ("cp", "pp")
    if needs_megatron and row["engine"] != "megatron":
        return False
    return row["architecture"] == "decoder" or row["other"] != "cp"


def world_size(row):
    return 2 if row["other"] == "alone" else 4


TABLE = covering_rows(COLUMNS, is_valid, RISKY, cost=lambda row: 2 + world_size(row))


class OneSample:
    name = "one-sample"

    def sample(self, row):
        tokens = torch.randint(60, (1, row.length + 1), generator=torch.Generator().manual_seed(0))
        return build_batch(tokens, [row.length // 2])


def current_seed():
    return torch.cuda.initial_seed() if torch.cuda.is_available() else torch.initial_seed()


class SameMasks(Callback):
    """Gives every step the first one's seed."""

    seed = None

    def on_train_step_start(self, context):
        self.seed = self.seed or current_seed()
        tensor_parallel.model_parallel_cuda_manual_seed(self.seed)


def on_one_loss(argv):
    """Train on the same samples and masks at every step, and print the seeds of attention."""
    from megatron_ext import ops
    from megatron_ext.models import attention
    from megatron_ext.pretrain import main

    seeds = set()

    def recording(*args, dropout_p, **options):
        if dropout_p:
            seeds.add(current_seed())
        return ops.attention(*args, dropout_p=dropout_p, **options)

    attention.attention = recording
    status = main(argv, callbacks=[SameMasks()], objective=OneSample())
    print("seeds", json.dumps(list(seeds)))
    return status


def descend(run_dir, flags, ranks):
    """Take the two steps, and check that no two ranks drop the same attention weights."""
    job = start(run_dir, flags, ranks=ranks, main=on_one_loss, base=DESCENT)
    lines = job.wait().check().output.splitlines()
    seeds = [json.loads(line[6:]) for line in lines if line.startswith("seeds ")]
    assert [len(each) for each in seeds] == [1] * ranks
    assert len({seed for (seed,) in seeds}) == ranks
    return steps(run_dir)


def assert_the_loss_falls_by_its_gradient(first, second):
    """Compare the finite difference of the loss with the mean of the slopes at its two ends."""
    slope = first["grad_norm"] * (first["grad_norm"] + second["grad_norm"]) / 2
    assert (first["loss"] - second["loss"]) / STEP_SIZE == pytest.approx(slope, rel=2e-3)


def descend_with_and_without(tmp_path, layout, recompute, ranks):
    """Check that recomputation changes no gradient, and return the steps taken with it."""
    kept = descend(tmp_path / "kept", layout, ranks)
    recomputed = descend(tmp_path / "recomputed", f"{layout} {recompute}", ranks)
    assert recomputed[0]["loss"] == kept[0]["loss"]
    assert_same_gradients(tmp_path / "recomputed", tmp_path / "kept", 1e-5)
    return recomputed


@slow
@pytest.mark.parametrize("row", TABLE, ids=lambda row: "-".join(row.values()))
def test_each_row_of_the_table_has_the_gradient_of_its_loss(tmp_path, row):
    *layout, recompute = (COLUMNS[name][value] for name, value in row.items())
    lines = descend_with_and_without(tmp_path, " ".join(layout), recompute, world_size(row))
    assert_the_loss_falls_by_its_gradient(*lines)


def test_recomputation_changes_no_gradient_with_the_flags_of_the_sharded_175b_job(tmp_path):
    """A loss in fp16 is too coarse for a finite difference."""
    layout = f"{SEQUENCE_PARALLEL} --sharding full --fp16 --loss-scale 256"
    descend_with_and_without(tmp_path, layout, "--recompute-granularity full", ranks=2)


@slow
def test_bands_of_a_long_row_are_recomputed_with_their_own_masks(tmp_path):
    """No flag turns this recomputation off, so only the loss can tell."""
    flags = f"""{SEQUENCE_PARALLEL} CP 2 --attention-kernel softmax --seq-length 528
        --global-batch-size 1 --attention-dropout 0.9"""
    assert_the_loss_falls_by_its_gradient(*descend(tmp_path, flags, ranks=4))
