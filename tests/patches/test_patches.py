"""Stock Megatron still needs each patch. When one of these fails, delete the patch."""

import functools
import importlib
import io
import os
import pickle
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import launching
import pytest
from launching import Job, pretrain

from megatron_ext import patches
from megatron_ext.patches import dataset_helpers, gloo_threads

slow = pytest.mark.slow
start = functools.partial(launching.start, on_gpu=False)
NAMES = {module.name for module in pkgutil.iter_modules(patches.__path__)}

# patch: (ranks, flags, how stock Megatron fails)
NEEDED = {
    "cpu_device": (1, "", "CUDA|NVIDIA|cuda"),
    "cpu_training": (1, "", "Megatron requires CUDA"),
    "dataset_helpers": (1, "", "Failed to compile"),
    "sequence_parallel_norm": (2, "TP 2 --sequence-parallel", "sequence parallel not supported"),
    "skipped_steps": (2, "PP 2 CHUNKS 3 --iterations-to-skip 1", "Error"),
    "early_validation": (2, "--iterations-to-skip 1 --eval-interval 1 --eval-iters 1", "KeyError"),
    "fsdp_pipeline": (2, "PP 2 --sharding full", "Error"),
    "fsdp_meta_device": (1, "--sharding full", "reset_parameters"),
    "fsdp_loss_scaling": (2, "--sharding full --fp16", "NoneType"),
    "engine_hooks": (1, "--engine deepspeed", "_engine|meta"),
    "deepspeed_cpu": (1, "--engine deepspeed --fp16", "fp16 is not supported|[Nn]inja|shm|false"),
    "warm_up": (1, "", "fail_on_recompile"),
    "final_norm": (1, "--normalization RMSNorm", "not supported in FusedLayerNorm"),
    "fsdp_adam": (1, "--sharding full", "adam_w_mode"),
    "fsdp_random_state": (2, "TP 2 --sharding full", "sync_rng_states_across_tp_group"),
}


def with_hard_conditions(argv):
    """No compiler, no pickled tensors as in torch 2.16, and Megatron's choices on finding Apex."""
    import torch
    from megatron.core import optimizer
    from megatron.core.ops.norm.fused_layer_norm import FusedLayerNorm
    from megatron.core.transformer import transformer_block

    os.environ["CXX"] = "false"
    torch.compiler.set_stance("fail_on_recompile")
    torch.serialization._legacy_load = None
    transformer_block.LayerNormImpl = FusedLayerNorm
    optimizer.USING_PYTORCH_OPTIMIZER = "full" not in argv
    return pretrain(argv)


def test_the_patches_together_meet_those_conditions(tmp_path, corpus):
    flags = "TP 2 --sharding full --normalization RMSNorm --train-iters 2 --eval-iters 0"
    start(tmp_path, flags, corpus=corpus, ranks=2, main=with_hard_conditions).wait().check()


def without_a_patch(argv):
    importlib.import_module(f"megatron_ext.patches.{argv.pop()}").apply = lambda *_: None
    return with_hard_conditions(argv)


@pytest.mark.parametrize("name", NEEDED)
def test_stock_megatron_fails_without(tmp_path, corpus, name):
    ranks, flags, failure = NEEDED[name]
    flags = f"--train-iters 2 --eval-iters 0 {flags} {name}"
    result = start(tmp_path, flags, corpus=corpus, ranks=ranks, main=without_a_patch).wait()
    assert 0 not in result.statuses
    assert re.search(failure, result.output + (tmp_path / "train.log").read_text()), result.output[
        -1500:
    ]


def from_a_high_loss_scale_without_a_patch(argv):
    importlib.import_module("megatron_ext.config.gradients").SCALE_PER_POSITION = 2**14
    return without_a_patch(argv)


def test_stock_megatron_loses_a_short_run_to_a_loss_scale_that_settles(tmp_path, corpus):
    flags, main = "--fp16 --train-iters 2 repeated_steps", from_a_high_loss_scale_without_a_patch
    result = start(tmp_path, flags, corpus=corpus, main=main).wait()
    assert result.statuses == [2] and "no step updated the weights" in result.output


def rolling_back_without_the_patch(argv):
    from planting import plant

    from megatron_ext.patches import rewinding

    def set_the_position(step, consumed, last_step):
        from megatron.training.global_vars import get_train_state

        vars(get_train_state()).update(iteration=step - 1, consumed_train_samples=consumed - 12)

    plant("nan", 3, 3)
    rewinding.apply = lambda _: set_the_position
    return pretrain(argv)


