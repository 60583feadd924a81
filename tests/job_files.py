"""Read the training command lines out of an sbatch file."""

import re
import subprocess
from pathlib import Path

from megatron_ext.training.flags.checks import find_mistakes
from megatron_ext.training.flags.parser import parse_flags
from megatron_ext.training.resolving.resolve import mistakes_of_a_new_run

EXAMPLES = Path(__file__).parents[1] / "examples/slurm"


def launches(script, folder, *words):
    """Run a job file, with a `sagpt` that prints its arguments, and return each call's."""
    (folder / "job").write_text(script)
    (folder / "sagpt").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "sagpt").chmod(0o755)
    environment = {"PATH": f"{folder}:/usr/bin:/bin", "SLURM_JOB_NAME": "job"}
    text = subprocess.check_output(["bash", folder / "job", *words], env=environment, text=True)
    return [call.splitlines() for call in text.split("launch\n")[1:]]


def accepted(script, folder):
    """Each launch's flags and ranks a node, once the trainer has found no mistake in them."""
    nodes, gpus = (int(re.search(rf"--{n}(\d+)", script)[1]) for n in ("nodes=", "gres=gpu:"))
    for words in launches(script, folder):
        ranks = int(words[1]) if words[0] == "--nproc-per-node" else gpus
        flags, mistakes = parse_flags(words[words.index("--run-dir") :] if ranks != gpus else words)
        assert not [*mistakes, *find_mistakes(flags), *mistakes_of_a_new_run(flags, nodes * ranks)]
        assert ranks <= gpus
        yield flags, nodes, ranks
