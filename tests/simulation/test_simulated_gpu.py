"""The simulated GPU refuses what CUDA refuses, takes what it takes, and counts what it says."""

import os

import pytest
import torch
import torch.distributed as dist
from launching import Job

from megatron_ext.simulation import simulate
from megatron_ext.simulation.gpu import DeviceFault


def check_devices(gpu):
    x, host = torch.ones(4, device="cuda"), torch.ones(4)
    on_gpu = [x[1:], x + 1, x.half(), x.new_zeros(2), host.cuda(), host.to(x), x[torch.tensor([0])]]
    on_gpu += [x * torch.tensor(2.0), x.new_tensor([1]), torch.empty_like(x).copy_(host)]
    assert all(each.is_cuda and each.device == gpu.device for each in on_gpu)
    on_host = [x.cpu(), x.to("cpu", torch.half), x.new_zeros(2, device="cpu"), host.copy_(x)]
    assert not any(each.is_cuda for each in on_host) and x.cpu().numpy().sum() == 4

    weight = torch.ones(4, device="cuda", requires_grad=True)
    (weight.split(2)[0].cpu() * 3).sum().backward()  # autograd makes the other half's zeros
    assert weight.grad.is_cuda and weight.grad.tolist() == [3, 3, 0, 0]
    assert not gpu.faults

    mistakes = [
        (lambda: x + host, "two devices"),
        (lambda: host[x.long()], "two devices"),
        (lambda: torch.tensor(0.0).add_(x.sum()), "two devices"),
        (lambda: torch.stack([x.sum(), host.sum()]), "two devices"),
        (lambda: x.index_select(0, host.long()), "two devices"),
        (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "host's random"),
        (x.numpy, "numpy"),
        (x.pin_memory, "pin_memory"),
    ]
    for mistake, message in mistakes:
        with pytest.raises(DeviceFault, match=message):
            mistake()
    assert len(gpu.faults) == len(mistakes)


def check_counts(gpu):
    from megatron_ext.ops import fusions

    x, host = torch.ones(4, 4, device="cuda", requires_grad=True), torch.ones(4)
    gpu.operators.clear()
    (x.T[1:] * 2).sum(), host + 1
    assert gpu.operators == {"aten.mul": 1, "aten.sum": 1}
    gpu.operators.clear()
    y = fusions.fused(fusions.activate, True)(x, torch.relu, True)
    (grad,) = torch.autograd.grad(y, x, y)
    assert gpu.operators == {"compiled activate": 1, "compiled activate backward": 1}
    assert grad.tolist() == [[1] * 4] * 4

    waiting = [x.sum().item, x.tolist, x.cpu, host.cuda, x.nonzero, torch.cuda.synchronize]
    waiting += [lambda: x[x > 0], lambda: bool(x[0, 0]), lambda: torch.tensor([1], device="cuda")]
    not_waiting = [x.sum, host.tolist, lambda: host.pin_memory().to("cuda", non_blocking=True)]
    for call in waiting + not_waiting:
        gpu.waits.clear()
        call()
        assert gpu.waits.total() == (call in waiting), call


def check_memory(gpu):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.empty(1000, device="cuda")
    view = x[:10]
    del x
    assert torch.cuda.memory_allocated() == before + 4000
    view.untyped_storage().resize_(40)
    assert torch.cuda.memory_allocated() == before + 40
    del view
    assert (gpu.memory.allocated_bytes, torch.cuda.max_memory_allocated()) == (
        before,
        before + 4000,
    )


def check_random_state(gpu):
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(8, device="cuda").tolist() for _ in range(2))
    assert first != second and torch.equal(host_state, torch.get_rng_state())
    torch.cuda.set_rng_state(state)
    assert torch.rand(8, device="cuda").tolist() == first == torch.rand(8).tolist()


def check_nccl(gpu):
    dist.init_process_group("nccl")
    rank, pair, on_host = dist.get_rank(), dist.new_group(), dist.new_group(backend="gloo")
    x = torch.ones(2, device="cuda")
    dist.all_reduce(torch.ones(2), group=on_host)
    assert not gpu.communicators and dist.get_backend(pair) == "nccl"
    dist.all_reduce(x, group=pair)
    assert x.tolist() == [2, 2] and len(gpu.communicators) == 1
    exchange = dist.P2POp(dist.irecv if rank else dist.isend, x, 1 - rank, pair)
    dist.batch_isend_irecv([exchange])[0].wait()
    assert len(gpu.communicators) == 1
    (dist.recv if rank else dist.send)(x, 1 - rank, pair)
    assert len(gpu.communicators) == 2
    with pytest.raises(DeviceFault, match="a host tensor in an NCCL group"):
        dist.all_reduce(torch.ones(2), group=pair)
    dist.destroy_process_group()


def check_everything():
    gpu = simulate("V100")
    assert torch.cuda.get_device_capability() == (7, 0)
    assert torch.cuda.current_device() == int(os.environ["LOCAL_RANK"])
    for check in (check_devices, check_counts, check_memory, check_random_state, check_nccl):
        check(gpu)


def test_the_simulated_gpu_keeps_cudas_rules_and_counts():
    Job(check_everything, ranks=2).wait().check()
