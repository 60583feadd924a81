"""Start a Python program on every rank: one torchrun a node, in Slurm or on this machine.

This module is also what runs on each node, and what torchrun runs for each rank.
"""

from __future__ import annotations

import contextlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from megatron_ext.slurm import commands as slurm
from megatron_ext.util.errors import UsageError
from megatron_ext.util.markers import JobMarkers, is_listed, wait_for
from megatron_ext.util.process import raise_open_file_limit

SHIELDED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
SECONDS_FOR_A_VERDICT = 25


def start_ranks(
    program: Sequence[str],
    *,
    nodes: int | None = None,
    per_node: int | None = None,
    run_dir: Path | None = None,
    **popen: Any,
) -> subprocess.Popen[Any]:
    """Start `program`, which is a script or `-m MODULE` with its arguments, on every rank.

    It runs on the first `nodes` of the allocation, by default all, with one rank for each GPU or
    else one a node. With a `run_dir`, failures are noted in its `JobMarkers`, and signals are held
    back until the program asks for them.
    """
    hosts, address = ["this machine"], "127.0.0.1"
    if slurm.in_allocation():
        hosts = slurm.allocated_nodes()
        address = slurm.field("node", hosts[0], "NodeAddr")
        per_node = per_node or slurm.gpus_per_node()
    nodes = nodes or len(hosts)
    if nodes > len(hosts):
        raise UsageError(
            f"{nodes} nodes are needed, and there are {len(hosts)}: ask sbatch for more"
        )
    srun = []
    if slurm.in_allocation():
        srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        srun += [f"--nodelist={','.join(hosts[:nodes])}", "--kill-on-bad-exit=1", "--export=ALL"]
        srun += ["--cpu-bind=none"]
    torchrun = [f"--nnodes={nodes}", f"--master-addr={address}", f"--master-port={_free_port()}"]
    plan = {
        "torchrun": torchrun,
        "hosts": hosts[:nodes],
        "per_node": per_node,
        "program": list(program),
        "run_dir": run_dir and str(run_dir),
    }
    # The plan is in hexadecimal, because torchrun expands `$` in arguments and claims some of them
    # as its own.
    command = [*srun, sys.executable, "-m", __name__, "node", json.dumps(plan).encode().hex()]
    return subprocess.Popen(command, **popen)


def _free_port() -> int:
    """Find a free port on this machine, which under sbatch is the first node."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _run_node(plan: dict[str, Any], encoded: str) -> int:
    """Run torchrun on this node, and return the exit status of the first rank that fails."""
    if plan["run_dir"]:
        # torchrun kills its workers 30 s after a signal, and a large save takes longer. The ranks
        # inherit this mask, so a signal during start-up waits until they can act on it.
        signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED_SIGNALS)
        threading.Thread(target=_pass_on_signals, daemon=True).start()
    raise_open_file_limit()  # the first node's torchrun holds a socket to every rank
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    per_node = plan["per_node"] or torch.cuda.device_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // per_node)))
    # The ranks meet on the first of the hosts, which Slurm need not number 0.
    node = str(plan["hosts"].index(os.environ["SLURMD_NODENAME"]) if plan["hosts"][1:] else 0)
    place = [f"--nproc-per-node={per_node}", f"--node-rank={node}"]
    try:
        run.main([*plan["torchrun"], *place, "-m", __spec__.name, "rank", encoded])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        how = f"signal {failure.signal_name()}" if code < 0 else f"status {code}"
        host = socket.gethostname()
        markers = JobMarkers(Path(plan["run_dir"])) if plan["run_dir"] else None
        if not (markers and _is_explained(markers, node, [rank, host, how])):
            print(f"rank {rank} on {host} ended with {how}", file=sys.stderr)
        return code if code > 0 else 128 - code
    return 0


def _pass_on_signals() -> None:
    """Hand the first signal to each rank, also to one that starts later.

    Under proctrack/cgroup, Slurm signals only the process that it has started itself.
    """
    number = signal.sigwait(SHIELDED_SIGNALS)
    told: set[psutil.Process] = set()
    while True:
        for child in set(psutil.Process().children()) - told:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)
            told.add(child)
        time.sleep(1)


def _is_explained(markers: JobMarkers, node: str, ending: list[Any]) -> bool:
    """Note this node's failure, and tell whether the ranks have named a culprit.

    srun kills every node as soon as this one exits. So it stays until the others have held their
    roll call, or have failed too, which shows that this node was not the cause.
    """
    nodes = int(os.environ["SLURM_STEP_NUM_NODES"])

    def is_settled() -> bool:
        is_refused = markers.outcome.read_text() == "refused"
        return is_refused or is_listed(markers.blamed) or len(markers.endings()) == nodes

    with contextlib.suppress(OSError):  # this node may have lost the file system
        markers.ending(node).write_text(json.dumps(ending))
        wait_for(is_settled, SECONDS_FOR_A_VERDICT)
        return is_listed(markers.blamed)
    return False


def _run_rank(plan: dict[str, Any]) -> None:
    """Run the program in this process, and note in the outcome file if it is refused."""
    is_module = plan["program"][0] == "-m"
    sys.argv = plan["program"][1:] if is_module else list(plan["program"])
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code == 2 and plan["run_dir"]:
            JobMarkers(Path(plan["run_dir"])).report("refused")
        raise


if __name__ == "__main__":
    role, encoded = sys.argv[1:]
    plan = json.loads(bytes.fromhex(encoded))
    if role == "node":
        sys.exit(_run_node(plan, encoded))
    _run_rank(plan)
