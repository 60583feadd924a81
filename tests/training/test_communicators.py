"""Whatever a step communicates through is first used before the model is built."""

import pytest
import torch.distributed as dist
from launching import start
from torch.distributed import distributed_c10d

from megatron_ext.util.process import set_allocator

slow = pytest.mark.slow
ONE_STEP = "--num-layers 4 --train-iters 1 --global-batch-size 4 --micro-batch-size 1"


def listing_late_connections(argv):
    """Print the groups and the links between two ranks that are first used after the set-up."""
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    links = set()

    def record(name):
        stock = getattr(dist.ProcessGroup, name)

        def recorded(group, tensors, peer, tag):
            links.add(f"{name} {peer} in {group.group_desc}")
            return stock(group, tensors, peer, tag)

        setattr(dist.ProcessGroup, name, recorded)

    def used():
        groups = distributed_c10d._world.pg_map
        return links | {
            f"{group.group_desc} {group.group_name}"
            for group in groups
            if group._get_sequence_number_for_group()
        }

    class Compare(Callback):
        def on_setup_start(self, context):
            self.early = used()

        def on_train_end(self, context):
            with open(f"{argv[argv.index('--run-dir') + 1]}/late-{dist.get_rank()}", "w") as file:
                print(*sorted(used() - self.early), sep="\n", end="", file=file)

    record("send")
    record("recv")
    return main(argv, callbacks=[Compare()])


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "PP 2 CHUNKS 2 --fp16 --log-params-norm"),
        (2, "CP 2 --optimizer adafactor"),
        pytest.param(3, "PP 3 --num-layers 6 --global-batch-size 3 CHUNKS 2", marks=slow),
        pytest.param(3, "PP 3 --num-layers 3 --sharding none", marks=slow),
        pytest.param(4, "TP 2 --sequence-parallel --sharding full --fp16", marks=slow),
        pytest.param(2, "--create-separate-param-all-gather-groups", marks=slow),
        pytest.param(2, "--engine deepspeed --sharding full --fp16", marks=slow),
    ],
)
def test_no_group_or_link_is_first_used_after_the_model_is_built(tmp_path, corpus, ranks, flags):
    options = {"corpus": corpus, "ranks": ranks, "main": listing_late_connections}
    start(tmp_path, f"{ONE_STEP} {flags}", on_gpu=False, **options).wait().check()
    assert [path.read_text() for path in tmp_path.glob("late-*")] == [""] * ranks


@pytest.mark.parametrize(
    ("flags", "given", "expands"),
    [
        ([], {}, True),
        ([], {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, False),
        ([], {"PYTORCH_CUDA_ALLOC_CONF": ""}, False),
        (["--use-nccl-ub"], {}, False),
    ],
)
def test_segments_expand_unless_the_user_has_configured_the_allocator(flags, given, expands):
    set_allocator(flags, environment := dict(given))
    assert given.items() <= environment.items()
    assert ("expandable_segments:True" in environment.values()) == expands
