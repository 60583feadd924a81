"""Real ranks, forked from a process that has imported Megatron once.

That takes a launch from ten seconds to one or two. A few tests use torchrun itself. Training runs
over NCCL where there is a GPU, and otherwise over gloo.
"""

import inspect
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from rank import run_rank

HELD_PORTS = []
GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
SEARCH_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))

# Small enough for eight ranks on two cores, and divisible by TP 2, PP 2 and 3, and DP 2 and 3.
SMALL = """--num-layers 6 --hidden-size 32 --num-attention-heads 4 --seq-length 32
    --global-batch-size 12 --train-iters 8 --eval-iters 1 --eval-interval 4 --split 90,10,0
    --lr 3e-3 --prefix-from 0"""
PACKED = "--reset-attention-mask --reset-position-ids --block-size 2"
GROWING_SCALE = "--fp16 --loss-scale-window 2 --initial-loss-scale 64"
SHORTHAND = {
    "TP": "--tensor-model-parallel-size",
    "PP": "--pipeline-model-parallel-size",
    "CP": "--context-parallel-size",
    "CHUNKS": "--num-virtual-stages-per-pipeline-rank",
}


@dataclass
class Result:
    statuses: list
    output: str  # of all ranks

    def check(self):
        assert set(self.statuses) == {0}, self.output[-6000:]
        return self


class Job:
    def __init__(self, function, *args, ranks=1, nodes=1, on_gpu=False):
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=SEARCH_PATH):
            multiprocessing.forkserver.ensure_running()
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        where = (inspect.getfile(function), function.__name__)
        common = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.processes = []
        for rank in range(ranks):
            node, local_rank = divmod(rank, ranks // nodes)
            environment = common | {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node}
            environment |= _gpu_settings(rank, ranks) if on_gpu else ON_CPU
            process = CONTEXT.Process(
                target=run_rank, args=(where, args, environment, self._output.name)
            )
            process.start()
            self.processes.append(process)

    def wait(self, seconds=400):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        with self._output:
            output = self._output.read()
        assert not hung, f"{len(hung)} ranks hung:\n{output[-6000:]}"
        return Result([process.exitcode for process in self.processes], output)


def _gpu_settings(rank, ranks):
    """NCCL lets ranks share a card if it takes them for different hosts, joined by loopback."""
    if ranks <= GPUS:
        return {"LOCAL_RANK": rank}
    sockets = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "NCCL_MAX_NCHANNELS": 1}
    return sockets | {"LOCAL_RANK": rank % GPUS, "NCCL_HOSTID": f"rank-{rank}"}


def free_port():
    """Return a port that stays bound, so that no other test gets it. A store can still listen."""
    HELD_PORTS.append(probe := socket.socket())
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    probe.bind(("127.0.0.1", 0))
    if len(HELD_PORTS) > 8:
        HELD_PORTS.pop(0).close()
    return probe.getsockname()[1]


def pretrain(argv):
    from megatron_ext.pretrain import main

    return main(argv)


def skip_without_bf16():
    if GPUS and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")


def start(
    run_dir, flags="", *, corpus=None, ranks=1, nodes=1, main=pretrain, base=SMALL, on_gpu=GPUS > 0
):
    if on_gpu and "--bf16" in flags.split():
        skip_without_bf16()
    data = ["--corpus", str(corpus)] if corpus else []
    if on_gpu and "--fast-paths" not in flags:  # compiling would take most of each launch
        data += ["--fast-paths", "optimizer", "weight-gradients"]
    argv = [*base.split(), *data, "--run-dir", str(run_dir), *flags.split()]
    argv = [SHORTHAND.get(word, word) for word in argv]
    return Job(main, argv, ranks=ranks, nodes=nodes, on_gpu=on_gpu)


def train(run_dir, flags="", **options):
    """Train to the end, and return the lines of the training steps."""
    start(run_dir, flags, **options).wait().check()
    return steps(run_dir)


def refusal(run_dir, flags="", **options):
    """The one message of a run that must not start."""
    result = start(run_dir, flags, **options).wait()
    assert set(result.statuses) == {2}, result.output
    assert result.output.count("error:") == 1 and "Traceback" not in result.output, result.output
    return result.output


def records(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def steps(run_dir):
    return [record for record in records(run_dir) if "loss" in record]


def numbers(run_dir):
    """The metrics without what depends on the machine."""
    timed = ("tokens_per_second", "tflops_per_rank", "peak_memory_gib")
    return [{k: v for k, v in record.items() if k not in timed} for record in records(run_dir)]


def weights(folder):
    from megatron_ext.models import load_model

    return torch.nn.utils.parameters_to_vector(load_model(folder).parameters())


def assert_same_run(actual, expected, tolerance=1e-4):
    """Losses can look right while gradients are off by a factor, so norms are compared too."""
    assert [line["step"] for line in actual] == [line["step"] for line in expected]
    for name in ("loss", "grad_norm", "valid_loss", "lr", "target_tokens"):
        found, wanted = ([x[name] for x in lines if name in x] for lines in (actual, expected))
        assert found == pytest.approx(wanted, rel=tolerance), name


def wait_until(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
