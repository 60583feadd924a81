"""A forked rank's first steps.

Nothing here may ask for a GPU as it is imported: CUDA would then start before the rank's
environment has hidden the GPU, and torch would keep that first answer.
"""

import multiprocessing
import os
import runpy
import sys


def with_a_roomy_stack(function):
    """Make Python reserve one large block for the frames of all that this function calls.

    It otherwise maps and unmaps 16 KiB at each call that crosses the end of a block, and that took
    a quarter of the time of Triton's interpreter.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**16)
    return function


@with_a_roomy_stack
def run_rank(where, args, environment, output):
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as under torchrun
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # The ranks share the file, and under PYTHONUNBUFFERED a print writes each argument by itself.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)
    sys.exit(runpy.run_path(where[0])[where[1]](*args))
