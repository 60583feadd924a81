"""Run the user's `--notify` command once, in a process that may outlive the run.

It limits the command's time and output, and exits with its status. It runs as a script, and imports
only the standard library, so that it starts at once.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from typing import IO

MAX_OUTPUT_BYTES = 2**16  # more could fill the disk that the checkpoints need


def run(command: str, event: str, heading: str, log: str, seconds: int) -> int:
    """Give `event` to `command`, and append its output to `log`."""

    def write(data: bytes) -> None:
        with contextlib.suppress(OSError), open(log, "ab") as file:  # the disk may be full
            file.write(data)

    def give_up(*_: object) -> None:
        write(f"--- {heading}: killed after {seconds} s\n".encode())
        os.killpg(os.getpid(), signal.SIGKILL)  # this process leads the group

    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # `sagpt launch` blocks some for the ranks
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    os.nice(10)
    write(f"--- {heading}\n".encode())
    pipe = subprocess.PIPE
    shell = subprocess.Popen(command, shell=True, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
    assert shell.stdin and shell.stdout
    threading.Thread(target=_feed, args=(shell.stdin, event), daemon=True).start()
    room = MAX_OUTPUT_BYTES
    while data := os.read(shell.stdout.fileno(), 2**16):
        if room >= 0:
            write(data if len(data) <= room else data[:room] + b"\n--- the rest is left out\n")
        room -= len(data)
    if status := shell.wait():
        write(f"--- {heading}: ended with status {status}\n".encode())
    return status if status >= 0 else 128 - status


def _feed(pipe: IO[bytes], text: str) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:  # a command need not read its input
        pipe.write(text.encode())


if __name__ == "__main__":
    os._exit(run(**json.load(sys.stdin)))  # without waiting for `_feed`
