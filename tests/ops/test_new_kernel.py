"""A new attention kernel is one file, which the operator, the trainer and the planner all find."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launching import Job, assert_same_run, pretrain, steps, train

TOY = """
import torch.nn.functional as F

from megatron_ext.config.kernels import KernelFacts
from megatron_ext.masks import visible_keys
from megatron_ext.ops.kernels import make_kernel


def attend(q, k, v, plan, scale, dropout_p):
    mask = visible_keys(plan.spans, plan.keys)[:, None]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


KERNEL = make_kernel(KernelFacts(keeps_scores=True, has_dropout=False), attend)
"""
RUN = """--mock-data --vocab-size 64 --num-layers 1 --hidden-size 16 --num-attention-heads 2
    --seq-length 16 --global-batch-size 2 --train-iters 4 --eval-iters 0 --lr 3e-3"""


def add_files(folder):
    """Make the files in `folder` modules of `megatron_ext.ops`, in this process alone."""
    from megatron_ext import ops
    from megatron_ext.training.flags import parser

    ops.__path__.append(str(folder))
    parser.full_parser.cache_clear()  # ranks are forked from a process that has built it


def pretrain_with_added_files(argv):

    add_files(Path(argv[argv.index("--run-dir") + 1]).parent)
    return pretrain(argv)


def attend_and_plan(folder):
    from megatron_ext import ops, planner
    from megatron_ext.masks import causal_spans
    from megatron_ext.util.errors import UsageError

    add_files(folder)
    q, kv, spans = torch.randn(1, 4, 8, 16), torch.randn(1, 2, 8, 16), causal_spans(1, 8)
    expected = ops.attention(q, kv, kv, spans, kernel="reference")
    assert "megatron_ext.ops.toy_kernel" not in sys.modules
    torch.testing.assert_close(ops.attention(q, kv, kv, spans, kernel="toy"), expected)
    with pytest.raises(UsageError, match="toy attention kernel cannot run here: it has no dropout"):
        ops.attention(q, kv, kv, spans, kernel="toy", dropout_p=0.1)

    def memory(kernel):
        layout = {"tp": 1, "cp": 1, "pp": 1, "micro_batch_size": 1, "sharding": "none"}
        cluster = planner.load_cluster("h100-80gb-x8")
        question = planner.Question(
            cluster, "gpt3-125m", attention_kernel=kernel, recompute="none", fast_paths=(), **layout
        )
        return planner.search(question, nodes=1)[0].memory

    assert memory("toy") == memory("softmax")
    assert sum(memory("toy")) > sum(memory("tiled"))

    (folder / "empty_kernel.py").touch()
    with pytest.raises(UsageError, match=r"empty_kernel\.py must set KERNEL"):
        ops.attention(q, kv, kv, spans, kernel="empty")
    (folder / "flex_kernel.py").touch()
    with pytest.raises(UsageError, match="the kernel name flex is taken"):
        memory("toy")


def test_a_kernel_in_one_file_trains_resumes_and_is_priced_by_its_facts(tmp_path):
    (tmp_path / "toy_kernel.py").write_text(TOY)
    expected = train(tmp_path / "reference", "--attention-kernel reference", base=RUN)
    run, options = tmp_path / "run", {"base": RUN, "main": pretrain_with_added_files}
    assert len(train(run, "--attention-kernel toy --exit-interval 2", **options)) == 2
    train(run, "--attention-kernel toy", **options)
    assert_same_run(steps(run), expected)
    assert (run / "run.json").read_text().count("toy: chosen by name") == 2
    Job(attend_and_plan, tmp_path).wait().check()


def test_listing_the_kernels_imports_none_of_them():
    code = """if True:
        import sys
        from megatron_ext.config.kernels import find_kernel, kernel_names
        assert [find_kernel(name) for name in kernel_names()] and "torch" not in sys.modules
        from megatron_ext.ops.kernels import KERNELS
        assert list(KERNELS) == kernel_names()
        for module in ("flash.kernels", "_cpu", "_cuda"):
            assert f"megatron_ext.ops.{module}" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
