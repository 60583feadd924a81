"""One rank of a job, alone: the real trainer, in a child process whose peers are absent."""

from __future__ import annotations

import multiprocessing
import os
import resource
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch.distributed as dist
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer

from megatron_ext.checkpoint.optimizer_state import TrainingState
from megatron_ext.config.kernels import BUILT_IN_KERNELS
from megatron_ext.dry_run.problems import NotSimulatedError
from megatron_ext.dry_run.steps import Measurement, MeasuringSteps
from megatron_ext.ops import selfcheck
from megatron_ext.optimizers import muon
from megatron_ext.planner.job import Job
from megatron_ext.planner.memory import peak_memory
from megatron_ext.simulation.gpu import SimulatedGpu
from megatron_ext.training import graphs, saving
from megatron_ext.training.callbacks import checkpoints
from megatron_ext.training.callbacks.divergence import Divergence
from megatron_ext.training.callbacks.stragglers import Stragglers
from megatron_ext.training.processes.ranks import Ranks
from megatron_ext.training.reporting.console import output_to
from megatron_ext.training.reporting.record import Recorder
from megatron_ext.training.resolving.settings import Settings
from megatron_ext.training.start_up import run_engine
from megatron_ext.training.tuning import fast_paths, kernel_choice
from megatron_ext.util.errors import UsageError, describe
from megatron_ext.util.events import Events
from megatron_ext.util.heartbeat import Heartbeat


class AloneRanks(Ranks):
    """A job of which only this rank exists. The others agree with it in everything."""

    def __init__(self, rank: int, job: Job) -> None:
        self.on_gpu, self.backend, self._group = True, "nccl", None
        self.rank, self.size = rank, job.layout.world_size
        self.nodes = [("node", str(each // job.cluster.gpus_per_node)) for each in range(self.size)]
        os.environ["RANK"] = str(rank)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=rank, world_size=self.size)
        vars(dist).update(all_gather_object=self._agree, broadcast_object_list=_do_nothing)

    @staticmethod
    def _agree(values: list[Any], value: Any, *_: Any, **__: Any) -> None:
        values[:] = [value] * len(values)

    @staticmethod
    def lift_timeouts() -> None:
        """Do nothing, since no collective waits."""

    def maximum(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def first[T](self, work: Callable[[], T]) -> T:
        """Do rank 0's work here. Megatron builds a dataset's index only on that rank."""
        with mock.patch.object(dist, "get_rank", lambda group=None: 0):
            return work()


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


def run_stage(settings: Settings, job: Job, gpu: SimulatedGpu, position: int) -> Measurement:
    """Measure one rank of a pipeline stage, in a process of its own."""
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(sender, settings, job, gpu, position))
    child.start()
    sender.close()
    try:
        answer = answers.recv()
    except EOFError:
        answer = NotSimulatedError(_failure(position, "its process was killed"))
    child.join()
    if isinstance(answer, UsageError):
        raise answer
    return answer


def _failure(position: int, cause: str) -> str:
    return (
        f"a dry run cannot simulate stage {position} of this job ({cause}): "
        "see `sagpt plan predict`, and try the job's rehearsal"
    )


def _answer(sender: Any, settings: Settings, job: Job, gpu: SimulatedGpu, position: int) -> None:
    try:
        sender.send(_measure(settings, job, gpu, position))
    except (UsageError, OSError) as error:
        sender.send(UsageError(describe(error)))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{error!r:.200} in {os.path.basename(place.filename)}, line {place.lineno}"
        traceback.print_exc()
        sender.send(NotSimulatedError(_failure(position, cause)))


def _measure(settings: Settings, job: Job, gpu: SimulatedGpu, position: int) -> Measurement:
    layout = job.layout
    # Ranks count through TP, then CP, then PP. The last CP rank has the most scored positions.
    ranks = AloneRanks(layout.tp * (layout.cp * (position + 1) - 1), job)
    steps = MeasuringSteps(gpu, new_run := _as_a_new_run(settings), position)
    _skip_what_needs_values(steps, job)
    calls = ("beat", "suspend", "expect_steps", "expect_slow_work", "note_step")
    watchdog: Any = SimpleNamespace(**dict.fromkeys(calls, _do_nothing))
    events = Events(settings.folder.path)
    heartbeat = Heartbeat(settings.folder.path, events.warn)  # never started
    with steps.progress_line(), output_to(settings.folder.log) as console:
        vars(console).update(say=_do_nothing, progress=_do_nothing)
        run_engine(new_run, ranks, console, events, heartbeat, watchdog, [], [steps])
    if gpu.faults:
        raise RuntimeError(gpu.faults[0])
    steps.result.resident_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return steps.result


def _as_a_new_run(settings: Settings) -> Settings:
    """Begin at step 0 with no checkpoint to read, and with nothing that ends the run early."""
    flags = settings.flags.without(
        "iterations_to_skip", "exit_duration_in_mins", "start_eval_at_iter"
    )
    # The engine's defaults yield only to flags that were given.
    in_this_process = {"num_workers": 0, "pin_memory": False, "persistent_workers": False}
    flags = flags.filled({}, in_this_process | {"eval_iters": min(1, flags.eval_iters)})
    flags = replace(flags, given={**flags.given, **{name: name for name in in_this_process}})
    course = replace(settings.schedule.course, skipped=())
    schedule = replace(settings.schedule, first_step=0, course=course)
    # A background save takes the same GPU memory. Its copy on the host is counted, and not made.
    at_once = replace(settings.saving, in_background=False)
    return replace(settings, flags=flags, start=None, schedule=schedule, saving=at_once)


def _skip_what_needs_values(steps: MeasuringSteps, job: Job) -> None:
    """Pass every start-up check, fill and write no weights, and take the largest kernel."""

    def seconds(kernel: str, *_: Any) -> float:
        """Let the kernel that needs the most memory win the timing. `tiled` copies its inputs."""
        steps.result.timed_kernels.append(kernel)
        return 0.5 ** by_size.index(kernel)

    def size(kernel: str) -> tuple[int, bool]:
        return round(peak_memory(replace(job, kernel=kernel)).allocated), kernel == "tiled"

    by_size = sorted(BUILT_IN_KERNELS, key=size)
    vars(selfcheck).update(find_fault=_do_nothing, find_fault_on=_do_nothing)
    vars(param_and_grad_buffer)["validate_uneven_dtensor"] = _do_nothing  # it asks the peers
    vars(fast_paths)["_compare"] = _do_nothing
    mock.patch.object(graphs._Check, "find_fault", _do_nothing).start()
    vars(graphs)["fault_of"] = lambda work: work()  # or a failed capture would pass for less memory
    vars(kernel_choice)["_seconds"] = seconds
    vars(muon)["gather_pieces"] = steps.pieces_of_all_ranks
    vars(checkpoints)["initialize"] = _do_nothing
    vars(saving)["write_tensors"] = steps.note_save
    mock.patch.multiple(saving.CheckpointWriter, _commit=_do_nothing, _prune=_do_nothing).start()
    # A loss that was computed from zeros may be infinite.
    mock.patch.object(Divergence, "judge", _do_nothing).start()
    mock.patch.object(TrainingState, "weights_are_finite", lambda _: True).start()
    mock.patch.object(Stragglers, "begin_step", _do_nothing).start()  # it has no peers
    mock.patch.object(Recorder, "begin", steps.note_summary).start()
