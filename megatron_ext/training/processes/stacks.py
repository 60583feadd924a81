"""Reading from a rank's stacks whether it waits for the others."""

from __future__ import annotations

import linecache
import sys
import threading
import traceback
from types import FrameType

import torch

SAVE_THREAD, SAVE_FILE = "sagpt-save", "/training/saving.py"
# The innermost Python frame of a thread inside a collective lies in one of these files, or else
# on a line that waits for a collective's handle.
COLLECTIVE_FILES = ("/distributed_c10d.py", "/_functional_collectives.py", "/processes/waits.py")
OPERATOR_FILE = "/torch/_ops.py"  # it only passes a call on


def main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def save_threads() -> set[int | None]:
    threads = threading.enumerate()
    return {each.ident for each in threads if each.name.startswith(SAVE_THREAD)}


def background_save() -> FrameType | None:
    """Return the innermost frame of the save that runs in the background, if there is one."""
    threads = save_threads()
    frames = (frame for thread, frame in sys._current_frames().items() if thread in threads)
    return next((frame for frame in frames if _passes_through(frame, SAVE_FILE)), None)


def awaited_save() -> FrameType | None:
    """Return the background save's innermost frame, if the main thread waits for that save."""
    return background_save() if _passes_through(main_frame(), SAVE_FILE) else None


def is_waiting(stream: torch.cuda.Stream | None) -> bool:
    """Tell whether this rank waits for another one.

    NCCL's collectives wait on the GPU, and the host then blocks at any later line. So a GPU with
    unfinished work counts as waiting, though it may be the GPU itself that hangs.
    """
    frames = (frame for frame, _ in traceback.walk_stack(awaited_save() or main_frame()))
    frame = next(each for each in frames if not each.f_code.co_filename.endswith(OPERATOR_FILE))
    file = frame.f_code.co_filename
    if file.endswith(COLLECTIVE_FILES) or ".wait()" in linecache.getline(file, frame.f_lineno):
        return True
    return stream is not None and not stream.query()


def describe() -> str:
    """Return the main thread's stack, and that of a background save."""
    text = "".join(traceback.format_stack(main_frame()))
    if save := background_save():
        text += "and in the background:\n" + "".join(traceback.format_stack(save))
    return text


def _passes_through(innermost: FrameType, file: str) -> bool:
    frames = traceback.walk_stack(innermost)
    return any(frame.f_code.co_filename.endswith(file) for frame, _ in frames)