def test_stock_megatrons_loader_does_not_follow_its_loop_back(tmp_path, corpus):
    flags = "--on-divergence rollback --spike-patience 1 --train-iters 12 --eval-iters 0"
    start(tmp_path / "stock", flags, corpus=corpus, main=rolling_back_without_the_patch).wait()
    start(tmp_path / "right", f"{flags} --iterations-to-skip 1 2 3", corpus=corpus).wait().check()
    stock, right = (launching.steps(tmp_path / name)[0] for name in ("stock", "right"))
    assert stock["step"] == right["step"] == 4 and stock["loss"] != right["loss"]


def reloading_the_stock_optimizer(argv):
    from megatron.training.callbacks import Callback

    from megatron_ext.pretrain import main

    class Reload(Callback):
        def on_train_start(self, context):
            context.optimizer.sharded_state_dict({}, is_loading=True)

    return main(argv, callbacks=[Reload()])


def test_stock_megatron_cannot_load_its_sharded_optimizer(tmp_path, corpus):
    result = start(tmp_path, corpus=corpus, main=reloading_the_stock_optimizer).wait()
    assert re.search(r"distrib_optimizer.py.*in state_dict.*AssertionError", result.output, re.S)


def test_stock_megatron_stores_a_path_that_it_refuses_under_python_3_13(tmp_path, corpus):
    from megatron.core.safe_globals import SafeDCPUnpickler

    def metadata(name, flags, main):
        start(tmp_path / name, f"--train-iters 1 {flags}", corpus=corpus, main=main).wait().check()
        return (tmp_path / name / "checkpoints" / "iter_0000001" / ".metadata").read_bytes()

    assert b"PosixPath" in metadata("stock", "checkpoint_path", without_a_patch)
    assert b"PosixPath" not in metadata("ours", "", pretrain)
    with pytest.raises(pickle.UnpicklingError):
        SafeDCPUnpickler(io.BytesIO()).find_class("pathlib._local", "PosixPath")


def clipping_before_and_after():
    from types import SimpleNamespace

    import torch
    from megatron.core.optimizer import clip_grads

    from megatron_ext.bench.layer import count_operators
    from megatron_ext.patches import cpu_device, foreach_clipping

    def clip():
        parameters = [SimpleNamespace(grad=x) for x in torch.ones(100, 4)]
        norms = []

        def work():
            norms.append(clip_grads.get_grad_norm_fp32([p.grad for p in parameters]))
            clip_grads.clip_grad_by_total_norm_fp32(parameters, 1.0, norms[0])

        operators = count_operators(work)
        assert [norms[0], float(parameters[7].grad[0])] == pytest.approx([20, 1 / 20])
        return operators

    torch.distributed.init_process_group("gloo")
    cpu_device.apply()
    stock = clip()
    foreach_clipping.apply()
    assert stock > clip() + 300


def test_stock_megatron_clips_with_several_operators_a_parameter():
    Job(clipping_before_and_after).wait().check()


def overlapping_all_gathers():
    import torch
    import torch.distributed as dist

    def workers(group):
        return group._get_backend(torch.device("cpu")).options._threads

    dist.init_process_group("gloo")
    gloo_threads.apply()
    group = dist.new_group()
    assert (workers(dist.group.WORLD), workers(group)) == (2, 1)
    # With two workers this often aborts, but too seldom to assert that it does.
    outputs = torch.zeros(64, 4)
    for _ in range(300):
        works = [group.allgather_into_tensor_coalesced([row], [torch.ones(4)]) for row in outputs]
        for work in works:
            work.wait()
    assert outputs.all()


def test_gloo_survives_overlapping_all_gathers():
    Job(overlapping_all_gathers).wait().check()


@slow
def test_stock_megatron_warns_on_import():
    def noise(module):
        return subprocess.run(
            [sys.executable, "-c", f"import {module}"], capture_output=True
        ).stderr

    assert b"not installed" in noise("megatron.core.models.gpt")
    assert noise("megatron_ext.models") == b""
    assert noise("megatron_ext.training.job, logging; assert not logging.root.handlers") == b""


def test_every_patch_is_tested_and_documented():
    others = {"quiet_import", "checkpoint_hook", "checkpoint_path", "gloo_threads"}
    others |= {"embedding_decay", "repeated_steps", "rewinding"}
    assert (
        NEEDED.keys() | others | {"foreach_clipping", "deepspeed_stage_0", "fsdp_weight_decay"}
        == NAMES
    )
    table = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    assert [name for name in NAMES if f"| `{name}` |" not in table] == []


def test_an_untested_megatron_is_refused(monkeypatch):
    monkeypatch.setattr(patches, "TESTED_VERSIONS", ("0.0.1",))
    with pytest.raises(RuntimeError, match=r"pip install megatron-core==0\.0\.1"):
        patches.patch(lambda: None)()


def test_applying_twice_changes_nothing():
    from megatron.training import initialize

    dataset_helpers.apply()
    patched = initialize._compile_dependencies
    dataset_helpers.apply()
    assert initialize._compile_dependencies is patched
