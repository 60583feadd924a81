"""Answer a `Request` from standard input, as JSON on standard output.

The simulated GPU patches torch for good, so the command line starts this as a process of its own.
"""

from __future__ import annotations

import json
import sys

from megatron_ext.dry_run.request import Request
from megatron_ext.util.streams import STDERR, STDOUT, redirected

if __name__ == "__main__":
    request = Request(**json.load(sys.stdin))
    with redirected(STDOUT, STDERR):
        from megatron_ext.dry_run.job import dry_run

        figures = dry_run(request)
        sys.stdout.flush()
    json.dump(figures, sys.stdout)
