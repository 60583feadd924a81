"""A dry run in a forked process, which spares each one the import of Megatron."""

import json
import os
import tempfile
from pathlib import Path

from launching import SHORTHAND, Job

from megatron_ext.dry_run.request import Request
from megatron_ext.util.process import set_cuda_queues


def answer(request, path):
    from megatron_ext.dry_run.job import dry_run

    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    set_cuda_queues(request.words, os.environ)
    Path(path).write_text(json.dumps(dry_run(request)))


def dry(flags, cluster="h100-80gb-x8", nodes=1, per_node=1, warning_seconds=None):
    """Return the figures of a dry run."""
    words = [SHORTHAND.get(word, word) for word in flags.split()]
    with tempfile.NamedTemporaryFile("r") as file:
        request = Request(words, cluster, nodes, per_node, warning_seconds)
        Job(answer, request, file.name).wait().check()
        return json.load(file)


def problems(figures):
    """Return each kind's messages, without those on the build, which depend on the machine."""
    found = {}
    for each in figures["problems"]:
        found[each["kind"]] = found.get(each["kind"], "") + each["message"] + "\n"
    return {kind: text for kind, text in found.items() if kind != "build"}
