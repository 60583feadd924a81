"""Ends a job in which a rank has hung or died, after a roll call that names the rank."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, Self

import torch.distributed as dist

from megatron_ext.training.processes import out_of_memory, stacks
from megatron_ext.training.processes.blame import Answer, name_ranks
from megatron_ext.training.processes.kill_timer import KillTimer
from megatron_ext.training.processes.ranks import NO_TIMEOUT, Ranks
from megatron_ext.training.processes.roll_call import SECONDS_TO_ANNOUNCE, RollCall
from megatron_ext.util.errors import UsageError, describe
from megatron_ext.util.markers import wait_for

PATIENCE = 3  # times the timeout, outside a step: flushing one large file shows no progress
SAVE_PATIENCE = 10  # times the timeout, for a background save that the main thread does not await
INNER_FRAMES = 3  # reading a frame's variables keeps them alive, so outer frames are left alone
WORK_COUNTER, ALARM_COUNTER = "work", "alarm"
THREAD_NAME = "sagpt-watchdog"


class Watchdog:
    """Threads that end the process when the job has stood still for 80% of the timeout.

    Within a training step only `beat` counts as progress. Outside one, any rank whose Python code
    advances or whose bytes reach the disk keeps all ranks alive, through a counter in `store`. So a
    save, a load or a compilation may take any time, and one that hangs is still caught.

    A hang, an exception or a neighbour's death opens the roll call, which every rank then answers.
    """

    def __init__(self, ranks: Ranks, store: dist.Store, timeout_seconds: float) -> None:
        self._ranks, self._store = ranks, store
        self._done, self._ending = threading.Event(), threading.Lock()
        self._kill_timer = KillTimer()
        self.timeout_seconds = timeout_seconds
        self.roll_call: RollCall | None = None  # once the run's folder is known
        self._step: int | None = None
        self._activity: object = None
        self._work_count = 0
        self._last_calm = time.monotonic()  # when the store last said that there is no alarm
        self._is_leaving = False

    def __enter__(self) -> Self:
        self.expect_slow_work()
        # A call to the store blocks while its host is stopped, so those have a thread of their own.
        self._threads = [_start(self._watch), _start(self._listen)]
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                self._is_leaving = True  # on all ranks, before any of them closes its sockets
                self._ranks.barrier()
            elif self._ranks.size > 1 and _is_crash(error):
                self._report_crash(error)
        finally:
            self._done.set()
            for thread in self._threads:
                thread.join(1)
            faulthandler.cancel_dump_traceback_later()
            self._kill_timer.set(0)
            if self.roll_call:
                self.roll_call.close()

    def note_step(self, step: int) -> None:
        self._step = step

    def expect_steps(self) -> None:
        """From now on, demand a `beat` within the timeout."""
        self._in_step, self._limit = True, self.timeout_seconds
        self.beat()

    def expect_slow_work(self) -> None:
        """From now on, demand only that some rank works."""
        # Threads that are there already, such as the loader's, stir whether or not the work does.
        self._bystanders = {each.ident for each in threading.enumerate()}
        self._bystanders.discard(threading.main_thread().ident)
        self._slow_work_began = time.monotonic()
        self._in_step, self._limit = False, PATIENCE * self.timeout_seconds
        self.beat()

    def suspend(self) -> None:
        """Demand nothing, for native code that holds the interpreter lock and so shows no work."""
        self._limit = NO_TIMEOUT.total_seconds()
        self.beat()

    def beat(self) -> None:
        self._last_beat = time.monotonic()
        self._deadline = self._last_beat + 0.8 * self._limit
        if self._ending.locked():
            return
        # Two last resorts. The first needs no interpreter lock, and so ends a hang that holds it.
        margin = 2 * self._seconds_to_answer
        faulthandler.dump_traceback_later(0.8 * self._limit + margin, file=2, exit=True)
        # The second ends a stopped process, once even ranks outside a step have missed it.
        self._kill_timer.set(0.8 * max(self._limit, PATIENCE * self.timeout_seconds) + margin + 1)

    @property
    def _pause(self) -> float:
        return min(2.0, self.timeout_seconds / 20)

    @property
    def _seconds_to_answer(self) -> float:
        """The length of a roll call. torchrun kills all ranks 30 s after the first has died."""
        return max(4.0, 6 * self._pause)

    def _is_idle(self) -> bool:
        return time.monotonic() - self._last_beat > self._pause

    def _watch(self) -> None:
        while not self._done.wait(self._pause):
            if self._is_idle() and (time.monotonic() >= self._deadline or self._has_job_failed()):
                self._end_process()

    def _has_job_failed(self) -> bool:
        if self.roll_call is None or self._ranks.size == 1:
            return False
        if self._ranks.has_left((self._ranks.rank + 1) % self._ranks.size):
            return not self._is_leaving
        # The shared file system is asked only if the store has raised the alarm, or is silent.
        is_calm = time.monotonic() - max(self._last_calm, self._last_beat) < 2 * self._pause
        return not is_calm and self.roll_call.is_open()

    def _listen(self) -> None:
        while not self._done.wait(self._pause):
            if self._is_idle():  # quick steps cost the store nothing
                with contextlib.suppress(dist.DistError):  # the store's host has died
                    self._ask_the_others()

    def _ask_the_others(self) -> None:
        if out_of_memory.was_reported(self._store):
            self._is_leaving = True
            out_of_memory.wait_for_all(self._store, self._ranks.size)
            os._exit(2)  # the main thread waits in a collective that will never end
        if self._store.add(ALARM_COUNTER, 0):
            self._last_calm = self._last_beat = 0.0  # so that `_watch` looks at its next turn
            return
        self._last_calm = time.monotonic()
        before, self._activity = self._activity, None if self._in_step else self._observe()
        has_worked = not self._in_step and self._activity != before
        count = self._store.add(WORK_COUNTER, int(has_worked))
        if count != self._work_count and not self._done.is_set():
            self._work_count = count
            self.beat()

    def _observe(self) -> object:
        """Take a snapshot that changes with work. CPU time would not do: a wait for a GPU spins."""
        ignored = self._bystanders | {each.ident for each in self._threads}
        is_early = time.monotonic() - self._slow_work_began < SAVE_PATIENCE * self.timeout_seconds
        saves = stacks.save_threads()
        ignored = ignored - saves if is_early or stacks.awaited_save() else ignored | saves
        places = [
            (frame.f_code, frame.f_lasti, depth < INNER_FRAMES and _variables(frame))
            for thread, innermost in sys._current_frames().items()
            if thread not in ignored
            for depth, (frame, _) in enumerate(traceback.walk_stack(innermost))
        ]
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return places, (usage.ru_inblock + usage.ru_oublock) // 2048  # MiB; a log line is no work

    def _end_process(self) -> None:
        """Answer for the main thread and exit, unless it has failed and answers for itself."""
        if self._ending.locked():
            return
        self._call_the_roll()
        stream = self._ranks.stream
        # A busy rank may be on its way to a collective, or to the error that the others have met.
        is_waiting = wait_for(lambda: stacks.is_waiting(stream), self._seconds_to_answer / 3)
        if not self._done.is_set() and self._ending.acquire(blocking=False):
            self._answer_and_exit(is_waiting)

    def _answer_and_exit(self, is_waiting: bool) -> NoReturn:
        try:
            state = "waits for the others" if is_waiting else "is outside any collective"
            with contextlib.suppress(OSError):
                os.write(2, f"{self._name()} {state}:\n{stacks.describe()}".encode())
            self._answer(Answer(is_waiting))
        finally:
            os._exit(1)

    def _report_crash(self, error: BaseException) -> None:
        """Answer with the error. One that only follows from a partner's stays in the log."""
        self._ending.acquire()  # never released: its holder ends the process
        self._call_the_roll()
        self._answer(answer := Answer.after(error))
        if answer.is_waiting and self.roll_call:
            raise SystemExit(1) from error

    def _call_the_roll(self) -> None:
        seconds = 2 * self._seconds_to_answer + SECONDS_TO_ANNOUNCE  # unless the disk hangs too
        faulthandler.dump_traceback_later(seconds, file=2, exit=True)
        self._kill_timer.set(seconds + 1)
        if self.roll_call:
            with contextlib.suppress(OSError):  # which `_answer` meets again, and reports
                self.roll_call.open()
            _start(self._raise_alarm)

    def _raise_alarm(self) -> None:
        with contextlib.suppress(dist.DistError):
            self._store.add(ALARM_COUNTER, 1)

    def _answer(self, answer: Answer) -> None:
        if self.roll_call is None:
            return
        try:
            self.roll_call.answer(answer, self._step, self._seconds_to_answer)
        except OSError as error:
            self.roll_call.say(
                f"the job has hung or a rank has died, and {self._name()} cannot find out which: "
                f"{describe(error)}"
            )

    def _name(self) -> str:
        return name_ranks([self._ranks.rank], self._ranks.hosts)


def _is_crash(error: BaseException) -> bool:
    """Tell whether an error needs a roll call. The others have messages of their own."""
    is_explained = isinstance(error, UsageError) or out_of_memory.is_out_of_memory(error)
    return isinstance(error, Exception) and not is_explained


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


def _variables(frame: FrameType) -> list[int]:
    """Identify a frame's values, which tell one turn of a loop from the next."""
    return [id(value) for value in list(frame.f_locals.values())]
